"""The layers on a CPU in eager mode, with the kernels' accuracy at about PyTorch's speed.

As in the kernels, only the sums are float64. They are taken over tiles that stay in the cache. The passes
over whole tensors are float32, by PyTorch's vectorised BatchNorm kernel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops.activations import NO_ACTIVATION, RELU, activate_in_place, add_and_activate
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.differentiable_backward import differentiable_backward
from fusedbn._ops.operands import STATS_ROWS, Operands, Running, tensors_of
from fusedbn._ops.wide_math import along_channels, move_running_stats, renorm_corrections
from fusedbn._torch import is_exporting, is_plain_eager, suggest_memory_format

_TILE_ELEMENTS_PER_THREAD = 2**17
# With few values in a channel, most of a gradient can cancel. Up to here, all in float64 is as fast.
_SMALL_ELEMENTS = 2**12
# PyTorch's kernel computes x * scale + shift, which cancels where a channel's mean is large. A mean is taken
# off beforehand if its square, times this, exceeds the variance: from four deviations on.
_LARGE_MEAN = 1 / 16


def cpu_serves(operands: Operands, training: bool) -> bool:
    input = operands.input
    return (
        input.is_cpu
        and not is_compiling()
        and input.dtype != torch.float64
        and input.numel() > (_SMALL_ELEMENTS if training or torch.is_grad_enabled() else 0)
        and operands.pre_scale is None
        and operands.pre_bias is None
        and is_plain_eager(input)
        and not is_exporting()
    )


def normalize_on_cpu(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float]
) -> Tensor:
    """The operands have been checked, and the counter has counted this batch."""
    if operands.input.dtype != torch.float32:
        return _in_float32(operands, running, training, eps, limits)
    x, weight, bias, residual = operands.input, operands.weight, operands.bias, operands.residual
    differentiable = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, weight, bias, residual)
    )
    if differentiable or training or limits:
        z = _Normalize.apply(x, weight, bias, running, training, eps, limits)
    else:
        z = _evaluate(x, running, weight, bias, eps)
    if residual is not None:
        z += residual.float()
    if not differentiable:
        return activate_in_place(z, operands.activation)
    if operands.activation == RELU:  # F.relu would save its output, which the caller may change in place
        return F.threshold(z, 0, 0)
    return add_and_activate(z, None, operands.activation)


def _in_float32(operands: Operands, running: Running, training: bool, *settings: Any) -> Tensor:
    """For 16-bit data, so that the result is rounded to 16 bits once."""
    dtype = operands.input.dtype
    residual = None if operands.residual is None else operands.residual.to(dtype)
    x, weight, bias, mean, spread = (None if t is None else t.float() for t in (*operands[:3], *running[:2]))
    operands = operands._replace(input=x, weight=weight, bias=bias, residual=residual)  # type: ignore[arg-type]
    running = running if training else running._replace(mean=mean, spread=spread)
    return normalize_on_cpu(operands, running, training, *settings).to(dtype)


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


class _Statistics(NamedTuple):
    mean: Tensor  # float64, as are the next two
    invstd: Tensor
    corrections: tuple[Tensor, Tensor] | None  # Renorm's r and d
    # The mean in two float32 parts. The first is zero where the mean is small, and None if all are.
    center: Tensor | None
    rest: Tensor

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        """`(x - mean) * scale + shift`."""
        vectors = (
            scale.float(),
            None if shift is None else shift.float(),
            self.rest,
            torch.ones_like(self.rest),
        )
        if self.center is None:
            return torch.native_batch_norm(x, *vectors, False, 0.0, 0.0)[0]
        return _off_center(x, self.center, vectors, 0.0)


def _statistics(
    x: Tensor, running: Running, training: bool, eps: float, limits: Sequence[float]
) -> _Statistics:
    """In training it moves the buffers."""
    corrections = None
    if training:
        count = x.numel() // x.size(1)
        mean, variance = _moments(x, count)
        invstd = (variance + eps).rsqrt_()
        spread = invstd.reciprocal() if limits else variance * (count / (count - 1))
        corrections = renorm_corrections(running, mean, spread, limits) if limits else None
        move_running_stats(running, mean, spread)
    else:
        assert running.mean is not None and running.spread is not None
        mean, spread = running.mean.double(), running.spread.double()
        variance = spread.square() if limits else spread
        invstd = spread.reciprocal() if limits else (spread + eps).rsqrt_()
    large = torch.addcmul(variance, mean, mean, value=-_LARGE_MEAN) < 0
    center = mean.float().where(large, 0) if large.any() else None
    return _Statistics(mean, invstd, corrections, center, (mean if center is None else mean - center).float())


def _moments(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, from sums about each channel's first value."""
    pivot = x.as_strided([x.size(1)], [x.stride(1)]).double()
    dot, total = _sums(x, x, pivot)
    mean = total / count
    # Σ x (x - pivot) - mean Σ (x - pivot). Where that cancels, the values are so close that Σ x is exact.
    squares = dot.addcmul_(mean, total.sub_(pivot, alpha=count), value=-1)
    return mean, squares.div_(count).clamp_(min=0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Tensor:
        _, ctx.training, ctx.eps, _ = settings
        stats = _statistics(x, *settings)
        scale, shift = stats.invstd if weight is None else stats.invstd * weight, bias
        if stats.corrections is not None:
            r, d = stats.corrections
            scale, shift = scale * r, d if weight is None else d * weight
            shift = shift if bias is None else shift + bias
        ctx.save_for_backward(x, weight)
        ctx.stats, ctx.scale = stats, scale.float()
        return stats.affine(x, ctx.scale, shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), stats, wanted = ctx.saved_tensors, ctx.stats, ctx.needs_input_grad
        if torch.is_grad_enabled() or not is_plain_eager(grad):
            return *_differentiable_gradients(ctx, x, weight, grad), *[None] * 4
        dx = dweight = total = None
        if ctx.training or wanted[1] or wanted[2]:
            dot, total = _sums(grad, x, stats.mean)
            dweight = dot.mul_(stats.invstd)
            if stats.corrections is not None:
                r, d = stats.corrections
                dweight = dot * r + (total * d).where(d != 0, 0)
        if wanted[0] and ctx.training:
            share = -x.size(1) / x.numel()
            along_x, shift = (dot * stats.invstd).mul_(share), total * share
            dx = stats.affine(x, along_x, shift).add_(grad)
            dx.mul_(along_channels(ctx.scale, x))
        elif wanted[0]:
            dx = torch.empty_like(x, memory_format=suggest_memory_format(x))
            torch.mul(grad, along_channels(ctx.scale, x), out=dx)
        return dx, dweight if wanted[1] else None, total if wanted[2] else None, *[None] * 4


def _differentiable_gradients(
    ctx: Any, x: Tensor, weight: Tensor | None, grad: Tensor
) -> list[Tensor | None]:
    zeros = torch.zeros_like(ctx.stats.mean)
    r, d = ctx.stats.corrections or (zeros + 1, zeros)
    rows = {"mean": ctx.stats.mean, "invstd": ctx.stats.invstd, "r": r, "d": d}
    stats = torch.stack([rows.get(name, zeros) for name in STATS_ROWS])
    tensors = tensors_of(Operands(x, weight))
    wanted = [*ctx.needs_input_grad[:3], *[False] * (len(tensors) - 3)]
    found = differentiable_backward(
        tensors, *NO_ACTIVATION, grad, None, stats, None, ctx.training, ctx.eps, wanted
    )
    return [found.pop(0) if want else None for want in wanted[:3]]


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
