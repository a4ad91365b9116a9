"""Without a backward, Inductor can apply the statistics inside the operations that follow."""

from torch import fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import operation
from fusedbn._graph.operations import ELEMENTWISE, POOLS
from fusedbn._graph.patterns.fused_call import FusedCall

_FUSABLE = ELEMENTWISE | POOLS | {"mean", "sum", "softmax", "log_softmax", "cat", "clone", "contiguous"}


def match(call: FusedCall, memory: Memory) -> None:
    if not call["traced"] or call.outcome.ending or call.output.requires_grad or not _all_fusable(call.node):
        return
    if call.takes_statistics_apart():
        call.extend("what Inductor fuses", for_inductor=True)


def _all_fusable(node: fx.Node) -> bool:
    return bool(node.users) and all(operation(user) in _FUSABLE for user in node.users)
