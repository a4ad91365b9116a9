"""The limits that the kernels of pools and gates share, since they all walk a tensor as csrc/planes/ does."""

from collections.abc import Callable

import torch

from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Operands, layer_kernels, why_stored
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._torch import suggest_memory_format


def _why_not(operands: Operands, is_channels_last: bool) -> str | None:
    input, lanes = operands.input, 16 // operands.input.element_size()
    if reason := why_stored(operands):
        return reason
    if is_channels_last and input.size(1) % lanes == 0 and input.numel() // input.size(0) <= lanes * 2**30:
        return None
    return f"unless it runs channels-last, with a multiple of {lanes} channels"


def planes_serve(operands: Operands, kernels: Callable[[], bool]) -> bool:
    """When the call runs."""
    is_channels_last = suggest_memory_format(operands.input) != torch.contiguous_format
    is_served = kernels_serve(operands.input, layer_kernels)
    return is_served and _why_not(operands, is_channels_last) is None and kernels()


def require_planes(call: FusedCall, subject: str, kernels: Callable[[], bool]) -> None:
    """When the graph is matched."""
    call.require(subject, _why_not(call.operands, runs_channels_last(call.node)), kernels)
