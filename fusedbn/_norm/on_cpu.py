"""The layers on a CPU in eager mode, with the kernels' accuracy at about PyTorch's speed.

As in the kernels, only the sums are float64. They are taken over tiles that stay in the cache. The passes
over whole tensors are float32, by PyTorch's vectorised BatchNorm kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._norm import portable
from fusedbn._norm.recompute import differentiable_backward
from fusedbn._norm.source import Source
from fusedbn._ops.activations import RELU, activate
from fusedbn._ops.checks import needs_gradient
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.operands import Operands, Running, arguments_of, in_places, replaced
from fusedbn._ops.wide_math import along_channels
from fusedbn._torch import is_exporting, is_plain_eager, suggest_memory_format

_TILE_ELEMENTS_PER_THREAD = 2**17
# With few values in a channel, most of a gradient can cancel. Up to here, all in float64 is as fast.
_SMALL_ELEMENTS = 2**12
# PyTorch's kernel computes x * scale + shift, which cancels where a channel's mean is large. A mean is taken
# off beforehand if its square, times this, exceeds the variance: from four deviations on.
_LARGE_MEAN = 1 / 16


def cpu_serves(operands: Operands, training: bool) -> bool:
    input = operands.input
    if not input.is_cpu or is_compiling() or is_exporting() or not is_plain_eager(input):
        return False
    is_large = input.numel() > (_SMALL_ELEMENTS if training or torch.is_grad_enabled() else 0)
    return is_large and input.dtype != torch.float64 and operands.pre_scale is operands.pre_bias is None


def normalize_on_cpu(operands: Operands, source: Source) -> Tensor:
    """The operands have been checked."""
    if operands.input.dtype != torch.float32:
        return _in_float32(operands, source)
    x, weight, bias, residual = operands.input, operands.weight, operands.bias, operands.residual
    differentiable = needs_gradient(x, weight, bias, residual)
    if differentiable or source.training or source.limits:
        z = _Normalize.apply(x, weight, bias, source)
    else:
        z = _evaluate(x, source.running, weight, bias, source.eps)
    if residual is not None:
        z += residual.float()
    if not differentiable:
        return activate(z, operands.activation, inplace=True)
    if operands.activation == RELU:  # F.relu would save its output, which the caller may change in place
        return F.threshold(z, 0, 0)
    return activate(z, operands.activation)


def _in_float32(operands: Operands, source: Source) -> Tensor:
    """For 16-bit data, so that the result is rounded to 16 bits once."""
    dtype, running = operands.input.dtype, source.running
    residual = None if operands.residual is None else operands.residual.to(dtype)
    x, weight, bias, mean, spread = (None if t is None else t.float() for t in (*operands[:3], *running[:2]))
    operands = replaced(operands, input=x, weight=weight, bias=bias, residual=residual)  # type: ignore[arg-type]
    if not source.training:
        source = replaced(source, running=replaced(running, mean=mean, spread=spread))
    return normalize_on_cpu(operands, source).to(dtype)


def _evaluate(x: Tensor, running: Running, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    mean, variance = running.mean, running.spread
    assert mean is not None and variance is not None
    if torch.addcmul(variance, mean, mean, value=-_LARGE_MEAN).min().item() >= -eps:
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]
    return _off_center(x, mean, (weight, bias, torch.zeros_like(mean), variance), eps)


def _off_center(x: Tensor, center: Tensor, vectors: Sequence[Any], eps: float) -> Tensor:
    """Eval-mode BatchNorm of x - center. The vectors are its weight, bias, mean and variance."""
    z = torch.empty_like(x, memory_format=suggest_memory_format(x))
    torch.sub(x, along_channels(center, x), out=z)
    weight, bias, mean, variance = vectors
    in_place = z, z.new_empty(0), z.new_empty(0)
    return torch.native_batch_norm(z, weight, bias, mean, variance, False, 0.0, eps, out=in_place)[0]


def _split_mean(mean: Tensor, invstd: Tensor) -> tuple[Tensor | None, Tensor]:
    """In two float32 parts. The first is zero where the mean is small, and None if all are."""
    large = (mean * invstd).abs_() > _LARGE_MEAN**-0.5
    center = mean.float().where(large, 0) if large.any() else None
    return center, (mean if center is None else mean - center).float()


def _affine(x: Tensor, mean: tuple[Tensor | None, Tensor], scale: Tensor, shift: Tensor) -> Tensor:
    """`(x - center - rest) * scale + shift`."""
    center, rest = mean
    vectors = scale.float(), shift.float(), rest, torch.ones_like(rest)
    if center is None:
        return torch.native_batch_norm(x, *vectors, False, 0.0, 0.0)[0]
    return _off_center(x, center, vectors, 0.0)


def _moments(x: Tensor) -> portable.Moments:
    """From sums about each channel's first value."""
    pivot, count = x.as_strided([x.size(1)], [x.stride(1)]).double(), x.numel() // x.size(1)
    dot, total = _sums(x, x, pivot)
    mean = total / count
    # Σ x (x - pivot) - mean Σ (x - pivot). Where that cancels, the values are so close that Σ x is exact.
    squares = dot.addcmul_(mean, total.sub_(pivot, alpha=count), value=-1)
    return portable.Moments(mean, 0.0, squares.div_(count).clamp_(min=0), count)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, source: Source) -> Tensor:
        found = portable.finish(_moments(x) if source.training else None, Operands(x, weight, bias), source)
        ctx.save_for_backward(x, weight)
        ctx.source, ctx.coefficients, ctx.mean = source, found, _split_mean(found.center, found.invstd)
        return _affine(x, ctx.mean, found.scale, found.shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), source, wanted = ctx.saved_tensors, ctx.source, ctx.needs_input_grad
        mean, _, invstd, r, d, scale, _ = ctx.coefficients
        if torch.is_grad_enabled() or not is_plain_eager(grad):
            leading, saved = arguments_of(Operands(x, weight)), portable.stacked(ctx.coefficients)
            arguments = *leading, grad, None, saved, None, source.training, source.eps, wanted
            return in_places(differentiable_backward(*arguments), wanted)
        dx = dweight = total = None
        if source.training or wanted[1] or wanted[2]:
            dot, total = _sums(grad, x, mean)
            dweight = dot.mul_(invstd)
            if isinstance(d, Tensor):
                dweight = dot * r + (total * d).where(d != 0, 0)
        if wanted[0] and source.training:
            share = -x.size(1) / x.numel()
            dx = _affine(x, ctx.mean, (dot * invstd).mul_(share), total * share).add_(grad)
            dx.mul_(along_channels(scale.float(), x))
        elif wanted[0]:
            dx = torch.empty_like(x, memory_format=suggest_memory_format(x))
            torch.mul(grad, along_channels(scale.float(), x), out=dx)
        return dx, dweight if wanted[1] else None, total if wanted[2] else None, None


def _sums(grad: Tensor, x: Tensor, center: Tensor) -> tuple[Tensor, Tensor]:
    """Σ grad (x - center) and Σ grad for each channel, in float64."""
    tile, same = _TILE_ELEMENTS_PER_THREAD * torch.get_num_threads(), grad is x
    if x.numel() <= tile or x.numel() == x.size(1):
        wide, ones = x.double(), torch.ones_like(center)
        arguments = wide if same else grad.double(), wide, ones, None, None, center, ones, True, 0.0
        return torch.ops.aten.native_batch_norm_backward.default(*arguments, [False, True, True])[1:]
    if x.dim() > 2 and x.stride(1) == 1:  # channels-last memory is cut by rows
        rows = x.movedim(1, -1).flatten(0, -2)
        return _sums(rows if same else grad.movedim(1, -1).flatten(0, -2), rows, center)
    dim = next(dim for dim, size in enumerate(x.shape) if size > 1)
    length = max(tile * x.size(dim) // x.numel(), 1)
    parts = x.split(length, dim)
    centers = center.split(length) if dim == 1 else [center] * len(parts)
    dots, totals = zip(*map(_sums, parts if same else grad.split(length, dim), parts, centers), strict=True)
    if dim == 1:
        return torch.cat(dots), torch.cat(totals)
    return torch.stack(dots).sum(0), torch.stack(totals).sum(0)
