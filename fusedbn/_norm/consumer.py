"""The third step: one autograd node for every kernel that applies the coefficients as it loads."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedbn._norm.recompute import gradients_of, recompute
from fusedbn._norm.source import Source, Unfinished, takes_steps_apart
from fusedbn._norm.value import Normalized
from fusedbn._ops.activations import Activation, in_backward
from fusedbn._ops.checks import needs_gradient
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.operands import FOLDED, ONLY_INPUT, Operands, in_places
from fusedbn._torch import is_transformed

Tensors = Sequence[Any]  # each is a tensor or None
# Places among the arguments of _Consume. The coefficients are the last before the others.
_FIRST_OPERAND = 3
_FIRST_OTHER = _FIRST_OPERAND + FOLDED + 1


class Steps(NamedTuple):
    """What a consumer's backward is given. It calls `run` with an operator as csrc/ops/steps.h describes."""

    value: Normalized
    wanted: Sequence[bool]  # the folded operands' gradients, and then the coefficients'
    gradients: list[Tensor | None]  # the same, as they are found

    def run(self, operator: Callable[..., list[Tensor]], *own: Any) -> list[Tensor]:
        """Gives the sums, if the operator stopped at them."""
        source, (*wanted, is_apart) = self.value.source, self.wanted
        leading, wanted = (*self.value.arguments(), *own), wanted + ONLY_INPUT[FOLDED:]
        # With a gradient for the coefficients, the input's takes them as constants, as in eval mode.
        settings = source.training and not is_apart, source.eps
        stops = takes_steps_apart(source) and wanted[0]
        found = operator(*leading, [], *settings, [False, *wanted[1:]] if stops else wanted)
        count = sum(wanted) - stops
        found, sums = found[:count], found[count:]
        if is_apart:
            self.gradients[FOLDED] = _coefficients_gradient(self.value.coefficients, sums[-1])
        if stops:
            if source.exchange is not None:
                source.exchange.add_up(sums[-1])
            found = operator(*leading, sums, *settings, ONLY_INPUT) + found
        self.gradients[:FOLDED] = in_places(found, self.wanted[:FOLDED])
        return sums

    def may_hand_over(self) -> bool:
        return len(self.value.source.mailbox) > 0 and self.wanted[0] and not self.wanted[FOLDED]

    def run_first(self, operator: Callable[..., list[Tensor]], *own: Any) -> list[Tensor]:
        """Takes the first step alone. Gives the sums, which end with the totals of all ranks."""
        sums = Steps(self.value, [False, *self.wanted[1:]], self.gradients).run(operator, *own)
        if self.value.source.exchange is not None:
            self.value.source.exchange.add_up(sums[-1])
        return sums

    def hand_over(self, operator: Callable, own: Tensors, grad: Tensor, *gated: Any) -> Unfinished:
        """The same, but it gives what to send to the producer's mailbox."""
        totals = self.run_first(operator, *own)[-1]
        return Unfinished(grad, self.value.coefficients, totals, *gated)


def _coefficients_gradient(coefficients: Tensor, totals: Tensor) -> Tensor:
    """Σg(x - center) for the scale and Σg for the shift. A consumer reads the other rows as constants."""
    total, dot = totals[:-1].chunk(2)
    rows = torch.stack([dot + coefficients[1] * total, total]).to(coefficients.dtype)
    return torch.cat([torch.zeros_like(coefficients[:-2]), rows])


class Consumer:
    """The kernels of a fusion. `others` are the tensors that they take beside the normalised value."""

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        """The outputs, and what else backward needs."""
        raise NotImplementedError

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        """Runs the steps, and gives the gradients of the others, if it has any."""
        raise NotImplementedError

    def portable(self, y: Tensor) -> Tensor:
        """The output in ATen operations, from the stored result."""
        return y

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        """The gradients of the stored result and of the others, in ATen operations."""
        return gradients_of(self.portable, [y], [True], *grads)

    def backward_by_aten(self, steps: Steps, saved: Tensors, grads: Tensors) -> Tensors:
        """For a second derivative, or a transform."""
        operands, source, coefficients = steps.value
        if source.exchange is not None or steps.wanted[FOLDED]:
            raise RuntimeError("a synchronised layer has no double backward across ranks (create_graph=True)")

        def stored(*folded: Any) -> Tensor:
            given = Operands(*folded, activation=operands.activation)  # type: ignore[misc]
            if coefficients is None:
                return given.input
            return recompute(given, coefficients, source.training, source.eps)

        grad, *others = self.portable_backward(stored(*operands[:FOLDED]), saved, *grads)
        if any(steps.wanted):
            found = gradients_of(stored, operands[:FOLDED], steps.wanted, grad)
            steps.gradients[:FOLDED] = in_places(found, steps.wanted[:FOLDED])
        return others


def total_of(terms: Tensors) -> Tensor:
    first, *others = (term for term in terms if term is not None)
    return sum(others, first)


def consume(consumer: Consumer, value: Normalized, *others: Tensor | None) -> Tensors:
    tensors: Any = *value.operands[:FOLDED], value.coefficients, *others
    if needs_gradient(*tensors):
        return _Consume.apply(consumer, value.operands.activation, value.source, *tensors)
    return consumer.forward(value, False, *others)[0]


class _Consume(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, consumer: Consumer, activation: Activation, source: Source, *tensors: Any) -> Any:
        input, weight, bias, pre_scale, pre_bias, coefficients, *others = tensors
        operands = Operands(input, weight, bias, pre_scale, pre_bias, activation=activation)
        outputs, saved = consumer.forward(Normalized(operands, source, coefficients), True, *others)
        # What PyTorch's operators do not keep, a program may change in place before backward. They keep
        # nothing of a frozen norm. Nor do they keep a bias, whose value matters here only before a scale.
        if coefficients is not None and not any(ctx.needs_input_grad[_FIRST_OPERAND:_FIRST_OTHER]):
            input, weight, pre_scale = (None if t is None else t.clone() for t in (input, weight, pre_scale))
        if pre_scale is not None and pre_bias is not None and not source.training:
            pre_bias = pre_bias.clone()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight, pre_scale, coefficients, *saved)
        ctx.consumer, ctx.activation, ctx.source = consumer, in_backward(activation), source
        ctx.bias, ctx.pre_bias = bias, pre_bias
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        input, weight, pre_scale, coefficients, *saved = ctx.saved_tensors
        operands = Operands(input, weight, ctx.bias, pre_scale, ctx.pre_bias, activation=ctx.activation)
        wanted, given = ctx.needs_input_grad, [grad for grad in grads if grad is not None]
        value = Normalized(operands, ctx.source, coefficients)
        steps = Steps(value, wanted[_FIRST_OPERAND:_FIRST_OTHER], [None] * (FOLDED + 1))
        if not given:
            others: Tensors = ()
        elif torch.is_grad_enabled() or (not is_compiling() and any(map(is_transformed, given))):
            others = ctx.consumer.backward_by_aten(steps, saved, grads)
        else:
            others = ctx.consumer.backward(steps, saved, *grads)
        rest = zip_longest(wanted[_FIRST_OTHER:], others)
        return None, None, None, *steps.gradients, *[grad if want else None for want, grad in rest]
