"""The three steps in ATen operations, PyTorch's own. They serve wherever the kernels do not.

Autograd differentiates them, so they also define the derivatives that the kernels do not give.
csrc/kernels/channel.cuh has the same arithmetic. Here `x` is the input in a wider type.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedbn._norm.source import Source
from fusedbn._ops.activations import NO_ACTIVATION, activate, add_and_activate, comes_first
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.operands import Coefficients, Operands, Running, replaced
from fusedbn._ops.wide_math import along_channels, batch_dims, like_input, widen
from fusedbn._torch import functorch_is_active


class Moments(NamedTuple):
    """The mean is in two parts, so that its rounding does not reach the result."""

    center: Tensor  # near the mean, and a constant to autograd
    low: Any  # the mean less the centre
    variance: Tensor  # biased
    size: Any  # the number of values in a channel: an int, or after pooling a tensor


def moments_of(x: Tensor, center: Tensor | None = None) -> Moments:
    dims = batch_dims(x)
    if x.numel() == 0:
        zeros = x.sum(dims)
        return Moments(zeros.detach(), zeros, zeros + 1, 0)
    center = x.detach().mean(dims) if center is None else center
    x = x - along_channels(center, x)
    low = x.mean(dims)
    return Moments(center, low, (x - along_channels(low, x)).square().mean(dims), x.numel() // x.size(1))


def packed(moments: Moments) -> Tensor:
    """As the kernels give them, and ranks exchange them."""
    center, low, variance = (row.double() for row in moments[:3])
    return torch.cat([center, low, variance * moments.size, center.new_full((1,), moments.size)])


def pooled(rows: Tensor) -> Moments:
    """Of a batch, from the packed moments of its parts."""
    sizes, (centers, lows, squares) = rows[:, -1:].detach(), rows[:, :-1].chunk(3, dim=1)
    size = sizes.sum()
    shares = sizes / size.clamp(min=1)
    center = (shares * centers).sum(0).detach()
    gaps = (centers - center) + lows
    low = (shares * gaps).sum(0)
    return Moments(center, low, (squares / size.clamp(min=1) + shares * (gaps - low).square()).sum(0), size)


def statistics_of(moments: Moments, operands: Operands) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance behind any shift and scale."""
    mean, variance = moments.center + moments.low, moments.variance
    if operands.pre_bias is not None:
        # It cancels. But its gradient is zero and not None, and if it is not finite the variance is NaN.
        mean, variance = mean + operands.pre_bias, variance + operands.pre_bias * 0
    if operands.pre_scale is not None:
        mean, variance = mean * operands.pre_scale, variance * operands.pre_scale * operands.pre_scale
    return mean, variance


def finish(moments: Moments | None, operands: Operands, source: Source) -> Coefficients:
    """With moments it moves the buffers. Without, it reads them."""
    input, running = operands.input, source.running
    if moments is None:
        assert running.mean is not None and running.spread is not None
        mean, spread = widen(running.mean, input), widen(running.spread, input)
        invstd = spread.reciprocal() if source.limits else (spread + source.eps).rsqrt()
        if operands.pre_scale is None and operands.pre_bias is None:  # A copy, since the buffer may move.
            return coefficients_of(operands, mean.clone(), 0.0, invstd)
        # The running mean is not in the input's units. So the centre is zero, and d holds the whole offset.
        offset = (offset_of(operands, invstd) - mean) * invstd
        return coefficients_of(operands, torch.zeros_like(mean), 0.0, invstd, 1.0, offset)
    mean, variance = statistics_of(moments, operands)
    if running.counter is not None:
        running.counter.add_(1)
    if source.limits:
        spread = (variance.detach() + source.eps).sqrt()
        corrections: Any = _renorm_corrections(running, mean.detach(), spread, source.limits)
    else:
        spread, corrections = variance.detach() * moments.size / (moments.size - 1), ()
    if isinstance(moments.size, Tensor):  # Ranks may pool a single value, and no host is there to refuse it.
        move_running_stats(running, mean.detach(), spread, only_if=moments.size > 1)
    elif input.numel() != 0:
        move_running_stats(running, mean.detach(), spread)
    invstd = (variance + source.eps).rsqrt()
    return coefficients_of(operands, moments.center, moments.low, invstd, *corrections)


def _renorm_corrections(
    running: Running, mean: Tensor, std: Tensor, limits: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """r and d. The counter has already counted this batch."""
    assert running.mean is not None and running.spread is not None
    rmax, dmax = torch.full_like(std, limits[0]), torch.full_like(std, limits[1])
    if len(limits) > 2 and running.counter is not None:
        step, (warmup, rmax_step, dmax_step) = _batches_seen(running.counter, std) - 1, limits[2:]
        rmax = 1 + (rmax - 1) * _progress(step, warmup, rmax_step)
        dmax = dmax * _progress(step, warmup, dmax_step)
    r = (std / running.spread).clamp(rmax.reciprocal(), rmax)
    return r, ((mean - running.mean) / running.spread).clamp(-dmax, dmax)


def _batches_seen(counter: Tensor, like: Tensor) -> Tensor:
    """For each channel. An ensemble that is folded into the channels has a counter for each member."""
    seen = counter.to(like.dtype)
    return seen if seen.dim() == 0 else seen.repeat_interleave(like.size(0) // seen.size(0))


def _progress(step: Tensor, start: float, end: float) -> Tensor:
    return (step >= end).to(step.dtype) if start == end else ((step - start) / (end - start)).clamp(0, 1)


def move_running_stats(running: Running, mean: Tensor, spread: Tensor, only_if: Tensor | None = None) -> None:
    """Moves the buffers toward a batch's statistics. The counter has already counted that batch."""
    if running.mean is None or running.spread is None:
        return
    factor: Any = 0.0 if running.momentum is None else running.momentum
    if isinstance(factor, Tensor):
        factor = factor.to(mean.dtype)
    if running.momentum is None and running.counter is not None:
        factor = _batches_seen(running.counter, mean).reciprocal()
    traced = is_compiling() or functorch_is_active()
    for buffer, target in ((running.mean, mean), (running.spread, spread)):
        moved = buffer.to(target.dtype) * (1 - factor) + target * factor
        moved = moved if only_if is None else moved.where(only_if, buffer)
        # PyTorch leaves the version of these buffers alone.
        (buffer if traced else buffer.data).copy_(moved)


def offset_of(operands: Operands, like: Tensor) -> Any:
    """What the shift and the scale before the norm make of an input of zero."""
    if operands.pre_bias is None:
        return 0.0
    offset = operands.pre_bias.to(like.dtype, copy=True)  # PyTorch lets it change before backward
    return offset if operands.pre_scale is None else offset * operands.pre_scale


def coefficients_of(
    operands: Operands, center: Tensor, low: Any, invstd: Tensor, r: Any = 1.0, d: Any = 0.0
) -> Coefficients:
    scale, shift = invstd * r, d
    if operands.pre_scale is not None:
        scale = scale * operands.pre_scale
    if operands.weight is not None:
        scale, shift = scale * operands.weight, operands.weight * d
    shift = shift - scale * low if operands.bias is None else shift - scale * low + operands.bias
    return Coefficients(center, low, invstd, r, d, scale, shift)


def stacked(coefficients: Coefficients) -> Tensor:
    """As the kernels have them."""
    zeros = torch.zeros_like(coefficients.scale)
    return torch.stack([zeros + row for row in coefficients])


def apply(x: Tensor, coefficients: Coefficients) -> Tensor:
    center, scale, shift = (along_channels(row, x) for row in (coefficients.center, *coefficients[-2:]))
    return (x - center) * scale + shift


def add_and_round(z: Tensor, operands: Operands) -> Tensor:
    """The residual and the activation, and then the input's type and memory format."""
    residual = None if operands.residual is None else operands.residual.to(operands.input.dtype)
    return like_input(add_and_activate(z, residual, operands.activation), operands.input)


def after_first_activation(operands: Operands) -> Operands:
    """With an activation that comes first, and the bias before that, applied to the input."""
    if not comes_first(operands.activation):
        return operands
    input, bias = operands.input, operands.pre_bias
    z = input if bias is None else input + along_channels(bias, input)
    activated = activate(z, operands.activation).to(input.dtype)
    return replaced(operands, input=activated, pre_bias=None, activation=NO_ACTIVATION)


def unfolded(operands: Operands) -> Operands:
    """With all that comes before the norm applied to the input."""
    operands = after_first_activation(operands)
    x = input = operands.input
    if operands.pre_bias is not None:
        x = x + along_channels(operands.pre_bias, x).to(x.dtype)
    if operands.pre_scale is not None:
        x = (x * along_channels(operands.pre_scale, x)).to(x.dtype)
    return operands if x is input else replaced(operands, input=x, pre_scale=None, pre_bias=None)
