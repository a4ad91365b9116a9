"""What a call of a normalisation consists of. csrc/ops/operands.h is the same in C++."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION, RELU, Activation

_Record = TypeVar("_Record", bound=tuple)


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
    # Before all the rest. Only the kernels of _fusions/conv1x1.py take it.
    projection: Tensor | None = None
    # With these, the residual is another BatchNorm's input, and the kernels normalise it.
    residual_coefficients: Tensor | None = None
    activation: Activation = NO_ACTIVATION


# The first operands are the input and those that fold into the coefficients.
FOLDED = Operands._fields.index("residual")
# An operator's backward has a flag for each operand, which says whether its gradient is wanted.
ONLY_INPUT = [name == "input" for name in Operands._fields[:-1]]


def replaced(record: _Record, **fields: Any) -> _Record:
    """A named tuple's `_replace`, whose result torch 2.11 empties at a graph break."""
    known: Any = record
    return type(known)(*[fields.get(name, known[place]) for place, name in enumerate(known._fields)])


def tensors_of(operands: Operands) -> list[Tensor | None]:
    return list(operands[:-1])  # type: ignore[arg-type]


def arguments_of(operands: Operands) -> tuple[list[Tensor | None], int, float]:
    """The three arguments that every operator starts with."""
    return tensors_of(operands), *operands.activation


def operands_from(tensors: list[Tensor | None], activation: int, parameter: float) -> Operands:
    """The reverse."""
    return Operands(*tensors, activation=(activation, parameter))  # type: ignore[arg-type, misc]


def in_places(found: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The gradients that an operator has given, with None for each that was not wanted."""
    remaining = list(found)
    return tuple([remaining.pop(0) if want else None for want in wanted])


def saves_mask(operands: Operands) -> bool:
    """A ReLU after a residual saves a bit for each element, in place of the residual."""
    return operands.residual is not None and operands.activation == RELU


class Running(NamedTuple):
    """A layer's buffers. `spread` is BatchNorm's variance or Renorm's standard deviation."""

    mean: Tensor | None
    spread: Tensor | None
    counter: Tensor | None
    momentum: float | None  # None: the cumulative average


class Coefficients(NamedTuple):
    """For each channel, `y = (x - center) * scale + shift`, and what backward needs beside that.

    The kernels have them as the rows of one tensor: `StatsRow` in csrc/kernels/arguments.h.
    """

    center: Tensor
    low: Any  # the mean less the centre
    invstd: Tensor
    r: Any  # Renorm's corrections, and otherwise 1 and 0
    d: Any
    scale: Tensor
    shift: Tensor
