"""What the patterns know of a site that has been replaced, and how they change its call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import example, operation
from fusedbn._graph.report import Outcome
from fusedbn._graph.site import Mismatch
from fusedbn._ops.activations import NO_ACTIVATION
from fusedbn._ops.measured import planes_suit


@dataclasses.dataclass
class FusedCall:
    node: fx.Node
    outcome: Outcome

    def __getitem__(self, argument: str) -> Any:
        return self.node.kwargs.get(argument)

    @property
    def output(self) -> Tensor:
        return example(self.node)

    def require_statistics_apart(self, subject: str) -> None:
        """The statistics are then taken in a pass of their own."""
        if not self["training"]:
            raise Mismatch(f"{subject} is fused only in training")
        if not self.outcome.stores_product:
            raise Mismatch(f"with {subject}, the product would have to be stored")
        if self["first_activation"] != NO_ACTIVATION:
            raise Mismatch(f"{subject} is not fused where an activation comes first")
        if self["residual"] is not None:
            raise Mismatch(f"{subject} is not fused after an add")

    def takes_statistics_apart(self) -> bool:
        try:
            self.require_statistics_apart("")
        except Mismatch:
            return False
        return True

    def require_planes(self, subject: str) -> None:
        self.require_statistics_apart(subject)
        if not runs_channels_last(self.node) or not planes_suit(self.output):
            raise Mismatch(f"{subject} is fused only channels-last, with channels that fill 16-byte chunks")

    def require_free_path(self, nodes: Sequence[fx.Node], memory: Memory) -> None:
        """Their work may then be done here, or this call's input be read there."""
        if obstacle := memory.obstacle(sorted([self.node, *nodes])):
            raise Mismatch(obstacle)

    def extend(self, *words: str, reason: str | None = None, **arguments: Any) -> None:
        """`reason` said why the site ended, and stays only if it still ends there."""
        self.node.kwargs = self.node.kwargs | arguments
        self.outcome = dataclasses.replace(self.outcome, ending=self.outcome.ending + words, reason=reason)

    def absorb(self, nodes: Sequence[fx.Node], memory: Memory) -> None:
        """The call then gives what the last of these nodes did."""
        memory.forget(self.node)
        self.node.meta["example_value"] = example(nodes[-1])
        memory.note(self.node)
        nodes[-1].replace_all_uses_with(self.node)
        memory.erase(nodes)


def replace(
    nodes: Sequence[fx.Node], function: Callable[..., Any], arguments: tuple[Any, ...], memory: Memory
) -> None:
    """Puts one call where the last of these nodes is."""
    graph = nodes[-1].graph
    with graph.inserting_before(nodes[-1]):
        call = graph.call_function(function, arguments)
    call.meta.update(nodes[-1].meta)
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
