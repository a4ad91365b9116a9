"""A factor for each sample or each plane, and an add after it: drop-path, and the end of squeeze-excite."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusedbn._fusions import residual
from fusedbn._fusions.deferred import Deferred, defer, gate_kernels
from fusedbn._fusions.planes import require_planes
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import bind, difference, example, operation, same_shape, tensor
from fusedbn._graph.operations import CONSUMER
from fusedbn._graph.site import FusedCall, Mismatch
from fusedbn._norm import Normalized
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume
from fusedbn._norm.store import stored
from fusedbn._ops.compiling import ask_for_format
from fusedbn._ops.operands import replaced
from fusedbn._ops.wide_math import along_planes, widen
from fusedbn.extensions.loader import OPS


class Gate(NamedTuple):
    nodes: tuple[fx.Node, ...]  # the product, and any add
    factor: fx.Node
    residual: fx.Node | None

    @property
    def words(self) -> tuple[str, ...]:
        return ("gate", "add")[: len(self.nodes)]

    def connect(self, call: FusedCall) -> None:
        call.memory.replace(self.nodes, CONSUMER, gated, call.node, *self[1:], call["traced"])


def match(call: FusedCall) -> None:
    if call.consumer or (gate := alone_after(call.node, call.memory)) is None:
        return
    require_planes(call, "a gate", gate_kernels)
    call.require_free_path(gate.nodes)
    call.extend(defer, *gate.words, defer_for="gate")
    gate.connect(call)


def users_of_values(node: fx.Node) -> list[fx.Node]:
    """Without `new_empty`, which a deferred result has too."""
    return sorted(user for user in node.users if user.target != "new_empty" or user.args[0] is not node)


def alone_after(source: fx.Node, memory: Memory) -> Gate | None:
    users = users_of_values(source)
    return found_at(users[0], source, memory) if len(users) == 1 else None


def found_at(product: fx.Node, source: fx.Node, memory: Memory) -> Gate | None:
    given = bind(product, "input", "other") if operation(product) == "mul" else None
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
    if (result := tensor(product)) is None or difference(result, value):
        return None
    try:
        added = residual.added_to(product, memory)
    except Mismatch:
        added = None
    return Gate((product,), factor, None) if added is None else Gate((product, added[0]), factor, added[1])


def gated(
    deferred: Deferred,
    gate: Tensor,
    residual: Tensor | None = None,
    traced: bool = False,
    for_convolution: bool = False,
) -> Any:
    """`deferred * gate + residual`, for what `batch_norm` gives with `defer_for` "mean" or "gate".

    With `for_convolution`, the result may be deferred again, and can only be the input of `batch_norm`.
    """
    deferred.claim("gate", "mean")
    waits = for_convolution and residual is None and deferred.normalized is not None
    if waits and _kernels_take(deferred.value, gate, None) and gate.size(1) == deferred.value.size(1):
        return replaced(deferred, use="convolution", claims=[], gate=gate)
    output = _product(deferred, gate, residual)
    if traced:
        ask_for_format(output)
    return output


def stored_after_all(held: Deferred | Tensor) -> Tensor:
    """What was deferred for a convolution that cannot load it."""
    if not isinstance(held, Deferred):
        return held
    if held.parts:
        whole, value = torch.cat([part.value for part in held.parts], 1), held.of_parts
        return (
            whole
            if value is None
            else stored(replaced(value, operands=replaced(value.operands, input=whole)))
        )
    if held.second_name is not None:
        return held.value.relu()  # for its backward
    if held.gate is not None:
        return _product(held, held.gate, None)
    return held.value if held.normalized is None else stored(held.normalized)


def _product(deferred: Deferred, gate: Tensor, residual: Tensor | None) -> Tensor:
    output, value = deferred.value, deferred.normalized
    if value is not None and _kernels_take(output, gate, residual):
        output = consume(_Gated(), value, output, deferred.mailbox, gate, residual)[0]
    else:
        if value is not None:  # A gate of ones stores the result.
            ones = along_planes(output.new_ones(output.size(0), 1), output)
            output = consume(_Gated(), value, output, deferred.mailbox, ones, None)[0]
        output = output * gate if residual is None else output * gate + residual
    return output


def _kernels_take(value: Tensor, gate: Tensor, residual: Tensor | None) -> bool:
    """A gate for each sample or plane, and nothing to promote or broadcast."""
    if residual is not None and (residual.dtype != value.dtype or residual.shape != value.shape):
        return False
    if gate.dtype != value.dtype or gate.dim() != value.dim() or gate.size(0) != value.size(0):
        return False
    return all(size == 1 for size in gate.shape[2:]) and gate.size(1) in (1, value.size(1))


class _Gated(Consumer):
    """Its backward leaves the norm's steps to the stand-in's, which has the mean's gradient too."""

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        _stand_in, _mailbox, gate, residual = others
        return [OPS._gate.default(*value.arguments(), gate, None, residual)], [gate]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        (gate,), (grad,) = saved, grads
        gate_grad, sums = OPS._gate_sums.default(*steps.value.arguments(), gate, grad)
        return grad, sums, along_planes(gate_grad, grad).sum_to_size(gate.shape), grad

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        (gate,), (grad,) = saved, grads
        return grad * gate, None, None, (widen(grad, y) * y).sum_to_size(gate.shape).to(gate.dtype), grad
