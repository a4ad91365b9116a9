"""The layers in ATen operations: for CPU and meta tensors, torch.func, and machines with no compiler."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from fusedbn.extensions.activations import Activation, add_and_activate
from fusedbn.extensions.checks import (
    check_batch_size,
    check_input,
    check_like_input,
    check_per_channel,
    check_running_stats,
)
from fusedbn.extensions.tracing import kept_for_backward


class Operands(NamedTuple):
    """The tensors of `activation(norm((input + pre_bias) * pre_scale) * weight + bias + residual)`."""

    input: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    pre_scale: Tensor | None = None
    pre_bias: Tensor | None = None


class Running(NamedTuple):
    """A layer's buffers. `spread` is BatchNorm's variance or Renorm's standard deviation."""

    mean: Tensor | None
    spread: Tensor | None
    counter: Tensor | None
    momentum: float | None


def widen(tensor: Tensor, input: Tensor) -> Tensor:
    """`tensor` in a type with the spare digits that the kernels get from compensation."""
    narrow = input.element_size() < 4 or input.device.type == "mps"
    return tensor.to(torch.float32 if narrow else torch.float64)


def per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return widen(vector, input).reshape([input.size(1)] + [1] * (input.dim() - 2))


def batch_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def like_input(result: Tensor, input: Tensor) -> Tensor:
    result = result.to(input.dtype)
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():  # they have no memory formats
        return result
    return result.contiguous(memory_format=suggest_memory_format(input))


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
        mean = mean + operands.pre_bias
        x = x + per_channel(operands.pre_bias, input) * 0  # it cancels: a gradient of zero, not None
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


def finish_output(standardized: Tensor, operands: Operands, activation: Activation) -> Tensor:
    z, input = standardized, operands.input
    if operands.weight is not None:
        z = z * per_channel(operands.weight, input)
    if operands.bias is not None:
        z = z + per_channel(operands.bias, input)
    residual = None if operands.residual is None else operands.residual.to(input.dtype)
    return like_input(add_and_activate(z, residual, activation), input)


def input_gradient(
    dy: Tensor, x: Tensor, centered: Tensor, invstd: Tensor, scale: Tensor, mean_dy: Tensor, mean_dot: Tensor
) -> Tensor:
    """Training mode's dx, from x less its mean and the batch's means of dy and of dy (x - mean)."""
    along_x = centered * per_channel(mean_dot * widen(invstd, x).square(), x)
    return like_input((widen(dy, x) - per_channel(mean_dy, x) - along_x) * per_channel(scale, x), x)


def move_running_stats(running: Running, mean: Tensor, spread: Tensor, only_if: Tensor | None = None) -> None:
    """Moves the buffers toward a batch's statistics. The counter has already counted that batch."""
    if running.mean is None or running.spread is None:
        return
    factor: Tensor | float = running.momentum or 0.0
    if running.momentum is None and running.counter is not None:
        factor = running.counter.to(mean.dtype).reciprocal()
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    for buffer, target in ((running.mean, mean), (running.spread, spread)):
        moved = buffer.to(target.dtype) * (1 - factor) + target * factor
        moved = moved if only_if is None else moved.where(only_if, buffer)
        # PyTorch leaves the version of these buffers alone.
        (buffer if traced else buffer.data).copy_(moved)


def _renorm_corrections(
    running: Running, mean: Tensor, std: Tensor, limits: Sequence[float]
) -> tuple[Tensor, Tensor]:
    assert running.mean is not None and running.spread is not None
    rmax, dmax = torch.full_like(std, limits[0]), torch.full_like(std, limits[1])
    if len(limits) > 2 and running.counter is not None:
        warmup, rmax_step, dmax_step = limits[2:]
        since_warmup = (running.counter - 1).to(std.dtype) - warmup
        rmax = 1 + (rmax - 1) * (since_warmup / (rmax_step - warmup)).clamp(0, 1)
        dmax = dmax * (since_warmup / (dmax_step - warmup)).clamp(0, 1)
    r = (std / running.spread).clamp(rmax.reciprocal(), rmax)
    return r, ((mean - running.mean) / running.spread).clamp(-dmax, dmax)


def check_operands(operands: Operands, running: Running, training: bool, renorm: bool = False) -> None:
    input, residual, weight, bias, pre_scale, pre_bias = operands
    check_input(input)
    check_like_input("residual", residual, input)
    check_running_stats(
        input, running.mean, running.spread, "running_std" if renorm else "running_var", training
    )
    check_per_channel(input, weight=weight, bias=bias, scale=pre_scale, linear_bias=pre_bias)


def normalize_portably(
    operands: Operands,
    running: Running,
    training: bool,
    eps: float,
    limits: Sequence[float],
    activation: Activation,
) -> Tensor:
    """BatchNorm, or with `limits` (rmax, dmax, then the steps of any schedule) Renorm."""
    input, renorm = operands.input, len(limits) > 0
    if input.dim() == 1 and input.numel() == 0:  # PyTorch lets this through, with no channels to check
        return input.clone()
    check_operands(operands, running, training, renorm)
    if not training:
        assert running.mean is not None and running.spread is not None
        spread = widen(running.spread, input)
        invstd = spread.reciprocal() if renorm else (spread + eps).rsqrt()
        return finish_output(standardize_with(operands, running.mean, invstd), operands, activation)

    check_batch_size(input)
    if running.counter is not None:
        running.counter.add_(1)
    if input.numel() == 0:
        ones = input.new_ones(input.size(1))
        return finish_output(standardize_with(operands, ones, ones), operands, activation)
    z, mean, variance = standardize(operands, eps)
    if renorm:
        std = (variance + eps).sqrt()
        r, d = _renorm_corrections(running, mean, std, limits)
        r, d = kept_for_backward(torch.stack([r, d]))
        z = z * per_channel(r, input) + per_channel(d, input)
        move_running_stats(running, mean, std)
    else:
        count = input.numel() // input.size(1)
        move_running_stats(running, mean, variance * count / (count - 1))
    return finish_output(z, operands, activation)
