"""A site that has been replaced: what the fusions know of its call, and how they give it a consumer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import OPERATION, example, operation
from fusedbn._graph.report import Outcome
from fusedbn._graph.site import Mismatch
from fusedbn._ops.activations import put_first
from fusedbn._ops.operands import Operands


@dataclasses.dataclass
class FusedCall:
    node: fx.Node
    outcome: Outcome
    inductor: bool
    needs_kernels: bool
    consumer: Callable[..., Any] | None = None  # None: the result is stored

    def __getitem__(self, argument: str) -> Any:
        return self.node.kwargs.get(argument)

    @property
    def output(self) -> Tensor:
        return example(self.node)

    @property
    def operands(self) -> Operands:
        """Stand-ins for what the consumer will be given, so that one condition serves now and then."""
        projection = None if self.outcome.stores_product else example(self["product"][0])
        activation = put_first(self["first_activation"]) or self["activation"]
        return Operands(
            self.output, residual=example(self["residual"]), projection=projection, activation=activation
        )

    def require(self, subject: str, why_not: str | None, kernels: Callable[[], bool] | None = None) -> None:
        """It also loads the kernels, which a graph from Inductor's cache would not do."""
        if why_not is None and self.needs_kernels and kernels is not None and not kernels():
            why_not = "without its kernels"
        if why_not is not None:
            raise Mismatch(f"{subject} is not fused {why_not}")

    def require_free_path(self, nodes: Sequence[fx.Node], memory: Memory) -> None:
        """Their work may then be done here, or this call's input be read there."""
        if obstacle := memory.obstacle(sorted([self.node, *nodes])):
            raise Mismatch(obstacle)

    def extend(
        self, consumer: Callable[..., Any], *words: str, reason: str | None = None, **arguments: Any
    ) -> None:
        """`reason` said why the site ended, and stays only if it still ends there."""
        self.consumer, self.node.kwargs = consumer, self.node.kwargs | arguments
        self.outcome = dataclasses.replace(self.outcome, ending=self.outcome.ending + words, reason=reason)

    def absorb(self, nodes: Sequence[fx.Node], memory: Memory) -> None:
        """The call then gives what the last of these nodes did."""
        memory.forget(self.node)
        self.node.meta["example_value"] = example(nodes[-1])
        memory.note(self.node)
        nodes[-1].replace_all_uses_with(self.node)
        memory.erase(nodes)


def replace(
    nodes: Sequence[fx.Node],
    name: str,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    memory: Memory,
) -> None:
    """Puts one call where the last of these nodes is. `name` is its `operation`."""
    graph = nodes[-1].graph
    with graph.inserting_before(nodes[-1]):
        call = graph.call_function(function, arguments)
    call.meta |= nodes[-1].meta | {OPERATION: name}
    memory.note(call)
    nodes[-1].replace_all_uses_with(call)
    memory.erase(nodes)


def users_of_values(node: fx.Node) -> list[fx.Node]:
    """Without `new_empty`, from which drop-path makes its mask."""
    return sorted(user for user in node.users if not _only_lends_type(user, node))


def _only_lends_type(user: fx.Node, node: fx.Node) -> bool:
    return operation(user) == "new_empty" and user.args[0] is node and not user.kwargs


def release_type_lenders(node: fx.Node) -> None:
    """For a node that will no longer give a tensor."""
    for user in [user for user in node.users if _only_lends_type(user, node)]:
        like = example(user)
        user.op, user.target, user.args = "call_function", torch.empty, user.args[1:]
        user.kwargs = {"dtype": like.dtype, "device": like.device}
