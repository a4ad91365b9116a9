"""BatchNorm over the batches of all ranks: one all_gather forward, one all_reduce backward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fusedbn._batch_norm import _FusedBatchNorm, running_state
from fusedbn._norm import Exchange, Operands, Source, exchange_within, normalize_as_one_node
from fusedbn._ops.activations import ActivationLike, parse_activation


def run_synced(
    layer: Any, input: Tensor, residual: Tensor | None, activation: ActivationLike, exchange: Exchange
) -> Tensor:
    parsed = parse_activation(activation)
    operands = Operands(input, layer.weight, layer.bias, residual=residual, activation=parsed)
    source = Source(running_state(layer)[0], True, layer.eps, exchange=exchange)
    return normalize_as_one_node(operands, source)


def exchange_of(layer: Any) -> Exchange | None:
    """None where this call shares its statistics with no other rank."""
    return exchange_within(layer.process_group) if layer.training else None


class Synchronised(_FusedBatchNorm):
    """What `SyncBatchNorm` shares with Apex's layer."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if input.size(1) == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    def forward(
        self, input: Tensor, residual: Tensor | None = None, activation: ActivationLike = None
    ) -> Tensor:
        """`activation(norm(input) + residual)`. In training, every rank of the group must call it."""
        exchange = None if isinstance(input, Proxy) else exchange_of(self)
        if exchange is None:  # No super(): a converted layer of PyTorch's class runs this too.
            return _FusedBatchNorm.forward(self, input, residual, activation)
        self._check_input_dim(input)
        return run_synced(self, input, residual, activation, exchange)


class SyncBatchNorm(Synchronised, nn.BatchNorm2d):
    """BatchNorm with the statistics of all ranks. Call it as `layer(input, residual=None, activation=None)`.

    It is no subclass of PyTorch's, which DistributedDataParallel refuses on the CPU. It extends BatchNorm2d,
    whatever the shape of its input, so that tools which look for PyTorch's layers find it.
    """
