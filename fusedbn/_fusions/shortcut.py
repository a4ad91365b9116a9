"""A block's result, which the next block's first 1x1 convolution reads, and then its shortcut.

The convolution hands the result on to the shortcut under a second name. So its backward is given the
shortcut's gradient. It adds that and applies the ReLU's derivative as it stores, which saves a pass.
"""

from typing import Any

import torch
from torch import Tensor

from fusedbn._fusions import stored1x1
from fusedbn._fusions.deferred import Deferred
from fusedbn._fusions.gate import stored_after_all
from fusedbn._fusions.product import (
    Convolution,
    Geometry,
    Produced,
    convolution_at,
    convolve,
    is_worth_the_host,
)
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import example, nodes_in, operation
from fusedbn._graph.operations import CONSUMER, FUSED, OPERATION
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Normalized, Operands, Source, layer_kernels, normalize
from fusedbn._norm.consumer import Steps, Tensors
from fusedbn._norm.recompute import gradients_of
from fusedbn._norm.value import as_it_is
from fusedbn._ops.activations import RELU, RELU_FILTERED_BY_USER
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import replaced
from fusedbn._torch import suggest_memory_format
from fusedbn.extensions.loader import OPS


def is_faster(rows: int, inputs: int, outputs: int) -> bool:
    """From `python tools/sweep_stored1x1.py shortcuts` on an H200. Forward is faster by PyTorch."""
    return outputs <= inputs and rows * inputs >= 2**22 and (outputs <= 128 or rows >= 25_000)


def match(call: FusedCall) -> None:
    node, output, users = call.node, call.output, sorted(call.node.users)
    is_block = call["residual"] is not None and call["activation"] == RELU and output.requires_grad
    if call.consumer or not is_block or not call.needs_kernels or len(users) < 2:
        return
    first = users[0]
    if operation(first) != FUSED or (found := convolution_at(first)) is None or found[0] is not node:
        return
    weight, geometry = example(found[1][0]), Geometry(*found[1][2])
    rows, inputs, outputs = stored1x1.sizes_of(output, weight)
    suits = (
        nodes_in(first.args, first.kwargs).count(node) == 1
        and runs_channels_last(node)
        and _takes(output, weight, geometry, call.others[first].output.dtype)
        and is_faster(rows, inputs, outputs)
        and is_worth_the_host(rows * inputs, call["traced"])
        and call.memory.is_only_read(node)
        and call.memory.obstacle([node, first]) is None  # such as a change of the gradient mode
    )
    if not suits or not stored1x1.stored1x1_kernels():
        return
    call.extend(with_shortcut, "two gradients", reason=call.outcome.reason, with_shortcut=True)
    stored1x1.mark_as_ours(call.others[first])
    with node.graph.inserting_after(first):
        second = node.graph.call_function(second_name, (node,))
    second.meta |= {"example_value": output, OPERATION: CONSUMER}
    call.memory.note(second)
    for user in users[1:]:
        user.replace_input_with(node, second)


def _takes(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    fits = weight.size(0) <= stored1x1.MOST_OUTPUTS_IN_BACKWARD
    return fits and stored1x1.takes(input, weight, geometry, dtype)


def with_shortcut(operands: Operands, source: Source, with_shortcut: bool = True) -> Deferred:
    if operands.activation != RELU or not kernels_serve(operands.input, layer_kernels):
        return Deferred("convolution", [], normalize(operands, source))
    output = normalize(replaced(operands, activation=RELU_FILTERED_BY_USER), source)
    return Deferred("convolution", [], output, second_name=[])


CONSUMERS = {"with_shortcut": with_shortcut}


def second_name(held: Deferred) -> Tensor:
    return held.second_name[0] if held.second_name else stored_after_all(held)


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    input, (weight, geometry, _, dtype) = held.value, convolution
    if held.second_name is None or suggest_memory_format(input) == torch.contiguous_format:
        return None
    if not _takes(input, weight, geometry, dtype) or not stored1x1.stored1x1_kernels():
        return None
    result, held.second_name[:] = stored1x1.produced(
        _BesideShortcut, as_it_is(input), weight, operands, source, None
    )
    return result


class _BesideShortcut(stored1x1.Stored1x1):
    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        input, weight = value.operands.input, others[1]
        return [convolve(input, weight), None, input.detach()], [weight]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        input, (weight,), (dz, _, shortcut) = steps.value.operands.input, saved, grads
        if dz is None or shortcut is None:
            steps.gradients[0], *others = self.portable_backward(input, saved, *grads)
            return others
        dweight, steps.gradients[0] = OPS._stored1x1_plain_backward.default(
            input, [], shortcut, weight, self.wide, dz
        )
        return [dweight]

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        """Whatever reaches y, in a second derivative too, must come through a ReLU."""
        (dz, _, shortcut), dweight = grads, None
        if dz is not None:
            dy, dweight = gradients_of(convolve, [y.relu(), *saved], [True, True], dz)
            shortcut = dy if shortcut is None else dy + shortcut
        return shortcut.masked_fill(y <= 0, 0), None, dweight
