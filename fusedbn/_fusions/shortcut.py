"""A block's result, which the next block's first 1x1 convolution reads, and then its shortcut.

The convolution hands the result on to the shortcut under a second name. So its backward is given the
shortcut's gradient. It adds that and applies the ReLU's derivative as it stores, which saves a pass.
A shortcut of stride 2 sends only the quarter of its gradient that is not zero.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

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
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Normalized, Operands, Source, layer_kernels, normalize
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume, total_of
from fusedbn._norm.recompute import gradients_of
from fusedbn._norm.value import as_it_is
from fusedbn._ops.activations import RELU, RELU_FILTERED_BY_USER
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.compiling import ask_for_format, is_compiling
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import replaced
from fusedbn._torch import suggest_memory_format
from fusedbn.extensions.loader import OPS

# With more, or where it would not take the moments, our forward is no faster than PyTorch's.
_MOST_INPUTS_IN_FORWARD = 256


def is_faster(rows: int, inputs: int, outputs: int) -> bool:
    """From `python tools/sweep_stored1x1.py shortcuts` on an H200."""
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
    strided = len(users) == 2 and _is_strided_convolution(call, users[1])
    call.extend(with_shortcut, "two gradients", reason=call.outcome.reason, with_shortcut=1 + strided)
    stored1x1.mark_as_ours(call.others[first])
    with node.graph.inserting_after(first):
        second = call.memory.add(node, second_name, node)
    for user in users[1:]:
        user.replace_input_with(node, second)


def _takes(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    fits = weight.size(0) <= stored1x1.MOST_OUTPUTS_IN_BACKWARD
    return fits and stored1x1.takes(input, weight, geometry, dtype)


def _is_strided_convolution(call: FusedCall, user: fx.Node) -> bool:
    found = convolution_at(user) if operation(user) == FUSED else None
    if found is None or found[0] is not call.node or nodes_in(user.kwargs).count(call.node) != 1:
        return False
    return call.others[user].outcome.stores_product and _halves(example(found[1][0]), Geometry(*found[1][2]))


def _halves(weight: Tensor, geometry: Geometry) -> bool:
    (stride, padding, _, groups), is_1x1 = geometry, weight.shape[2:] == (1, 1)
    is_unpadded = isinstance(padding, str) or max(per_dimension(padding)) == 0
    return is_1x1 and groups == 1 and per_dimension(stride, 2) == [2, 2] and is_unpadded


def with_shortcut(operands: Operands, source: Source, with_shortcut: int = 1) -> Deferred:
    """`with_shortcut` is the shortcut's stride."""
    if operands.activation != RELU or not kernels_serve(operands.input, layer_kernels):
        return Deferred("convolution", [], normalize(operands, source))
    output = normalize(replaced(operands, activation=RELU_FILTERED_BY_USER), source)
    return Deferred("convolution", [], output, second_name=[], strided=with_shortcut == 2)


CONSUMERS = {"with_shortcut": with_shortcut}


def second_name(held: Deferred) -> Any:
    if not held.second_name:
        return stored_after_all(held)
    value, mailbox = held.second_name
    return Deferred("convolution", [], value, mailbox, strided=True) if held.strided else value


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    input, (weight, geometry, _, dtype) = held.value, convolution
    if held.second_name is None:
        if not (held.strided and _halves(weight, geometry) and input.dtype == dtype):
            return None
        return replaced(
            operands, input=consume(_Strided(), as_it_is(input), weight.to(dtype), held.mailbox)[0]
        ), source
    if suggest_memory_format(input) == torch.contiguous_format:
        return None
    if not _takes(input, weight, geometry, dtype) or not stored1x1.stored1x1_kernels():
        return None
    kind = functools.partial(_BesideShortcut, held.strided)
    result, held.second_name[:] = stored1x1.produced(kind, as_it_is(input), weight, operands, source, None)
    if is_compiling():
        ask_for_format(held.second_name[0])
    return result


class _BesideShortcut(stored1x1.Stored1x1):
    """After its result and moments, it gives the second name, and for a strided shortcut the mailbox."""

    def __init__(self, strided: bool, wide: bool, measures: bool) -> None:
        super().__init__(wide, measures)
        self.strided = strided

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        input, weight = value.operands.input, others[1]
        is_ours = self.measures and input.size(1) <= _MOST_INPUTS_IN_FORWARD
        outputs = (
            super().forward(value, for_backward, *others)[0] if is_ours else (convolve(input, weight), None)
        )
        shape = *input.shape[:2], *[(size + 1) // 2 for size in input.shape[2:]]
        mailbox = input.new_empty_strided(shape, [0] * len(shape)) if self.strided else None
        return [*outputs, input.detach(), mailbox], [weight]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        input, (weight,), (dz, _, whole, quarter) = steps.value.operands.input, saved, grads
        if dz is None or (whole is None) == (quarter is None):
            steps.gradients[0], *others = self.portable_backward(input, saved, *grads)
            return others
        shortcut = (whole, False) if quarter is None else (quarter, True)
        dweight, steps.gradients[0] = OPS._stored1x1_plain_backward.default(
            input, [], *shortcut, weight, self.wide, dz
        )
        return [dweight]

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        """Whatever reaches y, in a second derivative too, must come through a ReLU."""
        (dz, _, whole, quarter), dy, dweight, spread = grads, None, None, None
        if dz is not None:
            dy, dweight = gradients_of(convolve, [y.relu(), *saved], [True, True], dz)
        if quarter is not None:
            spread = torch.zeros_like(y)
            spread[:, :, ::2, ::2] = quarter
        return total_of([dy, whole, spread]).masked_fill(y <= 0, 0), None, dweight


class _Strided(Consumer):
    """By PyTorch's products. It is given the weight and the mailbox."""

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        return [convolve(value.operands.input, others[0], None, 2)], others[:1]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        input, (weight,), (dz,) = steps.value.operands.input, saved, grads
        geometry = [2, 2], [0, 0], [1, 1], False, [0, 0], 1
        dweight = torch.ops.aten.convolution_backward(
            dz, input, weight, None, *geometry, [False, True, False]
        )[1]
        return dweight, (dz.movedim(1, -1) @ weight.flatten(1)).movedim(-1, 1)

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        return gradients_of(lambda y, weight: convolve(y, weight, None, 2), [y, *saved], [True, True], *grads)
