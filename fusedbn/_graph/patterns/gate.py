"""A factor for each sample or each plane, and an add after it: drop-path, and the end of squeeze-excite."""

from typing import NamedTuple

from torch import fx

from fusedbn._graph.call import gated
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import REQUIRED, bind, example, operation, same_shape, tensor
from fusedbn._graph.patterns import residual
from fusedbn._graph.patterns.fused_call import FusedCall, release_type_lenders, replace, users_of_values
from fusedbn._graph.site import Mismatch, require_alike


class Gate(NamedTuple):
    nodes: tuple[fx.Node, ...]  # the product, and any add
    factor: fx.Node
    residual: fx.Node | None

    @property
    def words(self) -> tuple[str, ...]:
        return ("gate", "add")[: len(self.nodes)]

    def connect(self, call: FusedCall, memory: Memory) -> None:
        release_type_lenders(call.node)
        replace(self.nodes, gated, (call.node, self.factor, self.residual, call["traced"]), memory)


def match(call: FusedCall, memory: Memory) -> None:
    if call.outcome.ending or (gate := alone_after(call.node, memory)) is None:
        return
    call.require_planes("a gate")
    call.require_free_path(gate.nodes, memory)
    call.extend(*gate.words, defer_for="gate")
    gate.connect(call, memory)


def alone_after(source: fx.Node, memory: Memory) -> Gate | None:
    users = users_of_values(source)
    return found_at(users[0], source, memory) if len(users) == 1 else None


def found_at(product: fx.Node, source: fx.Node, memory: Memory) -> Gate | None:
    given = bind(product, input=REQUIRED, other=REQUIRED) if operation(product) == "mul" else None
    if given is None:
        return None
    factor = given["other" if given["input"] is source else "input"]
    gate, value = tensor(factor), example(source)
    if gate is None or factor is source or gate.dtype != value.dtype or gate.device != value.device:
        return None
    planes = [1] * (value.dim() - 2)
    shapes = [(value.size(0), channels, *planes) for channels in (1, value.size(1))]
    if not planes or not any(same_shape(gate, value.new_empty(shape)) for shape in shapes):
        return None
    try:
        require_alike(product, source)
    except Mismatch:
        return None
    try:
        added = residual.added_to(product, memory)
    except Mismatch:
        added = None
    return Gate((product,), factor, None) if added is None else Gate((product, added[0]), factor, added[1])
