"""Where a norm's statistics come from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedbn._norm.exchange import Exchange
from fusedbn._ops.activations import NO_ACTIVATION, Activation
from fusedbn._ops.checks import check_eps, check_renorm
from fusedbn._ops.operands import Coefficients, Running

PLANE_SUMS = 5  # `PlaneSum` in csrc/fusions/gate/arguments.h. The first is the gate itself.


class Unfinished(NamedTuple):
    """What backward's second step needs. A producer's backward can take that step as it loads.

    Autograd carries nothing but gradients. So the producer has an output of each of these shapes, whose
    values are never read. They are its *mailbox*, and the consumer sends these tensors as their "gradients".
    """

    grad: Tensor | None  # of the norm's result, or with `plane_sums` of the gate's
    coefficients: Tensor
    totals: Tensor
    plane_sums: Tensor | None = None
    mean_grad: Tensor | None = None
    filtered: Tensor | None = None  # in place of `grad`: the gradient before the activation

    def arguments(self, activation: Activation) -> tuple[Any, ...]:
        """The activation that is left to go through, and then the first five."""
        return (
            (*activation, *self[:5]) if self.filtered is None else (*NO_ACTIVATION, self.filtered, *self[1:5])
        )


def new_mailbox(input: Tensor) -> Unfinished:
    """For a norm's input of 32 bits or fewer. Each tensor holds one element."""
    batch, channels = input.shape[:2]
    shapes = [input.shape, (len(Coefficients._fields), channels), (2 * channels + 1,)]
    shapes += [(batch, PLANE_SUMS, channels), (batch, channels), input.shape]
    types = input.dtype, torch.float32, torch.float64, torch.float32, input.dtype, input.dtype
    pairs = zip(shapes, types, strict=True)
    return Unfinished(*[input.new_empty_strided(size, [0] * len(size), dtype=dtype) for size, dtype in pairs])


class Source(NamedTuple):
    """In training the statistics are the batch's, and move the buffers. Otherwise they are the buffers."""

    running: Running
    training: bool
    eps: float
    limits: Sequence[float] = ()  # They make it Renorm: rmax, dmax, then the steps of any schedule.
    exchange: Exchange | None = None  # in training: the batch is that of all ranks
    moments: Tensor | None = None  # in training: the input's, if its producer has taken them
    mailbox: Sequence[Tensor] = ()  # that producer's, if it takes an `Unfinished` gradient
    input_norm: Any = None  # with a projection: the `Normalized` that its input stands for

    def is_renorm(self) -> bool:
        return len(self.limits) > 0  # Older releases of Dynamo cannot trace bool() of a list.


def takes_steps_apart(source: Source) -> bool:
    """Whether something comes between the moments and their finishing, so that no one launch can do both."""
    return source.exchange is not None or source.moments is not None


def check_source(source: Source) -> None:
    check_eps(source.eps, source.training)
    if source.limits:
        check_renorm(source.running, source.limits)
