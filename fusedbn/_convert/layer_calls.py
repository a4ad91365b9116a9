"""One BatchNorm call of a converted model: on the kernels if they give the same, else by PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedbn import functional
from fusedbn._batch_norm import _FusedBatchNorm
from fusedbn._convert import stock_callables
from fusedbn._norm import Operands, Running, Source, normalize_as_one_node
from fusedbn._ops.activations import ActivationLike, add_and_activate, parse_activation
from fusedbn._patches import active_mode, replaced_part
from fusedbn._sync import exchange_of


def arguments(input: Any, residual: Any = None, activation: Any = None) -> tuple[Any, Any, Any]:
    return input, residual, activation


def why_stock(tensor_type: Any, input: Any, *state: Any) -> str | None:
    """Why `F.batch_norm` itself has to be called on these tensors, if it has."""
    # replaced_part() is a constant to torch.compile, which guards on what is read here.
    if F.batch_norm is not stock_callables.BATCH_NORM_FUNCTION:
        return "F.batch_norm is patched"
    if (patch := replaced_part("batch_norm")) is not None:
        return f"{patch} is patched"
    if (mode := active_mode()) is not None:
        return f"{mode} is active"
    if type(input) is not tensor_type or (tensor_type is Tensor and input.layout != torch.strided):
        return "its input is no plain tensor"
    for tensor in state:
        if tensor is not None and type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return "its parameters or buffers are no plain tensors"
    return None


def stock_forward(layer: Any, function: Any, input: Any, residual: Any, activation: ActivationLike) -> Any:
    """PyTorch's `forward`, where `function` is that or fusedbn's."""
    is_own = function in stock_callables.OWN_FORWARDS
    output = super(_FusedBatchNorm, layer).forward(input) if is_own else function(layer, input)
    return add_and_activate(output, residual, parse_activation(activation))


def suits_frozen_norm(input: Tensor, *state: Any) -> bool:
    """Whether the arithmetic of a frozen layer is BatchNorm: it would also broadcast, and take any type."""
    *vectors, eps = state
    if input.dim() != 4 or not input.is_floating_point() or type(eps) is not float or eps < 0:
        return False
    for vector in vectors:
        if vector is None or vector.shape != input.shape[1:2] or vector.device != input.device:
            return False
        if vector.dtype != vectors[0].dtype or torch.promote_types(input.dtype, vector.dtype) != vector.dtype:
            return False
    return not vectors[0].requires_grad and not vectors[1].requires_grad


class FunctionalCall(NamedTuple):
    """The arguments of `F.batch_norm` after the input. Each method takes the input, and what is fused."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def local(self, input: Tensor, residual: Tensor | None, activation: ActivationLike) -> Tensor:
        return functional.batch_norm(input, *self, residual=residual, activation=activation)

    def pooled(self, layer: nn.Module, input: Tensor, residual: Any = None, activation: Any = None) -> Tensor:
        """With the statistics of all the ranks of `layer`, which counts its own batches."""
        parsed, running = parse_activation(activation), Running(*self[:2], None, self.momentum)
        operands = Operands(input, self.weight, self.bias, residual=residual, activation=parsed)
        return normalize_as_one_node(operands, Source(running, True, self.eps, exchange=exchange_of(layer)))
