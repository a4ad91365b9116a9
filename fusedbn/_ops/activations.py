"""The activations that can be fused, as the kernels number them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ActivationLike = str | nn.Module | None
# The number in csrc/math/activations.h, and the slope or alpha. For `_RECTIFIABLE`, 1 if a ReLU follows.
Activation = tuple[int, float]

NO_ACTIVATION: Activation = (0, 0.0)
RELU: Activation = (1, 0.0)
_GELU_TANH: Activation = (9, 0.0)
_BY_NAME: dict[str, Activation] = {
    "relu": RELU,
    "silu": (2, 0.0),
    "relu6": (3, 0.0),
    "leaky_relu": (4, 0.01),
    "hardswish": (5, 0.0),
    "gelu": (6, 0.0),
    "elu": (7, 1.0),
    "mish": (8, 0.0),
}
# Only the backend fuses these two.
SATURATING: dict[str, Activation] = {"tanh": (10, 0.0), "sigmoid": (11, 0.0)}
_NAMES = {kind: name for name, (kind, _) in [*_BY_NAME.items(), *SATURATING.items(), ("gelu", _GELU_TANH)]}
_RECTIFIABLE = tuple(kind for kind, name in _NAMES.items() if name in ("hardswish", "gelu", "mish", "tanh"))
# Added to a kind, it puts the activation before the normalisation. Only these may come there.
_COMES_FIRST = 64
_MAY_COME_FIRST = ("relu", "leaky_relu", "silu", "gelu", "mish")
# Exact types: a subclass may compute anything.
ACTIVATION_MODULES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
    nn.ELU: "elu",
    nn.Mish: "mish",
}
# Each takes the tensor, the slope or alpha, and whether it may overwrite the tensor.
_ATEN_FORMS: tuple[Callable[[Tensor, float, bool], Tensor], ...] = (
    lambda z, _, inplace: z,
    lambda z, _, inplace: F.relu(z, inplace),
    lambda z, _, inplace: F.silu(z, inplace),
    lambda z, _, inplace: F.relu6(z, inplace),
    lambda z, slope, inplace: F.leaky_relu(z, slope, inplace),
    lambda z, _, inplace: F.hardswish(z, inplace),
    lambda z, _, inplace: F.gelu(z),
    lambda z, alpha, inplace: F.elu(z, alpha, inplace),
    lambda z, _, inplace: F.mish(z, inplace),
    lambda z, _, inplace: F.gelu(z, approximate="tanh"),
    lambda z, _, inplace: torch.tanh(z),
    lambda z, _, inplace: torch.sigmoid(z),
)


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
    z = _ATEN_FORMS[activation[0] % _COMES_FIRST](z, activation[1], inplace)
    return F.relu(z, inplace) if _is_rectified(activation) else z
