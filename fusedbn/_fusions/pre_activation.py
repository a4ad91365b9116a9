"""A norm whose input is also a shortcut, before a 1x1 convolution, as in a pre-activation ResNet.

The input stands as a `cat` of one part, and the shortcut gets it under a second name. Backward's second step
then adds the shortcut's gradient as it stores, which saves two passes.
"""

import dataclasses

from torch import Tensor

from fusedbn._fusions import cat
from fusedbn._fusions.dense_gradient import with_dense_gradient
from fusedbn._fusions.product import convolution_after
from fusedbn._graph.effects import storages
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import example, nodes_in, operation, usual_size
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall

# The steps take more launches, which the passes over a smaller tensor do not pay for.
FEWEST_ELEMENTS = 2**24


def match(call: FusedCall) -> None:
    node, is_alone = call["input"], call["product"] is None and not call["before"]
    if not (call.inductor and is_alone and call["defer_for"] == "convolution") or call["recomputed"]:
        return
    shortcuts = [user for user in node.users if user > call.node and operation(user) == "add"]
    if not shortcuts or (found := convolution_after(call, call.node)) is None or operation(found[0]) != FUSED:
        return
    value, (user, weight, geometry) = example(node), found
    suits = (
        value.requires_grad
        and call.output.requires_grad
        and call.others[user].outcome.stores_product
        and cat.takes(value, weight, geometry, call.others[user].output.dtype, True)
        and usual_size(value.numel()) >= FEWEST_ELEMENTS
        and runs_channels_last(node)
        and nodes_in(call.node.kwargs).count(node) == 1
        and call.memory.is_only_read(node)
        and not storages(node) & call.memory.outside
    )
    if not suits or not cat.cat_kernels():
        return
    with node.graph.inserting_before(call.node):
        part = call.memory.add(node, cat.part, node, 1)
        call.node.replace_input_with(node, call.memory.add(node, cat.joined, [part]))
        shortcuts[0].replace_input_with(node, call.memory.add(node, as_shortcut, part))
    call.outcome = dataclasses.replace(call.outcome, before=("the shortcut's gradient",))


def as_shortcut(part: cat.Part) -> Tensor:
    return with_dense_gradient(part.second_name)
