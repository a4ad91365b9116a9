"""A 1x1 convolution of any width whose result is stored.

It is the consumer of the norm before it, and of any gate between them, and the producer of the norm after it.
Backward is one kernel, which also takes the first step of the norm before it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._fusions.conv1x1 import has_tensor_cores_for
from fusedbn._fusions.deferred import Deferred, defer
from fusedbn._fusions.gate import gated
from fusedbn._fusions.planes import require_planes
from fusedbn._fusions.product import (
    Convolution,
    Geometry,
    Produced,
    convolution_after,
    convolve,
    is_worth_the_host,
    usual_rows,
)
from fusedbn._graph.nodes import example, operation, usual_size
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Normalized, Operands, Source
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume
from fusedbn._norm.recompute import gradients_of
from fusedbn._norm.source import PLANE_SUMS, Unfinished
from fusedbn._norm.value import as_it_is
from fusedbn._ops.activations import comes_first
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import fake_steps, new_real, new_rows, new_weight_gradient
from fusedbn._ops.operands import replaced
from fusedbn._torch import suggest_memory_format
from fusedbn.extensions.loader import OPS

# The limits of tiling.h and binding.cpp in csrc/fusions/stored1x1/. Wider backwards are PyTorch's products.
_MAX_CHANNELS, _MAX_ROWS, _MAX_PLANES = 2**15, 2**31 - 1 - 2**20, 2**30
MOST_OUTPUTS_IN_BACKWARD, MOST_OUTPUTS_AFTER_A_NORM = 256, 192


def takes(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    """Whether the kernels can compute this convolution, once its input is channels-last."""
    (stride, padding, _, groups), outputs, inputs = geometry, weight.size(0), input.size(1)
    return (
        input.dim() in (4, 5)
        and weight.shape[1:] == (inputs, *[1] * (input.dim() - 2))
        and groups == 1
        and max(per_dimension(stride)) == 1
        and (isinstance(padding, str) or max(per_dimension(padding)) == 0)
        and all(channels % 8 == 0 and channels <= _MAX_CHANNELS for channels in (inputs, outputs))
        and input.numel() // inputs <= _MAX_ROWS
        and input.size(0) * inputs <= _MAX_PLANES
        and input.dtype == dtype
        and has_tensor_cores_for(input, dtype)
    )


def is_faster(rows: int, inputs: int, outputs: int, normalizes: bool, spares_more: bool = False) -> bool:
    """From `python tools/sweep_stored1x1.py routes` on an H200. Few rows leave SMs idle for a long product.

    It `spares_more` with a gate, or after a depthwise convolution: the norm then has no pass of its own.
    """
    if not normalizes:
        return outputs <= 128 and rows >= 150_000
    has_rows = rows >= 20_000 or (rows >= 6 * inputs and (spares_more or outputs <= 40))
    return outputs <= MOST_OUTPUTS_AFTER_A_NORM and has_rows


def measuring_pays(elements: int, source: Source) -> bool:
    """The layer takes the moments of a smaller result for less than two further launches cost."""
    return elements >= 2**25 or source.exchange is not None


def produce(convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    input, (weight, geometry, _, dtype) = operands.input, convolution
    if not takes(input, weight, geometry, dtype) or suggest_memory_format(input) == torch.contiguous_format:
        return None
    pays = is_faster(usual_rows(input.shape), input.size(1), weight.size(0), False)
    if not (pays and is_worth_the_host(input.numel(), is_compiling()) and stored1x1_kernels()):
        return None
    return produced(Stored1x1, as_it_is(input), weight, operands, source, None)[0]


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    weight, geometry, _, dtype = convolution
    if held.normalized is None or not takes(held.value, weight, geometry, dtype) or not stored1x1_kernels():
        return None
    # With a gate, the norm's steps are the stand-in's, which has the mean's gradient too.
    receivers = held.normalized.source.mailbox if held.gate is None else (held.value, held.mailbox)
    return produced(Stored1x1, held.normalized, weight, operands, source, held.gate, *receivers)[0]


def produced(
    kind: Callable[..., Consumer],
    value: Normalized,
    weight: Tensor,
    operands: Operands,
    source: Source,
    *others: Any,
) -> tuple[Produced, Tensors]:
    """`kind` makes a `Stored1x1`, and `others` start with the gate. It also gives any further outputs."""
    input, folds = operands.input, operands.pre_scale is not None or operands.pre_bias is not None
    # Otherwise the statistics are not those of z as it is stored: a synchronised norm folds nothing.
    measures = source.training and not comes_first(operands.activation) and not (folds and source.exchange)
    measures = measures and measuring_pays(usual_rows(input.shape) * weight.size(0), source)
    wide = weight.dtype != input.dtype
    cast = weight.to(input.dtype) if wide else weight.view_as(weight)  # Dynamo takes no tensor twice.
    z, moments, *rest = consume(kind(wide, bool(measures)), value, weight, cast, *others)
    if measures and moments is not None:
        source = replaced(source, moments=moments.detach())
    return (replaced(operands, input=z), source), rest


def sizes_of(input: Tensor, weight: Tensor) -> list[int]:
    """The rows, inputs and outputs, for a rule."""
    return [usual_size(size) for size in (input.numel() // input.size(1), input.size(1), weight.size(0))]


def mark_as_ours(call: FusedCall) -> None:
    call.outcome = dataclasses.replace(call.outcome, stores_product=True, in_cudnn=False)


def match(call: FusedCall) -> None:
    if not call.needs_kernels:  # A written file may run in any type.
        return
    gates = [user for user in call.node.users if user.target is gated and _may_wait(user, call.output)]
    last = gates[0] if gates else call.node
    if (call.consumer and not gates) or (found := convolution_after(call, last)) is None:
        return
    (user, weight, geometry), output = found, call.output
    if operation(user) != FUSED or not takes(output, weight, geometry, output.dtype):
        return
    rows, inputs, outputs = sizes_of(output, weight)
    # A convolution that is never stored is better left so, unless it narrows.
    is_never_stored = not call.others[user].outcome.stores_product and outputs > inputs
    follows_depthwise = call["product"] is not None and example(call["product"][0]).size(1) == 1
    if is_never_stored or not is_faster(rows, inputs, outputs, True, follows_depthwise or bool(gates)):
        return
    require_planes(call, "a 1x1 convolution", stored1x1_kernels)
    call.require_free_path([*sorted(call.node.users), user] if gates else [user])
    if gates:
        last.update_kwarg("for_convolution", True)
    call.extend(defer, "the 1x1 convolution after it", defer_for=call["defer_for"] or "convolution")
    mark_as_ours(call.others[user])


def _may_wait(gate: fx.Node, value: Tensor) -> bool:
    """It has a factor for each plane, and no add."""
    return gate.args[2] is None and example(gate.args[1]).size(1) == value.size(1)


class Stored1x1(Consumer):
    """It is given the weight and its cast. The gradient of a `wide` weight is not rounded to 16 bits."""

    def __init__(self, wide: bool, measures: bool) -> None:
        self.wide, self.measures = wide, measures

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        _, weight, gate = others[:3]
        return OPS._stored1x1.default(*value.arguments(), [], gate, weight, self.measures), [weight, gate]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        (weight, gate), dz, value = saved, grads[0], steps.value
        own = weight, self.wide, dz
        most = MOST_OUTPUTS_IN_BACKWARD if value.coefficients is None else MOST_OUTPUTS_AFTER_A_NORM
        if weight.size(0) > most:
            return _backward_by_products(steps, weight, gate, dz)
        if value.coefficients is None:
            dweight, steps.gradients[0] = OPS._stored1x1_plain_backward.default(
                value.operands.input, [], None, False, *own
            )
            return [dweight]
        if gate is not None:
            dy, dgate, sums, dweight = OPS._stored1x1_gated_backward.default(*value.arguments(), gate, *own)
            return dweight, None, dgate.view(gate.shape), dy, sums
        if not steps.may_hand_over():
            return steps.run(OPS._stored1x1_backward.default, [], *own)[:1]
        dweight, filtered, totals = steps.run_first(OPS._stored1x1_backward.default, [], *own)
        return dweight, None, None, *Unfinished(None, value.coefficients, totals, filtered=filtered)

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        def function(y: Tensor, weight: Tensor, gate: Tensor | None) -> Tensor:
            return convolve(y if gate is None else y * gate, weight)

        dy, *others = gradients_of(function, [y, *saved], [True, True, saved[1] is not None], grads[0])
        return dy, None, *others


def _backward_by_products(steps: Steps, weight: Tensor, gate: Tensor | None, dz: Tensor) -> Tensors:
    """The convolution's input is computed again, and lives only as long as this call."""
    value, rank = steps.value, weight.dim() - 2
    is_plain = value.coefficients is None
    y = value.operands.input if is_plain else OPS._gate.default(*value.arguments(), gate, None, None)
    geometry = [1] * rank, [0] * rank, [1] * rank, False, [0] * rank, 1
    dy, dweight, _ = torch.ops.aten.convolution_backward(dz, y, weight, None, *geometry, [True, True, False])
    if gate is not None:
        dgate, sums = OPS._gate_sums.default(*value.arguments(), gate, dy)
        return dweight, None, dgate.view(gate.shape), dy, sums
    if is_plain:
        steps.gradients[0] = dy
    elif steps.may_hand_over():
        return dweight, None, None, *steps.hand_over(OPS._store_backward.default, [None, dy], dy)
    else:
        steps.run(OPS._store_backward.default, None, dy)
    return [dweight]


def _fake_forward(tensors: list[Any], *rest: Any) -> tuple[Tensor, Tensor]:
    input, (weight, measures) = (rest[-4] or tensors)[0], rest[-2:]
    moments = input.new_empty(3 * weight.size(0) + 1 if measures else 0, dtype=torch.float64)
    return new_rows(input, (input.size(0), weight.size(0), *input.shape[2:])), moments


def _fake_plain_backward(input: Tensor, parts: list[Tensor], *rest: Any) -> list[Tensor]:
    return [new_weight_gradient(*rest[-3:-1]), *(new_rows(part, part.shape) for part in parts or [input])]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    input, sums, wanted, found = arguments[0][0], arguments[-4], arguments[-1], fake_steps(*arguments)
    dweight, *gradients = _fake_plain_backward(input, *arguments[4:8])
    if not wanted[0]:
        return [*found[:-1], dweight, *gradients, found[-1]]
    return gradients if sums else [*gradients, *found[1:], dweight]


def _fake_gated_backward(tensors: list[Any], *rest: Any) -> tuple[Tensor, ...]:
    input, (batch, channels) = tensors[0], tensors[0].shape[:2]
    dweight, dy = _fake_plain_backward(input, [], *rest)
    return dy, input.new_empty(batch, channels), new_real(input, batch, PLANE_SUMS, channels), dweight


_FAKES: Any = {
    "_stored1x1": _fake_forward,
    "_stored1x1_backward": _fake_backward,
    "_stored1x1_gated_backward": _fake_gated_backward,
    "_stored1x1_plain_backward": _fake_plain_backward,
}
stored1x1_kernels = lazy_extension("stored1x1", _FAKES)
