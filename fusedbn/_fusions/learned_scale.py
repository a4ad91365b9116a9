"""A learned scale after the activation, as in HGNet, where the norm's convolution is never stored.

The scale's gradient keeps the norm's result. So the next convolution's input, which autocast rounds from the
scaled result, is computed again for backward. inductor.py serves a convolution that is stored.
"""

import torch
from torch import Tensor, fx

from fusedbn._fusions.product import convolution_at
from fusedbn._fusions.stored1x1 import stored1x1_kernels
from fusedbn._graph.nodes import example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.site import FusedCall
from fusedbn._ops.compiling import computed_again_for_backward


def match(call: FusedCall) -> None:
    if not call.inductor or call.consumer or call.outcome.stores_product:
        return
    if (scaled := _step_after(call.node, "mul")) is None:
        return
    last, dtype = _step_after(scaled, "add") or scaled, call.output.dtype
    is_learned = all(example(node).requires_grad for node in scaled.all_input_nodes)
    if not is_learned or example(last).dtype != torch.float32:
        return
    for user in list(last.users):
        found, result = convolution_at(user), tensor(user)
        is_rounded = found is not None and found[0] is last and result is not None and result.dtype == dtype
        if is_rounded and nodes_in(user.args, user.kwargs).count(last) == 1:
            stored1x1_kernels()  # They take only a rounded input, so the trial has not loaded them.
            with last.graph.inserting_before(user):
                user.replace_input_with(last, call.memory.add(call.node, rounded_again, last, dtype))


def _step_after(source: fx.Node, name: str) -> fx.Node | None:
    """The only user, if it is this operation with a tensor of at most a value for each channel."""
    if len(source.users) != 1 or operation(step := next(iter(source.users))) != name or tensor(step) is None:
        return None
    others = [tensor(node) for node in step.all_input_nodes if node is not source]
    if len(others) != 1 or (other := others[0]) is None:
        return None
    return step if usual_size(other.numel()) <= usual_size(example(source).size(1)) else None


def rounded_again(value: Tensor, dtype: torch.dtype) -> Tensor:
    with computed_again_for_backward():
        return value.to(dtype)
