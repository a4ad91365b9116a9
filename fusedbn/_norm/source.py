"""Where a norm's statistics come from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusedbn._ops.checks import check_eps, check_renorm
from fusedbn._ops.operands import Coefficients, Running

PLANE_SUMS = 5  # `PlaneSum` in csrc/fusions/gate/arguments.h. The first is the gate itself.


class Exchange:
    """The collectives of a synchronised norm. This class is a rank on its own, which runs the same kernels.

    One rank may run the kernels and another the portable form, since an empty batch needs no kernel. So both
    exchange the same float64 vectors.
    """

    def gather(self, moments: Tensor) -> Tensor:
        """A row for each rank, of its means, their low parts, its squared deviations and its count."""
        return moments[None]

    def add_up(self, totals: Tensor) -> None:
        """Sums Σg, Σg(x - mean) and the count over the ranks, in place."""


class GroupExchange(Exchange):
    def __init__(self, group: Any, size: int) -> None:
        self.group, self.size = group, size

    def gather(self, moments: Tensor) -> Tensor:
        gathered = moments.new_empty(self.size * moments.numel())
        # The older name is deprecated where the newer one exists.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        all_gather(gathered, moments, self.group)
        return gathered.view(self.size, -1)

    def add_up(self, totals: Tensor) -> None:
        dist.all_reduce(totals, group=self.group)


def exchange_within(group: Any) -> Exchange | None:
    """None where there is no other rank to exchange with."""
    size = dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1
    if size < 1:
        raise ValueError("this rank is not a member of the layer's process_group")
    return None if size == 1 else GroupExchange(group, size)


class Unfinished(NamedTuple):
    """What backward's second step needs. A producer's backward can take that step as it loads.

    Autograd carries nothing but gradients. So the producer has an output of each of these shapes, whose
    values are never read. They are its *mailbox*, and the consumer sends these tensors as their "gradients".
    """

    grad: Tensor  # of the norm's result, or with `plane_sums` of the gate's
    coefficients: Tensor
    totals: Tensor
    plane_sums: Tensor | None
    mean_grad: Tensor | None


def new_mailbox(input: Tensor) -> Unfinished:
    """For a norm's input of 32 bits or fewer. Each tensor holds one element."""
    batch, channels = input.shape[:2]
    shapes = [input.shape, (len(Coefficients._fields), channels), (2 * channels + 1,)]
    shapes += [(batch, PLANE_SUMS, channels), (batch, channels)]
    types = input.dtype, torch.float32, torch.float64, torch.float32, input.dtype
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

    def is_renorm(self) -> bool:
        return len(self.limits) > 0  # Older releases of Dynamo cannot trace bool() of a list.


def takes_steps_apart(source: Source) -> bool:
    """Whether something comes between the moments and their finishing, so that no one launch can do both."""
    return source.exchange is not None or source.moments is not None


def check_source(source: Source) -> None:
    check_eps(source.eps, source.training)
    if source.limits:
        check_renorm(source.running, source.limits)
