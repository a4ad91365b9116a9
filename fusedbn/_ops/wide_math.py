"""The steps of a normalisation in ATen operations, in a wider type. The portable forms are made of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION, add_and_activate, comes_first
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.operands import Operands, Running
from fusedbn._torch import functorch_is_active, is_jit_tracing, suggest_memory_format


def widen(tensor: Tensor, input: Tensor) -> Tensor:
    """`tensor` in a type with the spare digits that the kernels get from compensation."""
    narrow = input.element_size() < 4 or input.device.type == "mps"
    return tensor.to(torch.float32 if narrow else torch.float64)


def along_channels(vector: Tensor, input: Tensor) -> Tensor:
    return vector.reshape([input.size(1)] + [1] * (input.dim() - 2))


def per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return along_channels(widen(vector, input), input)


def batch_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def like_input(result: Tensor, input: Tensor) -> Tensor:
    result = result.to(input.dtype)
    if functorch_is_active() or is_jit_tracing():  # they have no memory formats
        return result
    return result.contiguous(memory_format=suggest_memory_format(input))


def after_first_activation(operands: Operands) -> Operands:
    """With an activation that comes first, and the bias before that, applied to the input."""
    if not comes_first(operands.activation):
        return operands
    input, bias = operands.input, operands.pre_bias
    z = input if bias is None else input + along_channels(bias, input)
    activated = add_and_activate(z, None, operands.activation).to(input.dtype)
    return operands._replace(input=activated, pre_bias=None, activation=NO_ACTIVATION)


def center(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The input less its mean, the mean and the biased variance."""
    x, dims = widen(input, input), batch_dims(input)
    # Two steps, so that the rounding of the mean does not reach the result.
    rough = x.detach().mean(dims)
    x = x - per_channel(rough, input)
    rest = x.mean(dims)
    x = x - per_channel(rest, input)
    return x, rough + rest, x.square().mean(dims)


def standardize(operands: Operands, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The pre-scaled input at mean 0 and variance 1, and the mean and biased variance that it had."""
    input = operands.input
    x, mean, variance = center(input)
    if operands.pre_bias is not None:
        # It cancels. But its gradient is zero and not None, and if it is not finite the variance is NaN.
        nothing = widen(operands.pre_bias, input) * 0
        x, mean, variance = x + along_channels(nothing, input), mean + operands.pre_bias, variance + nothing
    if operands.pre_scale is not None:
        scale = widen(operands.pre_scale, input)
        x, mean, variance = x * per_channel(scale, input), mean * scale, variance * scale.square()
    return x * per_channel((variance + eps).rsqrt(), input), mean.detach(), variance.detach()


def standardize_with(operands: Operands, mean: Tensor, invstd: Tensor) -> Tensor:
    input = operands.input
    x = widen(input, input)
    if operands.pre_bias is not None:
        x = x + per_channel(operands.pre_bias, input)
    if operands.pre_scale is not None:
        x = x * per_channel(operands.pre_scale, input)
    return (x - per_channel(mean, input)) * per_channel(invstd, input)


def finish_output(standardized: Tensor, operands: Operands) -> Tensor:
    z, input = standardized, operands.input
    if operands.weight is not None:
        z = z * per_channel(operands.weight, input)
    if operands.bias is not None:
        z = z + per_channel(operands.bias, input)
    residual = None if operands.residual is None else operands.residual.to(input.dtype)
    return like_input(add_and_activate(z, residual, operands.activation), input)


def input_gradient(
    dy: Tensor, x: Tensor, centered: Tensor, invstd: Tensor, scale: Tensor, mean_dy: Tensor, mean_dot: Tensor
) -> Tensor:
    """Training mode's dx, from x less its mean and the batch's means of dy and of dy (x - mean)."""
    along_x = centered * per_channel(mean_dot * widen(invstd, x).square(), x)
    return like_input((widen(dy, x) - per_channel(mean_dy, x) - along_x) * per_channel(scale, x), x)


def renorm_corrections(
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
