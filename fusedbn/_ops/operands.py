"""What a call of a normalisation consists of. csrc/ops/operands.h is the same in C++."""

from typing import NamedTuple

from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION, RELU, Activation


class Operands(NamedTuple):
    """`activation(norm((project(input) + pre_bias) * pre_scale) * weight + bias + residual)`.

    `project` is the 1x1 convolution with the weight `projection`, or without one does nothing.
    An activation that `comes_first` is applied after `pre_bias` instead, and excludes a scale and a residual.
    The operators take `tensors_of(operands)` as one list, and give gradients in the same order.
    """

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    # Before the normalisation.
    pre_scale: Tensor | None = None
    pre_bias: Tensor | None = None
    # After it.
    residual: Tensor | None = None
    # Before all the rest. Only the kernels of pointwise.py take it.
    projection: Tensor | None = None
    # With these, the residual is another BatchNorm's input, and the kernels normalise it. See deferred.py.
    residual_stats: Tensor | None = None
    activation: Activation = NO_ACTIVATION


def tensors_of(operands: Operands) -> list[Tensor | None]:
    return list(operands[:-1])  # type: ignore[arg-type]


def arguments_of(operands: Operands) -> tuple[list[Tensor | None], int, float]:
    """The three arguments that every operator starts with."""
    return tensors_of(operands), *operands.activation


def operands_from(tensors: list[Tensor | None], activation: int, parameter: float) -> Operands:
    """The reverse."""
    return Operands(*tensors, activation=(activation, parameter))  # type: ignore[arg-type, misc]


def saves_mask(operands: Operands) -> bool:
    """A ReLU after a residual saves a bit for each element, in place of the residual."""
    return operands.residual is not None and operands.activation == RELU


class Running(NamedTuple):
    """A layer's buffers. `spread` is BatchNorm's variance or Renorm's standard deviation."""

    mean: Tensor | None
    spread: Tensor | None
    counter: Tensor | None
    momentum: float | None  # None: the cumulative average


# Rows of the statistics that forward saves for backward: `StatsRow` in csrc/kernels/arguments.h.
STATS_ROWS = ("mean", "mean_low", "invstd", "r", "d", "scale", "shift")
