"""Which memory a node may change, and so whether nodes may move. What is not known here forbids a move."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._graph import operations
from fusedbn._graph.nodes import describe, example, group_of, is_in_place, nodes_in, operation, tensor
from fusedbn._graph.operations import CHECKPOINT, CONSUMER, FUSED, OWN_LAYER
from fusedbn._torch import functorch_is_active, is_fake

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)


def storages(*arguments: Any) -> set[Any]:
    """The memory behind these nodes. A view or an in-place operation shares that of its source."""
    values: list[Any] = []
    fx.node.map_aggregate([example(node) for node in nodes_in(*arguments)], values.append)
    return {value.untyped_storage() for value in values if is_fake(value) and value.layout == torch.strided}


def running_statistics(node: fx.Node) -> list[fx.Node] | None:
    """For a BatchNorm of any spelling, the buffers that it may move."""
    name = operation(node)
    if name == FUSED:
        return nodes_in(node.kwargs["running"])
    if name == OWN_LAYER:
        return nodes_in(node.args[3:6])
    if name == "batch_norm":  # They are never trained, whichever way the arguments are ordered.
        vectors = {n: value for n in node.all_input_nodes if (value := tensor(n)) is not None}
        return [n for n, value in vectors.items() if value.dim() == 1 and not value.requires_grad]
    return None


def written(node: fx.Node) -> list[fx.Node] | None:
    """The arguments that a node may change. None if it may do anything, such as switch autocast."""
    name, value = operation(node), example(node)
    if node.op in ("placeholder", "get_attr") or node.target is functorch_is_active:
        return []
    if (statistics := running_statistics(node)) is not None:
        return statistics
    if name in operations.QUERIES or name == CONSUMER:
        return []
    gives_values = isinstance(value, (Tensor, tuple, list, *_NUMBERS)) or name == "setitem"
    if name in (None, CHECKPOINT) or name.startswith("_") or not gives_values:
        return None
    if any(isinstance(example(n), Tensor) and not is_fake(example(n)) for n in node.all_input_nodes):
        return None  # A subclass or a transform hides the memory.
    if name not in operations.WITHOUT_HIDDEN_WRITES or "out" in node.kwargs:
        return node.all_input_nodes
    return nodes_in(node.args[:1] or dict(node.kwargs)) if is_in_place(node) else []


def is_count(node: fx.Node) -> bool:
    """Whether it is `counter.add_(1)`, with no use for the result."""
    if operation(node) != "add" or not is_in_place(node) or node.users or node.kwargs or len(node.args) != 2:
        return False
    counter, step = tensor(node.args[0]), node.args[1]
    return counter is not None and is_counter(counter) and type(step) is int and step == 1


def is_counter(value: Tensor) -> bool:
    return value.dim() == 0 and value.dtype == torch.int64


def tidy(graph: fx.Graph) -> None:
    """Makes a node's users say who needs its value, with no change to what the graph does."""
    for node in reversed(graph.nodes):
        if not node.users and operation(node) in (*operations.QUERIES, "getitem") and not storages(node):
            graph.erase_node(node)
    for node in graph.nodes:
        source = node.args[0] if node.args else None
        if not isinstance(source, fx.Node) or not source.op.startswith("call_") or not is_in_place(node):
            continue
        # The spelling alone is not enough: `+=` makes a new number.
        if operation(node) in operations.ELEMENTWISE and storages(node) & storages(source):
            source.replace_all_uses_with(node, lambda user, node=node: user > node)  # type: ignore[misc]


class Memory:
    """The storages of one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.holders: dict[Any, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            self.note(node)
        self.outside = storages([node for node in graph.nodes if node.op in ("placeholder", "get_attr")])
        self.reshaped = storages([node.all_input_nodes for node in graph.nodes if _reshapes_in_place(node)])

    def forget(self, node: fx.Node) -> None:
        for storage in storages(node):
            self.holders[storage].remove(node)

    def replace(self, nodes: Sequence[fx.Node], name: str, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Puts one call where the last of these nodes is, and gives its node. `name` is its `operation`."""
        with nodes[-1].graph.inserting_before(nodes[-1]):
            call = nodes[-1].graph.call_function(function, args, kwargs)
        call.meta |= nodes[-1].meta | {operations.OPERATION: name}
        self.hand_over(nodes, call)
        return call

    def add(self, like: fx.Node, function: Any, *args: Any) -> fx.Node:
        """A new call, which changes no argument, and whose result stands for that of `like`."""
        call = like.graph.call_function(function, args)
        call.meta |= {"example_value": example(like), operations.OPERATION: CONSUMER}
        self.note(call)
        return call

    def hand_over(self, nodes: Sequence[fx.Node], call: fx.Node) -> None:
        """`call` takes the last one's uses, and they leave the graph. They are given in order."""
        self.note(call)
        nodes[-1].replace_all_uses_with(call)
        for node in reversed(nodes):
            self.forget(node)
            node.graph.erase_node(node)

    def note(self, node: fx.Node) -> None:
        for storage in storages(node):
            self.holders[storage].append(node)

    def users(self, value: fx.Node) -> list[fx.Node]:
        """In order, the nodes that take this value or an alias of it."""
        aliases = [alias for storage in storages(value) for alias in self.holders[storage]]
        return sorted({user for alias in aliases for user in alias.users})

    def is_only_read(self, value: fx.Node) -> bool:
        """Whether no later node changes this value, or hands it out."""
        changes = [None if n.op == "output" else written(n) for n in self.users(value) if n > value]
        return all(changed is not None and not storages(changed) & storages(value) for changed in changes)

    def ends_at(self, value: fx.Node, user: fx.Node) -> bool:
        """Whether nothing can see or change `value` after `user`, but through that node's result."""
        if storages(value) & self.outside:
            return False
        earlier = [alias for storage in storages(value) for alias in self.holders[storage] if alias < user]
        others = [other for alias in earlier for other in alias.users if other is not user]
        return all(other < user and written(other) is not None for other in others)

    def obstacle(self, members: Sequence[fx.Node]) -> str | None:
        """Why these nodes, given in order, cannot all run where the last one does."""
        if storages(members, [member.all_input_nodes for member in members]) & self.reshaped:
            return "a tensor's shape or history is changed in place"
        reads: set[Any] = set()
        writes: set[Any] = set()
        exchanges = False
        for node in _span(members[0], members[-1]):
            changed = written(node)
            # A rank of other sizes may fuse otherwise, so the collectives keep the program's order.
            if group_of(node):
                if exchanges and node not in members:
                    return "another synchronised layer comes between"
                exchanges |= node in members
            if node in members:
                changed = [source for source in changed or () if source not in members]
                operands = storages([source for source in node.all_input_nodes if source not in members])
                if operands & writes or storages(changed) & reads:
                    return f"{describe(node)} shares a tensor that is changed"
                reads |= operands
                writes |= storages(changed)
            elif changed is None or self.changes_any_input(node, changed):
                return f"{describe(node)} comes between"
            elif storages(changed) & reads or storages(node.all_input_nodes) & writes:
                return f"{describe(node)} comes between, and shares a tensor that is changed"
        return None

    def changes_any_input(self, node: fx.Node, changed: list[fx.Node]) -> bool:
        """Inputs that were apart when traced may overlap in a later call."""
        is_bookkeeping = is_count(node) or running_statistics(node) is not None
        return not is_bookkeeping and bool(storages(changed) & self.outside)


def _reshapes_in_place(node: fx.Node) -> bool:
    """Dynamo keeps one fake tensor for such a tensor, which shows only its last state."""
    if operation(node) in operations.ELEMENTWISE or operation(node) in operations.FILLS:
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_spelt_so = node.op.startswith("call_") and name.partition(".")[0].endswith("_")
    return is_spelt_so or "out" in node.kwargs or name == "setattr"


def _span(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first is not last:
        yield first
        first = first.next
    yield last
