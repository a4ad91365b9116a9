"""Upsampling whose backward gathers. Inductor's own scatters with atomic adds.

Nearest upsampling by a whole factor, as in a feature pyramid, is spelt as a broadcast, whose backward is a
plain sum. In the linear modes, each input sums the outputs that it reached, along one dimension at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import bind, is_dynamic, nodes_in, operation, tensor
from fusedbn._graph.operations import CONSUMER
from fusedbn._ops.checks import per_dimension
from fusedbn._torch import suggest_memory_format

_SETTINGS = {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None}
_SETTINGS |= {"recompute_scale_factor": None, "antialias": False}  # type: ignore[dict-item]
_LINEAR = ("linear", "bilinear", "trilinear")
MOST_UNROLLED = 0
_FACTORS = (2, 4, 8)  # PyTorch finds each source in floating point, which is exact for these.


def replace_alone(node: fx.Node, memory: Memory, traced: bool) -> None:
    given = bind(node, "input", **_SETTINGS) if traced and operation(node) == "interpolate" else None
    if given is None or given["antialias"] or nodes_in(given["scale_factor"]):
        return
    source = given.pop("input")
    input, output = tensor(source), tensor(node)
    if input is None or output is None or not output.requires_grad or output.numel() == 0:
        return
    if is_dynamic([input.shape[1:], output.shape[1:]]):
        return
    if factors := _whole_factors(input, output, given):
        memory.replace([node], CONSUMER, repeated, source, factors, output.dtype)
    elif given["mode"] in _LINEAR and all(output.size(i) >= input.size(i) for i in range(2, input.dim())):
        memory.replace([node], CONSUMER, upsampled, source, **given)


def _whole_factors(input: Tensor, output: Tensor, given: dict[str, Any]) -> tuple[int, ...] | None:
    if given["mode"] != "nearest" or input.dim() != 4 or min(input.shape[1:]) < 2:
        return None
    factors = [output.size(i) / input.size(i) for i in (2, 3)]
    is_whole = all(factor in _FACTORS for factor in factors)
    is_exact = given["scale_factor"] is None or per_dimension(given["scale_factor"], 2) == factors
    return tuple(map(int, factors)) if is_whole and is_exact else None


def repeated(input: Tensor, factors: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`dtype` is the result's, which autocast may have widened. Like PyTorch's, that result is no view."""
    (batch, channels, height, width), (down, across) = input.shape, factors
    spread = input.to(dtype)[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
    plane = height * down, width * across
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
        return F.interpolate(input, **settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = grad.to(torch.promote_types(grad.dtype, torch.float32))
        for dim, length in enumerate(ctx.plane, 2):
            if length == 1:
                total = total.sum(dim, keepdim=True)
            else:
                sources = _sources(total, dim, ctx.plane, ctx.settings)
                total = _gathered(total, dim, *_taps(sources, length))
        return total.to(ctx.dtype), None


def _sources(like: Tensor, dim: int, plane: Sequence[int], settings: dict[str, Any]) -> Tensor:
    """Where in the input each output lies along this dimension, from PyTorch's operator itself."""
    ramp = torch.arange(plane[dim - 2], device=like.device, dtype=like.dtype)
    ramps = ramp.view(-1, *[1] * (like.dim() - 1 - dim)).expand(1, 1, *plane)
    return F.interpolate(ramps, **settings).movedim(dim, -1)[(0,) * (like.dim() - 1)]


def _taps(sources: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each input, a row of the outputs that it may reach, and a row of its weights in them."""
    outputs = sources.size(0)
    spacing = max((outputs + 1) / length, (outputs - 1) / (length - 1))  # without and with aligned corners
    count = min(int(2 * spacing) + 1, outputs)
    inputs = torch.arange(length, device=sources.device)[:, None]
    first = (sources <= inputs - 1).sum(1, keepdim=True).clamp(max=outputs - count)
    places = first + torch.arange(count, device=sources.device)
    return places, 1 - (sources[places] - inputs).abs()


def _gathered(grad: Tensor, dim: int, places: Tensor, weights: Tensor) -> Tensor:
    weights = weights.view(*places.shape, *[1] * (grad.dim() - 1 - dim))
    if places.size(1) > MOST_UNROLLED:
        terms = grad[(slice(None),) * dim + (places,)]
        return (terms * weights).where(weights > 0, 0).sum(dim + 1)
    pairs = zip(places.unbind(1), weights.unbind(1), strict=True)
    return sum((grad.index_select(dim, place) * weight).where(weight > 0, 0) for place, weight in pairs)
