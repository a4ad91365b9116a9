"""The argument checks that operators share. csrc/ops/checks.h makes the same ones, at less host cost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops.operands import Operands, Running

_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def smaller(first: int, second: int) -> int:
    """`min` would add a guard on symbolic sizes, and torch 2.11 cannot trace `sym_min` of plain ones."""
    is_symbolic = isinstance(first, torch.SymInt) or isinstance(second, torch.SymInt)
    return torch.sym_min(first, second) if is_symbolic else min(first, second)  # type: ignore[return-value]


def per_dimension(setting: Any, dimensions: int = 1) -> list[Any]:
    """A setting such as a stride. One value, alone or in a list, serves every dimension."""
    if not isinstance(setting, (list, tuple)):
        return [setting] * dimensions
    return list(setting) * (dimensions if len(setting) == 1 else 1)


def real_type(input: Tensor) -> torch.dtype:
    """The type of the statistics and sums of this input."""
    return torch.promote_types(input.dtype, torch.float32)


def needs_gradient(*values: Any) -> bool:
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def check_input(input: Tensor) -> None:
    if input.dim() < 2:
        raise ValueError(f"input must have a batch and a channel dimension, but has shape {input.shape}")
    if input.dtype not in _FLOAT_TYPES:
        raise NotImplementedError(f"input must be float16, bfloat16, float32 or float64, not {input.dtype}")


def check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")


def check_like_input(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is None:
        return
    check_device(name, tensor, input)
    if tensor.shape != input.shape:
        raise RuntimeError(f"{name} must have input's shape {input.shape}, but has {tensor.shape}")
    if not tensor.is_floating_point():
        raise RuntimeError(f"{name} must have a floating-point dtype, not {tensor.dtype}")


def check_per_channel(input: Tensor, **vectors: Tensor | None) -> None:
    usual, types = (input.device, input.shape[1:2]), (input.dtype, real_type(input))
    for name, vector in vectors.items():
        if vector is None or ((vector.device, vector.shape) == usual and vector.dtype in types):
            continue
        check_device(name, vector, input)
        if vector.dim() != 1 or vector.size(0) != input.size(1):
            raise RuntimeError(
                f"{name} should contain {input.size(1)} elements, one per channel, not shape {vector.shape}"
            )
        if vector.dtype not in types:
            raise RuntimeError(f"{name} has dtype {vector.dtype}, which does not suit {input.dtype} input")


def check_buffers_are_constant(mean: Tensor | None, spread: Tensor | None, renorm: bool) -> None:
    for name, buffer in (("running_mean", mean), ("running_std" if renorm else "running_var", spread)):
        if buffer is not None and buffer.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"normalisation is not differentiable with respect to {name}")


def check_running_stats(input: Tensor, running: Running, training: bool, renorm: bool) -> None:
    mean, spread, spread_name = running.mean, running.spread, "running_std" if renorm else "running_var"
    for name, buffer in (("running_mean", mean), (spread_name, spread)):
        if buffer is None and not training:
            raise RuntimeError(f"{name} must be defined in evaluation mode")
    check_buffers_are_constant(mean, spread, renorm)
    if (mean is None) != (spread is None):
        raise ValueError(f"running_mean and {spread_name} must either both be None or neither be None")
    if not training and input.is_cuda:  # There PyTorch converts buffers of any floating-point type.
        mean, spread = (_as_type_of(input, buffer) for buffer in (mean, spread))
    check_per_channel(input, **{"running_mean": mean, spread_name: spread})


def _as_type_of(input: Tensor, buffer: Tensor | None) -> Tensor | None:
    if buffer is None or buffer.dtype in (input.dtype, real_type(input)) or not buffer.is_floating_point():
        return buffer
    return buffer.to(input.dtype)


def check_batch_size(input: Tensor) -> None:
    if input.numel() == input.size(1) and input.numel() != 0:
        message = f"Expected more than 1 value per channel when training, got input size {input.shape}"
        raise ValueError(message)


def check_eps(eps: float, training: bool) -> None:
    if eps <= 0:  # which values are refused depends on PyTorch's version, so ask it
        probe = torch.ones(2, 1, device="cpu")
        F.batch_norm(probe, probe[0].clone(), probe[1].clone(), training=training, eps=eps)


def check_limits(rmax: float, dmax: float) -> None:
    if not (rmax >= 1 and dmax >= 0):
        raise ValueError(f"rmax must be at least 1 and dmax at least 0, but they are {rmax} and {dmax}")


def check_renorm(running: Running, limits: Sequence[float]) -> None:
    check_limits(limits[0], limits[1])
    if running.mean is None or running.spread is None:
        raise ValueError("Batch Renormalization needs running_mean and running_std, in training too")


def check_operands(operands: Operands, running: Running, training: bool, renorm: bool = False) -> None:
    input = operands.input
    check_input(input)
    check_like_input("residual", operands.residual, input)
    check_running_stats(input, running, training, renorm)
    before = {"scale": operands.pre_scale, "linear_bias": operands.pre_bias}
    check_per_channel(input, weight=operands.weight, bias=operands.bias, **before)
