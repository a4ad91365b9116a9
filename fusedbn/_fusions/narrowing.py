"""A 1x1 convolution to few channels, as the consumer of the norm before it, and of any gate between them.

Its backward computes the gradient that a gate's would be given, and takes the same sums of it on the way.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fusedbn._fusions.conv1x1 import has_tensor_cores_for
from fusedbn._fusions.deferred import Deferred, backward_through_mean, defer
from fusedbn._fusions.gate import gated
from fusedbn._fusions.planes import require_planes
from fusedbn._fusions.product import Convolution, Geometry, Produced, convolution_after
from fusedbn._graph.nodes import example, operation, usual_size
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Normalized, Operands, Source
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume
from fusedbn._norm.recompute import gradients_of
from fusedbn._norm.source import PLANE_SUMS
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import new_real, new_rows, new_weight_gradient
from fusedbn._ops.operands import replaced
from fusedbn.extensions.loader import OPS

# The limits of arguments.h and binding.cpp in csrc/fusions/narrowing/.
_MAX_INPUTS, _MAX_OUTPUTS, _MAX_SAMPLES, _MAX_POSITIONS = 448, 64, 2**20, 2**26


def _takes(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    (stride, padding, _, groups), outputs, inputs = geometry, weight.size(0), input.size(1)
    return (
        input.dim() == 4
        and weight.shape[1:] == (inputs, 1, 1)
        and groups == 1
        and max(per_dimension(stride)) == 1
        and (isinstance(padding, str) or max(per_dimension(padding)) == 0)
        and outputs % 8 == 0
        and outputs <= _MAX_OUTPUTS
        and outputs <= inputs <= _MAX_INPUTS
        and input.size(0) <= _MAX_SAMPLES
        and input.size(2) * input.size(3) <= _MAX_POSITIONS
        and input.dtype == dtype
        and has_tensor_cores_for(input, dtype)
    )


def is_faster(positions: int, elements: int, follows_depthwise: bool) -> bool:
    """From `python tools/sweep_mobile.py narrowing`, and from mobile networks' steps, on an H200.

    A depthwise convolution spares the norm's last pass too. Planes of 14x14 then about draw, and save memory.
    """
    if follows_depthwise:
        return positions >= 128 and elements >= 2**22
    return positions >= 400 and elements >= 10**7


def match(call: FusedCall) -> None:
    gates = [user for user in call.node.users if user.target is gated and _may_wait(user, call.output)]
    last = gates[0] if gates else call.node
    if (call.consumer and not gates) or (found := convolution_after(call, last)) is None:
        return
    (user, weight, geometry), output = found, call.output
    positions, elements = usual_size(output.size(-2) * output.size(-1)), usual_size(output.numel())
    is_taken = operation(user) == FUSED and _takes(output, weight, geometry, output.dtype)
    follows_depthwise = call["product"] is not None and example(call["product"][0]).size(1) == 1
    if not is_taken or not is_faster(positions, elements, follows_depthwise):
        return
    require_planes(call, "a narrowing convolution", narrowing_kernels)
    call.require_free_path([*sorted(call.node.users), user] if gates else [user])
    if gates:
        last.update_kwarg("for_convolution", True)
    call.extend(defer, "the 1x1 convolution after it", defer_for=call["defer_for"] or "convolution")
    after = call.others[user]
    after.outcome = dataclasses.replace(after.outcome, stores_product=True)


def _may_wait(gate: fx.Node, value: Tensor) -> bool:
    """It has a factor for each plane, and no add."""
    return gate.args[2] is None and example(gate.args[1]).size(1) == value.size(1)


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    weight, geometry, _, dtype = convolution
    if held.normalized is None or not _takes(held.value, weight, geometry, dtype) or not narrowing_kernels():
        return None
    # With a gate, the norm's steps are the stand-in's, which has the mean's gradient too.
    receivers = held.normalized.source.mailbox if held.gate is None else (held.value, held.mailbox)
    (z,) = consume(_Narrowing(), held.normalized, weight.to(dtype), held.gate, *receivers)
    return replaced(operands, input=z), source


class _Narrowing(Consumer):
    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        weight, gate = others[:2]
        return [OPS._narrowing.default(*value.arguments(), gate, weight)], [weight, gate]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        weight, gate = saved
        dy, dgate, sums, dweight = OPS._narrowing_backward.default(
            *steps.value.arguments(), gate, weight, *grads
        )
        if gate is not None:
            return dweight, dgate.view(gate.shape), dy, sums
        return dweight, None, *backward_through_mean(steps, dy, sums, None, has_gate=False)

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        def convolve(y: Tensor, weight: Tensor, gate: Tensor | None) -> Tensor:
            return F.conv2d(y if gate is None else y * gate, weight)

        return gradients_of(convolve, [y, *saved], [True, True, saved[1] is not None], *grads)


def _fake_forward(tensors: list[Any], *rest: Any) -> Tensor:
    batch, _, *plane = tensors[0].shape
    return new_rows(tensors[0], (batch, rest[-1].size(0), *plane))


def _fake_backward(tensors: list[Any], *rest: Any) -> tuple[Tensor, ...]:
    input, (batch, channels) = tensors[0], tensors[0].shape[:2]
    sums = new_real(input, batch, PLANE_SUMS, channels)
    return new_rows(input, input.shape), input.new_empty(batch, channels), sums, new_weight_gradient(rest[-2])


_FAKES: Any = {"_narrowing": _fake_forward, "_narrowing_backward": _fake_backward}
narrowing_kernels = lazy_extension("narrowing", _FAKES)
