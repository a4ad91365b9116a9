"""The parts of a `chunk` or a `split`, as in YOLO, where a kernel reads them.

A convolution needs a dense copy. Left to itself, Inductor makes one in each direction, and keeps the whole
tensor for backward. Given the copy in the graph, it keeps that alone. Where Inductor applies the norm before
the split, each part is written straight to its own tensor, and the whole is never stored.
"""

from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import factors_of
from fusedbn._graph.nodes import operation, tensor
from fusedbn._graph.operations import CONSUMER, FUSED
from fusedbn._torch import suggest_memory_format

SPLITS = frozenset({"chunk", "split"})


def respell(node: fx.Node, memory: Memory) -> None:
    if operation(node) != "getitem" or operation(split := node.all_input_nodes[0]) not in SPLITS:
        return
    if (value := tensor(node)) is None or not value.requires_grad:
        return
    whole = split.all_input_nodes[0]
    is_unstored = operation(whole) == FUSED and "for_inductor" in whole.kwargs
    for user in list(node.users):
        is_convolved = (factors_of(user) or [None])[0] is node
        if is_convolved or (is_unstored and operation(user) in (FUSED, CONSUMER)):
            # A copy for each user, since the part may change between them. The compiler merges equal ones.
            with node.graph.inserting_before(user):
                user.replace_input_with(node, memory.add(node, dense, node))


def dense(part: Tensor) -> Tensor:
    return part.contiguous(memory_format=suggest_memory_format(part))
