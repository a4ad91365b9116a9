"""Parts of fake kernels, which give torch.compile the shapes and types of a result without computing it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.checks import real_type
from fusedbn._ops.operands import Coefficients, Operands, operands_from
from fusedbn._torch import suggest_memory_format


def dense_like(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=suggest_memory_format(input))


def new_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Channels-last."""
    order = 0, *range(2, len(shape)), 1
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def new_real(input: Tensor, *shape: int) -> Tensor:
    return input.new_empty(shape, dtype=real_type(input))


def new_coefficients(input: Tensor, channels: int, needed: bool = True) -> Tensor:
    return new_real(input, len(Coefficients._fields) if needed else 0, channels)


def new_gradient(operands: Operands, name: str, channels: int) -> Tensor:
    if name in ("input", "residual"):
        return dense_like(operands.input)
    like = getattr(operands, "weight" if name == "bias" else name)  # the bias is not always kept
    return new_real(operands.input, channels) if like is None else like.new_empty(like.shape)


def new_weight_gradient(weight: Tensor, wide: bool = False) -> Tensor:
    memory_format = torch.preserve_format if weight.is_contiguous() else torch.contiguous_format
    return torch.empty_like(weight, dtype=torch.float32 if wide else None, memory_format=memory_format)


def fake_gradients(*arguments: Any) -> list[Tensor]:
    """For an operator whose last argument flags the wanted gradients."""
    operands, names = operands_from(*arguments[:3]), itertools.compress(Operands._fields, arguments[-1])
    return [new_gradient(operands, name, operands.input.size(1)) for name in names]


def fake_steps(*arguments: Any, filtered: Tensor | None = None) -> list[Tensor]:
    """For a consumer's backward. If it stops before the input's gradient, its results end with the sums."""
    input, wanted = arguments[0][0], arguments[-1]
    totals = input.new_empty(2 * input.size(1) + 1, dtype=torch.float64)
    sums = [] if wanted[0] else [totals] if filtered is None else [filtered, totals]
    return fake_gradients(*arguments) + sums
