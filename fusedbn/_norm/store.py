"""The consumer that stores the result, for statistics that no single launch can take and apply."""

from typing import Any

import torch
from torch import Tensor

from fusedbn._norm import portable
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume
from fusedbn._norm.kernels import layer_kernels
from fusedbn._norm.source import Source
from fusedbn._norm.value import Normalized, normalized
from fusedbn._ops.activations import NO_ACTIVATION, in_backward
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import Coefficients, Operands, arguments_of, replaced, saves_mask
from fusedbn._ops.wide_math import batch_dims, input_gradient, per_channel, widen
from fusedbn.extensions.loader import OPS


def store_in_steps(operands: Operands, source: Source) -> Tensor:
    return stored(normalized(portable.after_first_activation(operands), source))


def stored(value: Normalized) -> Tensor:
    operands = value.operands
    if kernels_serve(operands.input, layer_kernels):
        others = operands.residual, operands.residual_coefficients, *value.source.mailbox
        return consume(Store(), value, *others)[0]
    return portable.add_and_round(consume(_PortableStore(), value)[0], operands)


class Store(Consumer):
    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        residual, theirs = others[:2]
        operands = replaced(value.operands, residual=residual, residual_coefficients=theirs)
        output, mask = OPS._store.default(*arguments_of(operands), value.coefficients, for_backward)
        if residual is None or in_backward(operands.activation) == NO_ACTIVATION or not for_backward:
            return [output], [None, None]
        # PyTorch's operators do not keep the residual, so the caller may go on to change it.
        return [output], [mask, None] if saves_mask(operands) else [None, residual.clone()]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        mask, residual = saved
        if steps.may_hand_over():
            return None, None, *steps.hand_over(OPS._store_backward.default, [None, *grads], *grads)
        value = replaced(steps.value, operands=replaced(steps.value.operands, residual=residual))
        # Where no sums are needed here, one launch can take both steps, unless ranks exchange between them.
        if mask is None and residual is None and not steps.wanted[-1]:
            value = replaced(value, source=replaced(value.source, moments=None))
        sums = replaced(steps, value=value).run(OPS._store_backward.default, mask, *grads)
        return sums[:-1] or grads  # The residual's gradient is that before the activation.


class _PortableStore(Consumer):
    """Up to the residual. Autograd alone could not make the collective that a rank on the kernels makes."""

    def forward(self, value: Normalized, for_backward: bool, *_: Any) -> tuple[Tensors, Tensors]:
        input = value.operands.input
        return [portable.apply(widen(input, input), Coefficients(*widen(value.coefficients, input)))], []

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        steps.run(portable_store_backward, None, *grads)
        return []


def portable_store_backward(tensors: list[Any], *arguments: Any) -> list[Tensor]:
    """The operator `_store_backward`, with no activation, and nothing folded but the weight and the bias."""
    input, (coefficients, _, grad, sums, training, _, wanted) = tensors[0], arguments[2:]
    center, low, invstd, r, d, scale, _ = coefficients
    centered = widen(input, input) - per_channel(center, input) - per_channel(low, input)
    if sums:
        means = (sums[-1][:-1] / sums[-1][-1] * training).chunk(2)
        return [input_gradient(grad, input, centered, invstd, scale, *means)]
    total, dot = grad.sum(batch_dims(input)), (grad * centered).sum(batch_dims(input))
    count = total.new_full((1,), input.numel() // input.size(1), dtype=torch.float64)
    totals = torch.cat([total, dot, count])
    gradients = dot * invstd * r + (total * d).where(d != 0, 0), total
    return [*(gradient for gradient, want in zip(gradients, wanted[1:], strict=False) if want), totals]
