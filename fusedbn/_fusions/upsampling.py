"""Upsampling whose backward gathers. Inductor's own scatters with atomic adds.

Nearest upsampling by a whole factor, as in a feature pyramid, is spelt as a broadcast, whose backward is a
plain sum. In the linear modes, each input sums the outputs that it reached. Both directions take one
dimension at a time, in the order of memory.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import bind, is_dynamic, nodes_in, operation, tensor, usual_size
from fusedbn._graph.operations import CONSUMER
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.compiling import computed_again_for_backward
from fusedbn._torch import suggest_memory_format

_SETTINGS = {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None}
_SETTINGS |= {"recompute_scale_factor": None, "antialias": False}  # type: ignore[dict-item]
_LINEAR = ("linear", "bilinear", "trilinear")
_FACTORS = (2, 4, 8)  # PyTorch finds each source in floating point, which is exact for these.
_UNROLLED = 8  # Inductor unrolls a shorter sum of a fixed length. That is much faster, and worth a guard.


def respell(node: fx.Node, memory: Memory) -> None:
    is_stock = operation(node) == "interpolate" and node.target is F.interpolate
    given = bind(node, "input", **_SETTINGS) if is_stock else None
    if given is None or given["antialias"] or nodes_in(given["scale_factor"]):
        return
    source = given.pop("input")
    input, output = tensor(source), tensor(node)
    if input is None or output is None or not output.requires_grad or usual_size(output.numel()) == 0:
        return
    is_static = not is_dynamic([input.shape[2:], output.shape[2:]])
    if factors := _whole_factors(input, output, given, is_static):
        memory.replace([node], CONSUMER, repeated, source, factors, output.dtype)
    elif given["mode"] in _LINEAR and all(
        map(operator.le, *(map(usual_size, it.shape[2:]) for it in (input, output)))
    ):
        memory.replace([node], CONSUMER, upsampled, source, **given)


def _whole_factors(input: Tensor, output: Tensor, given: dict, is_static: bool) -> tuple[int, ...] | None:
    if given["mode"] != "nearest" or input.dim() != 4 or min(map(usual_size, input.shape[1:])) < 2:
        return None
    if given["scale_factor"] is not None:
        factors = per_dimension(given["scale_factor"], 2)
    else:
        factors = [output.size(i) / input.size(i) if is_static else 0 for i in (2, 3)]
    return tuple(map(int, factors)) if all(factor in _FACTORS for factor in factors) else None


def repeated(input: Tensor, factors: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`dtype` is the result's, which autocast may have widened. Like PyTorch's, that result is no view."""
    (batch, channels, height, width), (down, across) = input.shape, factors
    plane = height * down, width * across
    with computed_again_for_backward():  # The input is a quarter of it, or less.
        spread = input.to(dtype)[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
        if suggest_memory_format(input) == torch.contiguous_format:
            return spread.reshape(batch, channels, *plane).clone()
        return spread.movedim(1, -1).reshape(batch, *plane, channels).movedim(-1, 1).clone()


def upsampled(input: Tensor, **settings: Any) -> Tensor:
    """`F.interpolate`, in a linear mode."""
    return _Upsampled.apply(input, settings)


class _Upsampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, settings: dict[str, Any]) -> Tensor:
        ctx.plane, ctx.dtype, ctx.settings = input.shape[2:], input.dtype, settings
        ctx.is_channels_last = suggest_memory_format(input) != torch.contiguous_format
        like = F.interpolate(input, **settings)  # A compiler drops it, since only its form is used.
        channels = -1 if ctx.is_channels_last else 1
        result = input.to(torch.promote_types(input.dtype, torch.float32)).movedim(1, channels)
        for axis in range(len(ctx.plane)):
            dim = axis + (1 if ctx.is_channels_last else 2)
            result = _interpolated(result, dim, _sources(result, axis, ctx.plane, settings))
        return torch.empty_like(like).copy_(result.movedim(channels, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        # Inductor writes each sum contiguously, so the dimensions go in the order that they have in memory.
        channels = -1 if ctx.is_channels_last else 1
        total = grad.to(torch.promote_types(grad.dtype, torch.float32)).movedim(1, channels)
        for axis, length in enumerate(ctx.plane):
            dim = axis + (1 if ctx.is_channels_last else 2)
            if length == 1:
                total = total.sum(dim, keepdim=True)
            else:
                total = _gathered(total, dim, *_taps(_sources(total, axis, ctx.plane, ctx.settings), length))
        return total.to(ctx.dtype).movedim(channels, 1), None


def _sources(like: Tensor, axis: int, plane: Sequence[int], settings: dict[str, Any]) -> Tensor:
    """Where in the input each output lies along this axis of the plane, from PyTorch's operator itself."""
    ramp = torch.arange(plane[axis], device=like.device, dtype=like.dtype)
    ramps = ramp.view(-1, *[1] * (len(plane) - 1 - axis)).expand(1, 1, *plane)
    return F.interpolate(ramps, **settings).movedim(2 + axis, -1)[(0,) * (len(plane) + 1)].clone()


def _interpolated(input: Tensor, dim: int, sources: Tensor) -> Tensor:
    last = input.size(dim) - 1
    below = sources.long().clamp(0, last)
    low, high = (_at(input, dim, places) for places in (below, (below + 1).clamp(max=last)))
    return low + (high - low) * (sources - below).view(-1, *[1] * (input.dim() - 1 - dim))


def _at(input: Tensor, dim: int, places: Tensor) -> Tensor:
    return input[(slice(None),) * dim + (places,)]


def _taps(sources: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each input, a row of the outputs that it may reach, and a row of its weights in them."""
    outputs = sources.size(0)
    # Twice the outputs for each input, without and with aligned corners.
    reach = torch.sym_max(2 * (outputs + 1) // length, 2 * (outputs - 1) // (length - 1))
    count = torch.sym_min(reach + 1, outputs)
    if (usual := usual_size(count)) < _UNROLLED and count <= usual <= outputs:
        count = usual
    inputs = torch.arange(length, device=sources.device)[:, None]
    first = (sources <= inputs - 1).sum(1, keepdim=True).clamp(max=outputs - count)
    places = first + torch.arange(count, device=sources.device)
    return places, 1 - (sources[places] - inputs).abs()


def _gathered(grad: Tensor, dim: int, places: Tensor, weights: Tensor) -> Tensor:
    """An output out of reach adds nothing, even if it is not finite."""
    weights = weights.view(*places.shape, *[1] * (grad.dim() - 1 - dim))
    return (_at(grad, dim, places) * weights).where(weights > 0, 0).sum(dim + 1)
