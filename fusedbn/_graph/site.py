"""A BatchNorm, with the nodes around it that one call will replace."""

import dataclasses
from typing import Any

from torch import Tensor, fx

from fusedbn._graph.nodes import describe, difference, example, tensor
from fusedbn._ops.activations import NO_ACTIVATION, Activation
from fusedbn._patches import replaced_part


class Mismatch(Exception):
    """A fusion does not apply. The message says why, in the report's words."""


@dataclasses.dataclass(frozen=True)
class Site:
    """The fields from `input` on are the arguments of the fused call, with nodes for tensors."""

    members: tuple[fx.Node, ...]  # in the graph's order
    input: fx.Node
    weight: fx.Node | None
    bias: fx.Node | None
    running: tuple[Any, Any, Any, float | None]
    training: bool
    eps: float
    product: tuple[Any, ...] | None = None
    before: tuple[tuple[str, Any], ...] = ()
    after: tuple[tuple[str, Any], ...] = ()
    residual: fx.Node | None = None
    activation: Activation = NO_ACTIVATION
    first_activation: Activation = NO_ACTIVATION

    @property
    def last(self) -> fx.Node:
        return self.members[-1]

    @property
    def output(self) -> Tensor:
        return example(self.last)

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    def joined(self, *nodes: fx.Node, **changes: Any) -> "Site":
        return dataclasses.replace(self, members=tuple(sorted([*self.members, *nodes])), **changes)

    def follower(self) -> fx.Node:
        return follower(self.last)

    def leader(self) -> fx.Node | None:
        """The node that gives the input, if it serves this site alone."""
        is_own = self.input.op.startswith("call_") and all(user in self.members for user in self.input.users)
        return self.input if is_own and self.residual is not self.input else None


def follower(node: fx.Node) -> fx.Node:
    """The one node that uses the result."""
    users = list(node.users)
    if not users or (len(users) == 1 and users[0].op == "output"):
        raise Mismatch("nothing follows it in this graph")
    if len(users) > 1:
        raise Mismatch(f"its result is used by {' and by '.join(map(describe, users))}")
    return users[0]


def require_alike(node: fx.Node, source: Any) -> None:
    """A fused step can neither promote nor broadcast."""
    result, given = tensor(node), tensor(source)
    if result is None or given is None:
        raise Mismatch(f"{describe(node)} is given something other than a plain tensor")
    if changed := difference(result, given):
        raise Mismatch(f"{describe(node)} changes the {changed}")


def require_stock(operation: Any) -> None:
    """For an operation's name, or a module's class."""
    if patch := replaced_part(operation):
        raise Mismatch(f"{patch} is patched")
