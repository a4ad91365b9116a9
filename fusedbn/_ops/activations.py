"""The activations that can be fused, as the kernels number them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ActivationLike = str | nn.Module | None
# The number in csrc/math/activations.h, and the slope or alpha. For `_RECTIFIABLE`, 1 if a ReLU follows.
Activation = tuple[int, float]

# A row for each kind: its name, its module, its usual slope or alpha, and its portable form. That takes the
# tensor, the slope or alpha, and whether it may overwrite the tensor.
_KINDS: tuple[tuple[Any, Any, float, Callable[[Tensor, float, bool], Tensor]], ...] = (
    (None, None, 0.0, lambda z, _, inplace: z),
    ("relu", nn.ReLU, 0.0, lambda z, _, inplace: F.relu(z, inplace)),
    ("silu", nn.SiLU, 0.0, lambda z, _, inplace: F.silu(z, inplace)),
    ("relu6", nn.ReLU6, 0.0, lambda z, _, inplace: F.relu6(z, inplace)),
    ("leaky_relu", nn.LeakyReLU, 0.01, lambda z, slope, inplace: F.leaky_relu(z, slope, inplace)),
    ("hardswish", nn.Hardswish, 0.0, lambda z, _, inplace: F.hardswish(z, inplace)),
    ("gelu", nn.GELU, 0.0, lambda z, _, inplace: F.gelu(z)),
    ("elu", nn.ELU, 1.0, lambda z, alpha, inplace: F.elu(z, alpha, inplace)),
    ("mish", nn.Mish, 0.0, lambda z, _, inplace: F.mish(z, inplace)),
    ("gelu", None, 0.0, lambda z, _, inplace: F.gelu(z, approximate="tanh")),
    ("tanh", None, 0.0, lambda z, _, inplace: torch.tanh(z)),
    ("sigmoid", None, 0.0, lambda z, _, inplace: torch.sigmoid(z)),
)
NO_ACTIVATION, RELU, _GELU_TANH = (0, 0.0), (1, 0.0), (9, 0.0)
# A ReLU whose result's user filters the gradient, so that the norm's backward need not.
RELU_FILTERED_BY_USER = 1, 1.0
SATURATING = {"tanh": (10, 0.0), "sigmoid": (11, 0.0)}  # Only the backend fuses these two.
_BY_NAME = {name: (kind, usual) for kind, (name, module, usual, _) in enumerate(_KINDS) if module}
_NAMES = {kind: name for kind, (name, *_) in enumerate(_KINDS) if name}
# Exact types: a subclass may compute anything.
ACTIVATION_MODULES: dict[type, str] = {module: name for name, module, *_ in _KINDS if module}
_RECTIFIABLE = tuple(kind for kind, name in _NAMES.items() if name in ("hardswish", "gelu", "mish", "tanh"))
# Added to a kind, it puts the activation before the normalisation. Only these may come there.
_COMES_FIRST = 64
_MAY_COME_FIRST = ("relu", "leaky_relu", "silu", "gelu", "mish")


def parse_activation(activation: ActivationLike) -> Activation:
    if activation is None:
        return NO_ACTIVATION
    if isinstance(activation, str):
        if activation not in _BY_NAME:
            raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(_BY_NAME)}")
        return _BY_NAME[activation]
    name = ACTIVATION_MODULES.get(type(activation))
    if name is None:
        known = f"one of {', '.join(_BY_NAME)}, or the matching PyTorch module"
        raise TypeError(f"activation must be {known}, but got {type(activation).__name__}")
    if name == "relu":
        return RELU
    if isinstance(activation, nn.LeakyReLU):
        return _BY_NAME[name][0], float(activation.negative_slope)
    if isinstance(activation, nn.ELU):
        return _BY_NAME[name][0], float(activation.alpha)
    if isinstance(activation, nn.GELU) and activation.approximate == "tanh":
        return _GELU_TANH
    if isinstance(activation, nn.ReLU6) and (activation.min_val != 0 or activation.max_val != 6):
        raise ValueError("activation is a ReLU6 whose limits are no longer 0 and 6")
    return _BY_NAME[name]


def name_of(activation: Activation) -> str:
    return _NAMES[activation[0]] + " + relu" * _is_rectified(activation)


def rectified(activation: Activation) -> Activation | None:
    """The activation and then a ReLU, if the kernels have that."""
    if activation[0] in _RECTIFIABLE:
        return activation[0], 1.0
    return activation if name_of(activation) in ("relu", "relu6", "sigmoid") else None


def _is_rectified(activation: Activation) -> bool:
    return activation[0] % _COMES_FIRST in _RECTIFIABLE and activation[1] != 0


def put_first(activation: Activation) -> Activation | None:
    """What an operator is given to apply it before the normalisation, if the kernels have that."""
    is_known = _NAMES.get(activation[0]) in _MAY_COME_FIRST and activation[0] != _GELU_TANH[0]
    return (activation[0] + _COMES_FIRST, activation[1]) if is_known else None


def in_backward(activation: Activation) -> Activation:
    return NO_ACTIVATION if activation == RELU_FILTERED_BY_USER else activation


def comes_first(activation: Activation) -> bool:
    return activation[0] >= _COMES_FIRST


def is_non_decreasing(activation: Activation) -> bool:
    """Whether the largest argument always gives the largest result."""
    name = _NAMES.get(activation[0])
    has_rising_tail = name in ("leaky_relu", "elu") and activation[1] >= 0
    return has_rising_tail or name in (None, "relu", "relu6", *SATURATING)


def add_and_activate(z: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """`activation(z + residual)` in ATen operations."""
    return activate(z if residual is None else z + residual.to(z.dtype), activation)


def activate(z: Tensor, activation: Activation, inplace: bool = False) -> Tensor:
    z = _KINDS[activation[0] % _COMES_FIRST][-1](z, activation[1], inplace)
    return F.relu(z, inplace) if _is_rectified(activation) else z
