"""The extension that holds the layer's operators and those of its three steps, with their fake kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedbn._norm.recompute import differentiable_backward
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import dense_like, fake_gradients, fake_steps, new_coefficients
from fusedbn._ops.operands import operands_from, saves_mask
from fusedbn._torch import suggest_memory_format


def _fake_store(tensors: list[Any], activation: int, parameter: float, *rest: Any) -> tuple[Tensor, Tensor]:
    input, masked = tensors[0], rest[-1] and saves_mask(operands_from(tensors, activation, parameter))
    planar = input.dim() > 2 and suggest_memory_format(input) == torch.contiguous_format
    size = input.numel() // (16 // input.element_size()) + (2 * math.prod(input.shape[:2]) if planar else 1)
    return dense_like(input), input.new_empty(size if masked else 0, dtype=torch.uint8)


def _fake_layer(tensors: list[Any], activation: int, parameter: float, for_backward: bool, *_: Any) -> Any:
    output, mask = _fake_store(tensors, activation, parameter, for_backward)
    return output, new_coefficients(output, output.size(1), for_backward), mask


def _fake_store_backward(*arguments: Any) -> list[Tensor]:
    operands, mask = operands_from(*arguments[:3]), arguments[4]
    filters = mask is not None or operands.residual is not None
    return fake_steps(*arguments, filtered=dense_like(operands.input) if filters else None)


def _fake_finish(tensors: list[Any], *_: Any) -> Tensor:
    return new_coefficients(tensors[0], tensors[0].size(1))


_FAKES: Any = {
    **dict.fromkeys(("_train", "_evaluate"), _fake_layer),
    "_backward": fake_gradients,
    "_moments": lambda input: input.new_empty(3 * input.size(1) + 1, dtype=torch.float64),
    **dict.fromkeys(("_finish", "_finish_running", "_measure"), _fake_finish),
    "_store": _fake_store,
    "_store_with": lambda tensors, *_: dense_like(tensors[0]),
    "_store_backward": _fake_store_backward,
}
layer_kernels = lazy_extension("batch_norm", _FAKES, {"_differentiable_backward": differentiable_backward})
