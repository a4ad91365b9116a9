"""Builds each `cat` of a dense block on the one before it. A written file stores every `cat`.

PyTorch's time on the host grows with the number of parts, and a part of another format is copied each time.
"""

from torch import fx

from fusedbn._graph.effects import Memory, is_count, written
from fusedbn._graph.nodes import bind, nodes_in, operation, tensor
from fusedbn._graph.norms import is_batch_norm


def extend_earlier_cats(graph: fx.Graph) -> None:
    memory = Memory(graph)
    by_parts: dict[tuple[fx.Node, ...], fx.Node] = {}
    for node in graph.nodes:
        if not (parts := _parts_along_channels(node)):
            continue
        by_parts[parts] = node
        if (earlier := by_parts.get(parts[:-1])) is not None and _still_holds_its_parts(
            earlier, node, memory
        ):
            node.update_arg(0, [earlier, parts[-1]])


def _parts_along_channels(node: fx.Node) -> tuple[fx.Node, ...]:
    """Empty for anything else."""
    given = bind(node, "tensors", dim=0) if operation(node) == "cat" and node.args else None
    if given is None or given["dim"] != 1 or not isinstance(given["tensors"], list | tuple):
        return ()
    values = [tensor(part) for part in given["tensors"]]
    are_floats = all(value is not None and value.is_floating_point() for value in values)
    return tuple(given["tensors"]) if are_floats else ()


def _still_holds_its_parts(earlier: fx.Node, later: fx.Node, memory: Memory) -> bool:
    """In another run, a dropout or a `contiguous` may return its input. A BatchNorm never does."""
    node = earlier.next
    while node is not later:
        is_bookkeeping = is_count(node) or is_batch_norm(node)
        if not is_bookkeeping and not all(map(is_batch_norm, nodes_in(written(node)))):
            return False
        node = node.next
    return memory.obstacle([earlier, later]) is None
