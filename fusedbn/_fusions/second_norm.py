"""Two BatchNorms added, as at a projection shortcut: one normalises the other's input as it reads it."""

from fusedbn._fusions.deferred import defer
from fusedbn._graph.nodes import nodes_in, operation
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall, Mismatch
from fusedbn._norm import why_stored
from fusedbn._ops.activations import NO_ACTIVATION, RELU


def match(call: FusedCall) -> None:
    users = list(call.node.users)
    if len(users) != 1 or operation(users[0]) != FUSED or users[0].kwargs["residual"] is not call.node:
        return
    (adder,) = users
    if call["activation"] != NO_ACTIVATION or call.consumer or nodes_in(adder.kwargs).count(call.node) != 1:
        return
    # Backward would need the sum again, where a ReLU has its mask.
    if adder.kwargs["activation"] not in (NO_ACTIVATION, RELU):
        raise Mismatch("another BatchNorm adds it before an activation other than ReLU")
    call.require("a second BatchNorm", why_stored(call.operands))
    call.require_free_path([adder])
    call.extend(defer, "the BatchNorm that adds it", defer_for="residual")
