"""Two BatchNorms added, as at a projection shortcut: one normalises the other's input as it reads it.

Before an activation other than ReLU, as in RT-DETR, backward would need one norm's stored result. So there
Inductor applies both norms, and can compute their sum again.
"""

import contextlib

from torch import fx

from fusedbn._fusions.activation import activation_after
from fusedbn._fusions.deferred import defer
from fusedbn._fusions.product import convolution_at
from fusedbn._graph.nodes import example, nodes_in, operation, tensor
from fusedbn._graph.norms import is_batch_norm
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall, Mismatch
from fusedbn._norm import why_stored
from fusedbn._ops.activations import NO_ACTIVATION, RELU

ADDED_BY_INDUCTOR = "fusedbn_added_by_inductor"  # in an add's `meta`


def prepare(graph: fx.Graph, inductor: bool) -> None:
    for add in [node for node in graph.nodes if inductor and operation(node) == "add"]:
        norms = [node for node in add.all_input_nodes if is_batch_norm(node) and len(node.users) == 1]
        is_trained = (value := tensor(add)) is not None and value.requires_grad
        if len(norms) == 2 and is_trained and not any(map(_follows_a_widening_1x1, norms)):
            with contextlib.suppress(Mismatch):
                found = activation_after(add)
                add.meta[ADDED_BY_INDUCTOR] = found is not None and found[1] != RELU


def _follows_a_widening_1x1(norm: fx.Node) -> bool:
    """Its kernel stores the norm's result in any case, and had better add first."""
    if (found := convolution_at(norm.all_input_nodes[0])) is None:
        return False
    weight = example(found[1][0])
    return weight.size(0) > weight.size(1) == weight[0].numel()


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
