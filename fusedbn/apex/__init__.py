"""What `apex.parallel` offered for synchronised BatchNorm, with its signatures, on fusedbn's kernels."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from fusedbn import _sync
from fusedbn._convert.attachment import detach
from fusedbn._convert.marks import has_own_forward
from fusedbn._convert.stock_callables import FUSED_LAYERS
from fusedbn._ops.checks import check_like_input
from fusedbn._torch import BatchNormBase
from fusedbn.apex import syncbn

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group", "syncbn"]


@_sync.SyncBatchNorm.register
class SyncBatchNorm(_sync.Synchronised):
    """Apex's layer. With `channel_last` the input's shape is (N, ..., C).

    It is no BatchNorm2d: a tool that replaces those would drop its layout and its ReLU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def _specify_process_group(self, process_group: Any) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`norm(input) + z`, through a ReLU if `fuse_relu` is set."""
        activation = "relu" if self.fuse_relu else None
        if not self.channel_last or input.dim() <= 2:
            return super().forward(input, z, activation)
        check_like_input("z", z, input)
        rows = super().forward(input.flatten(0, -2), None if z is None else z.flatten(0, -2), activation)
        return rows.view(input.shape)


_PLAIN_LAYERS = (*FUSED_LAYERS, *FUSED_LAYERS.values(), SyncBatchNorm)


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Turns every BatchNorm into a `SyncBatchNorm`, in place: parameters, buffers and hooks stay."""
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, BatchNormBase)}
    for name, layer in layers.items():
        name = name or "the module"
        if type(layer) not in _PLAIN_LAYERS:
            cause = f"{name} is a {type(layer).__name__}, which may do more than BatchNorm"
            raise TypeError(f"{cause}; nothing was changed. Use fusedbn.convert(model, sync=True)")
        if has_own_forward(layer):
            raise TypeError(f"the forward of {name} was replaced on the instance; nothing was changed")
    for layer in layers.values():
        detach(layer)
        layer.__class__ = SyncBatchNorm
        vars(layer).update(process_group=process_group, channel_last=channel_last)
        vars(layer).setdefault("fuse_relu", False)
    return module


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group of `group_size` consecutive ranks, or None for 0. Every rank must call it."""
    if group_size == 0:
        return None
    world_size = dist.get_world_size()
    if group_size < 0 or world_size % group_size != 0:
        raise ValueError(f"group_size must divide the world size {world_size}, but is {group_size}")
    return dist.new_subgroups(group_size)[0]
