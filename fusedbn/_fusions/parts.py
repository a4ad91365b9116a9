"""A convolution of some of a tensor's channels, as after YOLO's `chunk`.

It needs a dense copy. Left to itself, Inductor makes one in each direction, and keeps the whole tensor for
backward. Given the copy in the graph, it keeps that alone, and writes it as it computes the values.
"""

from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import factors_of
from fusedbn._graph.nodes import example, nodes_in, operation
from fusedbn._graph.operations import CONSUMER, OPERATION
from fusedbn._torch import suggest_memory_format

SPLITS = ("chunk", "split")


def replace_alone(node: fx.Node, memory: Memory, traced: bool) -> None:
    factors = factors_of(node) if traced else None
    if factors is None or operation(part := factors[0]) != "getitem" or not example(factors[1]).requires_grad:
        return
    (whole, *_) = part.all_input_nodes
    if operation(whole) in SPLITS and nodes_in(node.args, node.kwargs).count(part) == 1:
        with node.graph.inserting_before(node):
            copy = node.graph.call_function(dense, (part,))
        copy.meta |= {"example_value": example(part), OPERATION: CONSUMER}
        node.replace_input_with(part, copy)


def dense(part: Tensor) -> Tensor:
    return part.contiguous(memory_format=suggest_memory_format(part))
