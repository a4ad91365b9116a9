"""The collectives of a synchronised norm: one all_gather forward, and one all_reduce backward.

Ranks may differ in their sizes, and so in their kernels and their graphs. Yet all must make the same
collectives in the same order, so no compiler may merge two of them, or repeat one for backward.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from fusedbn._ops.compiling import is_real, kept_for_backward, nodes_traced
from fusedbn._torch import collectives_by_name


class Exchange:
    """This class is a rank on its own, which runs the same kernels.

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


class _FunctionalExchange(Exchange):
    """On PyTorch's functional collectives, which a compiler can trace, and which Inductor keeps in order."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size, self.collectives = name, size, collectives_by_name()

    def gather(self, moments: Tensor) -> Tensor:
        row = _unlike_any_other(moments)
        with kept_for_backward():
            started = self.collectives.all_gather_into_tensor(row, self.size, self.name)
            return self.collectives.wait_tensor(started)

    def add_up(self, totals: Tensor) -> None:
        started = self.collectives.all_reduce(_unlike_any_other(totals), "sum", self.name)
        totals.copy_(self.collectives.wait_tensor(started)[0])


def _unlike_any_other(vector: Tensor) -> Tensor:
    """As one row, whose stride no other has. A compiler merges calls that have the same arguments."""
    return vector.as_strided((1, vector.size(0)), (vector.size(0) + len(nodes_traced()), 1))


def exchange_within(group: Any) -> GroupExchange | None:
    """None where there is no other rank to exchange with."""
    # Always read: torch.compile notices a change of the default group, but not one of `is_initialized()`.
    world = dist.group.WORLD if dist.is_available() else None
    group = world if group is None else group
    size = dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1
    if size < 1:
        raise ValueError("this rank is not a member of the layer's process_group")
    return None if size == 1 else GroupExchange(group, size)


def exchange_named(name: str, size: int, input: Tensor) -> Exchange:
    """A graph holds a group as its name and its size."""
    if is_real(input):
        return GroupExchange(collectives_by_name().resolve_process_group(name), size)
    return _FunctionalExchange(name, size)
