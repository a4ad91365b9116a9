"""The Renorm layer for sb3-contrib's policies. Pickles name this module. It needs sb3-contrib."""

from typing import Any

import torch
from sb3_contrib.common.torch_layers import BatchRenorm1d
from torch import Tensor, nn

from fusedbn._batch_renorm import SB3_NAMES, AnyBatchRenorm


class _FoundByCrossQ(BatchRenorm1d):
    """CrossQ switches the mode of each layer of this class. Nothing else is taken from it."""

    def __init__(self) -> None:
        nn.Module.__init__(self)


class CrossQRenorm(AnyBatchRenorm, _FoundByCrossQ):
    """Writes checkpoints as sb3-contrib's layer does, since `CrossQ.load` builds that layer to read them."""

    _input_dims = (2,)  # theirs takes the last dimension for the channels

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_state_dict_post_hook(_write_as_sb3)


def _write_as_sb3(layer: CrossQRenorm, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    std = state.pop(f"{prefix}running_std")
    state[f"{prefix}ra_var"] = (std.double().square() - layer.eps).to(std.dtype)
    if not layer.affine:  # theirs has both, and leaves them unused
        state[f"{prefix}weight"], state[f"{prefix}bias"] = torch.ones_like(std), torch.zeros_like(std)
    for theirs, ours in SB3_NAMES.items():
        if prefix + ours in state:
            state[prefix + theirs] = state.pop(prefix + ours)
