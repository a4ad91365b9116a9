"""Nearest upsampling by a whole factor, as in a feature pyramid, spelt as a broadcast.

Inductor's backward for PyTorch's operator scatters with atomic adds. That of a broadcast is a plain sum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import bind, is_dynamic, nodes_in, operation, tensor
from fusedbn._graph.operations import CONSUMER
from fusedbn._ops.checks import per_dimension
from fusedbn._torch import suggest_memory_format

_SETTINGS = {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None}
_SETTINGS |= {"recompute_scale_factor": None, "antialias": False}  # type: ignore[dict-item]
_FACTORS = (2, 4, 8)  # PyTorch finds each source in floating point, which is exact for these.


def replace_alone(node: fx.Node, memory: Memory, traced: bool) -> None:
    given = bind(node, "input", **_SETTINGS) if traced and operation(node) == "interpolate" else None
    if given is None or given["mode"] != "nearest" or nodes_in(given["scale_factor"]):
        return
    input, output = tensor(given["input"]), tensor(node)
    if input is None or output is None or input.dim() != 4 or not output.requires_grad:
        return
    if is_dynamic([input.shape[1:], output.shape[1:]]) or min(input.shape[1:]) < 2:
        return
    factors = [output.size(i) / input.size(i) for i in (2, 3)]
    is_whole = all(factor in _FACTORS for factor in factors)
    if is_whole and (given["scale_factor"] is None or per_dimension(given["scale_factor"], 2) == factors):
        memory.replace([node], CONSUMER, repeated, given["input"], tuple(map(int, factors)), output.dtype)


def repeated(input: Tensor, factors: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`dtype` is the result's, which autocast may have widened. Like PyTorch's, that result is no view."""
    (batch, channels, height, width), (down, across) = input.shape, factors
    spread = input.to(dtype)[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
    plane = height * down, width * across
    if suggest_memory_format(input) == torch.contiguous_format:
        return spread.reshape(batch, channels, *plane).clone()
    return spread.movedim(1, -1).reshape(batch, *plane, channels).movedim(-1, 1).clone()
