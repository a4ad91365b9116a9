"""What a fusion is shown: a BatchNorm with the nodes that one call will replace, and later that call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import describe, difference, example, tensor
from fusedbn._ops.activations import NO_ACTIVATION, Activation, put_first
from fusedbn._ops.operands import Operands
from fusedbn._patches import replaced_part
from fusedbn._report import Outcome


class Mismatch(Exception):
    """A fusion does not apply. The message says why, in the report's words."""


@dataclasses.dataclass(frozen=True)
class Site:
    """The fields from `input` on are the arguments of the fused call, with nodes for tensors."""

    memory: Memory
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
    limits: tuple[float, ...] = ()
    group: tuple[str, int] | None = None

    @property
    def last(self) -> fx.Node:
        return self.members[-1]

    @property
    def output(self) -> Tensor:
        return example(self.last)

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}

    def joined(self, *nodes: fx.Node, **changes: Any) -> "Site":
        return dataclasses.replace(self, members=tuple(sorted([*self.members, *nodes])), **changes)

    def leader(self) -> fx.Node | None:
        """The node that gives the input, if it serves this site alone."""
        is_own = self.input.op.startswith("call_") and all(user in self.members for user in self.input.users)
        return self.input if is_own and self.residual is not self.input else None


@dataclasses.dataclass
class FusedCall:
    memory: Memory
    node: fx.Node
    outcome: Outcome
    inductor: bool
    needs_kernels: bool
    upstream_reason: str | None = None  # why nothing more is fused before it
    convolution_reason: str | None = None  # why no producer took its convolution
    consumer: Callable[..., Any] | None = None  # None: the result is stored
    others: Mapping[fx.Node, "FusedCall"] = dataclasses.field(default_factory=dict)  # the graph's, by node

    def __getitem__(self, argument: str) -> Any:
        return self.node.kwargs.get(argument)

    @property
    def output(self) -> Tensor:
        return example(self.node)

    @property
    def operands(self) -> Operands:
        """What the consumer will be given, as fake tensors, so that one condition serves now and then."""
        projection = None if self.outcome.stores_product else example(self["product"][0])
        activation, residual = put_first(self["first_activation"]) or self["activation"], self["residual"]
        return Operands(self.output, residual=example(residual), projection=projection, activation=activation)

    def require(self, subject: str, why_not: str | None, kernels: Callable[[], bool] | None = None) -> None:
        """It also loads the kernels, which a graph from Inductor's cache would not do."""
        if why_not is None and self.needs_kernels and kernels is not None and not kernels():
            why_not = "without its kernels"
        if why_not is not None:
            raise Mismatch(f"{subject} is not fused {why_not}")

    def require_free_path(self, nodes: Sequence[fx.Node]) -> None:
        """Their work may then be done here, or this call's input be read there."""
        if obstacle := self.memory.obstacle(sorted([self.node, *nodes])):
            raise Mismatch(obstacle)

    def extend(self, consumer: Callable, *words: str, reason: str | None = None, **arguments: Any) -> None:
        """`reason` said why the site ended, and stays only if it still ends there."""
        self.consumer, self.node.kwargs = consumer, self.node.kwargs | arguments
        self.outcome = dataclasses.replace(self.outcome, ending=self.outcome.ending + words, reason=reason)

    def with_all_reasons(self) -> Outcome:
        """A consumer of the norm before it may have taken the convolution since."""
        convolution = self.convolution_reason if self.outcome.in_cudnn else None
        reasons = filter(None, [self.upstream_reason, convolution, self.outcome.reason])
        return dataclasses.replace(self.outcome, reason="; ".join(reasons) or None)

    def absorb(self, nodes: Sequence[fx.Node]) -> None:
        """The call then gives what the last of these nodes did."""
        self.memory.forget(self.node)
        self.node.meta["example_value"] = example(nodes[-1])
        self.memory.hand_over(nodes, self.node)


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
