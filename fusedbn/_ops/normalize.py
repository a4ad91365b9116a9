"""The operator behind every layer: BatchNorm or Batch Renormalization, with what is fused around it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops.activations import RELU, add_and_activate
from fusedbn._ops.checks import check_batch_size, check_eps, check_operands, real_type
from fusedbn._ops.differentiable_backward import differentiable_backward
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.operands import STATS_ROWS, Operands, Running, operands_from, tensors_of
from fusedbn._ops.wide_math import (
    finish_output,
    move_running_stats,
    per_channel,
    standardize,
    standardize_with,
    widen,
)
from fusedbn._torch import is_exporting, suggest_memory_format
from fusedbn.extensions.loader import OPS
from fusedbn.extensions.sources import NAMESPACE


def normalize(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float] = ()
) -> Tensor:
    """BatchNorm, or with `limits` (rmax, dmax, then the steps of any schedule) Renorm."""
    check_eps(eps, training)
    if limits:
        check_limits(limits[0], limits[1])
        if running.mean is None or running.spread is None:
            raise ValueError("Batch Renormalization needs running_mean and running_std, in training too")
    if kernels_serve(operands.input, layer_kernels):
        return OPS.normalize.default(
            tensors_of(operands), *operands.activation, *running, training, eps, limits
        )
    if is_exporting() and not limits and _is_stock_batch_norm(operands, running):
        return _normalize_for_exporters(operands, running, training, eps)
    return _normalize_portably(operands, running, training, eps, limits)


def check_limits(rmax: float, dmax: float) -> None:
    if not (rmax >= 1 and dmax >= 0):
        raise ValueError(f"rmax must be at least 1 and dmax at least 0, but they are {rmax} and {dmax}")


def _is_stock_batch_norm(operands: Operands, running: Running) -> bool:
    cumulative = running.momentum is None and running.counter is not None
    return not cumulative and operands.pre_scale is None and operands.pre_bias is None


def _normalize_for_exporters(operands: Operands, running: Running, training: bool, eps: float) -> Tensor:
    """Runtimes and quantisers know PyTorch's operator, and fold it into the layer before."""
    if running.counter is not None:
        running.counter.add_(1)
    state = running.mean, running.spread, operands.weight, operands.bias
    output = F.batch_norm(operands.input, *state, training, running.momentum or 0.0, eps)
    return add_and_activate(output, operands.residual, operands.activation)


def _normalize_portably(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float]
) -> Tensor:
    input, renorm = operands.input, len(limits) > 0
    if input.dim() == 1 and input.numel() == 0:  # PyTorch lets this through, with no channels to check
        return input.clone()
    check_operands(operands, running, training, renorm)
    if not training:
        assert running.mean is not None and running.spread is not None
        spread = widen(running.spread, input)
        invstd = spread.reciprocal() if renorm else (spread + eps).rsqrt()
        return finish_output(standardize_with(operands, running.mean, invstd), operands)

    check_batch_size(input)
    if running.counter is not None:
        running.counter.add_(1)
    if input.numel() == 0:
        ones = input.new_ones(input.size(1))
        return finish_output(standardize_with(operands, ones, ones), operands)
    z, mean, variance = standardize(operands, eps)
    if renorm:
        std = (variance + eps).sqrt()
        r, d = _renorm_corrections(running, mean, std, limits)
        r, d = _kept_for_backward(torch.stack([r, d]))
        z = z * per_channel(r, input) + per_channel(d, input)
        move_running_stats(running, mean, std)
    else:
        count = input.numel() // input.size(1)
        move_running_stats(running, mean, variance * count / (count - 1))
    return finish_output(z, operands)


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


def _define_opaque_copy() -> Any:
    if not hasattr(OPS, "_opaque_copy"):  # an exported file may be run twice
        torch.library.define(f"{NAMESPACE}::_opaque_copy", "(Tensor values) -> Tensor")
        torch.library.impl(f"{NAMESPACE}::_opaque_copy", "CompositeExplicitAutograd", torch.clone)
    return OPS._opaque_copy.default


_OPAQUE_COPY = _define_opaque_copy()


def _kept_for_backward(constants: Tensor) -> Tensor:
    """Stops torch.compile from computing these again in backward, from buffers that have moved by then."""
    return _OPAQUE_COPY(constants) if torch.compiler.is_compiling() and not is_exporting() else constants


def dense_like(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=suggest_memory_format(input))


def new_real(input: Tensor, *shape: int) -> Tensor:
    return input.new_empty(shape, dtype=real_type(input))


def _mask_bytes(input: Tensor) -> int:
    lanes = 16 // input.element_size()
    planar = input.dim() > 2 and suggest_memory_format(input) == torch.contiguous_format
    return input.numel() // lanes + (2 * input.size(0) * input.size(1) if planar else 1)


def _fake_forward(
    tensors: list[Tensor | None], activation: int, parameter: float, for_backward: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    operands = operands_from(tensors, activation, parameter)
    input = operands.input
    masked = for_backward and operands.residual is not None and operands.activation == RELU
    stats = new_real(input, len(STATS_ROWS) if for_backward else 0, input.size(1))
    return dense_like(input), stats, input.new_empty(_mask_bytes(input) if masked else 0, dtype=torch.uint8)


def _fake_backward(
    tensors: list[Tensor | None], activation: int, parameter: float, *rest: Any
) -> list[Tensor]:
    operands, wanted = operands_from(tensors, activation, parameter), rest[-1]
    input = operands.input

    def gradient_of(name: str) -> Tensor:
        if name in ("input", "residual"):
            return dense_like(input)
        like = getattr(operands, "weight" if name == "bias" else name)  # the bias is not always kept
        return new_real(input, input.size(1)) if like is None else like.new_empty(like.shape)

    return [gradient_of(name) for name, want in zip(Operands._fields, wanted, strict=False) if want]


layer_kernels = lazy_extension(
    "batch_norm",
    fakes={"_train": _fake_forward, "_evaluate": _fake_forward, "_backward": _fake_backward},
    in_python={"_differentiable_backward": differentiable_backward},
)
