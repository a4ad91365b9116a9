"""A convolution whose result is reshaped or joined, as in a detector's head.

Its gradient is then a strided view, which ATen would copy slowly, and for each of its two kernels. Inductor
writes it once in the convolution's own format.
"""

from torch import Tensor, fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import operation, tensor
from fusedbn._graph.operations import CONVOLUTIONS
from fusedbn._ops.compiling import ask_for_format

_GIVE_VIEWS = ("view", "reshape", "flatten", "cat")  # as their gradient


def respell(node: fx.Node, memory: Memory) -> None:
    if operation(node) not in CONVOLUTIONS or (value := tensor(node)) is None or not value.requires_grad:
        return
    if runs_channels_last(node) and any(operation(user) in _GIVE_VIEWS for user in node.users):
        with node.graph.inserting_after(node):
            same = memory.add(node, with_dense_gradient, node)
        node.replace_all_uses_with(same, lambda user: user is not same)


def with_dense_gradient(value: Tensor) -> Tensor:
    ask_for_format(value)
    return value
