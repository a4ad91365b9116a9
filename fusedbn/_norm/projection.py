"""The three steps for a 1x1 convolution whose result is never stored.

They serve a synchronised norm, and a convolution whose input is another norm's result that is not stored
either. Any other call takes the layer's operator. _fusions/conv1x1.py chooses and loads the kernels.
"""

from typing import Any

import torch
from torch import Tensor

from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume, total_of
from fusedbn._norm.recompute import differentiable_backward
from fusedbn._norm.source import Source
from fusedbn._norm.value import Normalized, as_it_is, normalized
from fusedbn._ops.activations import NO_ACTIVATION, in_backward
from fusedbn._ops.checks import check_operands, needs_gradient
from fusedbn._ops.operands import (
    FOLDED,
    Operands,
    arguments_of,
    in_places,
    replaced,
    saves_mask,
    tensors_of,
)
from fusedbn.extensions.loader import OPS

_NAMES = Operands._fields[:-1]
_LAST = ("input", "projection")  # whose gradients need the sums of all ranks


def projects_in_steps(operands: Operands, source: Source) -> bool:
    return operands.projection is not None and (source.exchange is not None or source.input_norm is not None)


def recomputes(operands: Operands) -> bool:
    """Whether backward computes the activation's argument again, for want of a mask."""
    return in_backward(operands.activation) != NO_ACTIVATION and not saves_mask(operands)


def store_projected(operands: Operands, source: Source, twice: bool) -> Any:
    """There is no scale before the norm."""
    input, weight = operands.input, operands.projection
    assert weight is not None
    if source.exchange is not None:  # before any rank waits
        product = input.new_empty(()).expand(input.size(0), weight.size(0), *input.shape[2:])
        check_operands(replaced(operands, input=product), source.running, True, source.is_renorm())
    value = source.input_norm or as_it_is(input)
    operands = replaced(operands, projection=weight.to(input.dtype))
    with torch.set_grad_enabled(False):
        own = None
        if source.training:
            own = OPS._conv1x1_moments.default(*arguments_of(operands), *_input_norm(value))
        # Finishing reads nothing of the product but its type and its channels.
        alike = Operands(input.new_empty(2, weight.size(0)), *operands[1:FOLDED])  # type: ignore[arg-type]
        coefficients = normalized(alike, replaced(source, moments=own)).coefficients

    trained = needs_gradient(*value.operands[:FOLDED]), needs_gradient(weight)
    if needs_gradient(*operands) and not (all(trained) if input.dim() == 2 else any(trained)):
        # PyTorch's operators would not keep these, so a program may change them in place before backward.
        kept: Any = {name: getattr(operands, name) for name in ("weight", "projection")}
        operands = replaced(operands, **{name: t.clone() for name, t in kept.items() if t is not None})
        value = value if source.input_norm else replaced(value, operands=Operands(input.clone()))
    consumer = _Projection(operands, source, twice, trained[0])
    statistics = coefficients, None if source.exchange is None else own
    outputs = consume(consumer, value, *operands[1:-1], *statistics, *value.source.mailbox)
    return tuple(outputs) if twice else outputs[0]


def _input_norm(value: Normalized) -> tuple[Any, ...]:
    return value.coefficients, *value.operands.activation


def _through_input_norm(steps: Steps, grad: Tensor) -> Tensors:
    """Gives any `Unfinished`, for that norm's own producer."""
    if steps.value.coefficients is None:
        steps.gradients[0] = grad
    elif steps.may_hand_over():
        return steps.hand_over(OPS._store_backward.default, [None, grad], grad)
    else:
        steps.run(OPS._store_backward.default, None, grad)
    return ()


def _only(names: Any) -> list[bool]:
    return [name in names for name in _NAMES]


class _Projection(Consumer):
    """It consumes any norm before the product. The others are the later norm's operands and statistics."""

    def __init__(self, operands: Operands, source: Source, twice: bool, wants_input: bool) -> None:
        self.activation, self.twice = operands.activation, twice
        self.training, self.eps, self.exchange = source.training, source.eps, source.exchange
        # No gradient depends on the values that these have by backward, and PyTorch does not keep them.
        self.biases = operands.bias, None, operands.pre_bias
        self.wanted = [wants_input, *[needs_gradient(tensor) for tensor in tensors_of(operands)[1:]]]

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        *tensors, coefficients, own_moments = others[: len(_NAMES) + 1]
        operands = Operands(value.operands.input, *tensors, activation=self.activation)  # type: ignore[misc]
        leading = *arguments_of(operands), coefficients, *_input_norm(value)
        output, mask = OPS._conv1x1_store.default(*leading, for_backward)
        residual = operands.residual if for_backward and recomputes(operands) else None
        residual = None if residual is None else residual.clone()  # PyTorch's operators do not keep it.
        kept = operands.weight, residual, operands.projection, mask if saves_mask(operands) else None
        return [output, output.detach()] if self.twice else [output], [*kept, coefficients, own_moments]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        operands = self._operands(steps.value.operands.input, saved)
        mask, coefficients, own_moments = saved[3:]
        grad, second, *_ = *[grad for grad in grads if grad is not None], None
        if second is not None and mask is None and operands.activation != NO_ACTIVATION:
            grad, second = grad + second, None  # Recomputing leaves the kernel no registers for it.
        writes_filtered = mask is not None or second is not None or operands.residual is not None
        names = [name for name, want in zip(_NAMES, self.wanted, strict=True) if want and name != "residual"]
        last = [] if own_moments is None else [name for name in names if name in _LAST]
        first = [name for name in names if name not in last]
        first += ["residual"] if writes_filtered and (last or self.wanted[FOLDED]) else []
        # The residual's gradient is that before the activation.
        gradients: dict[str, Any] = {"residual": grad}

        def run(operands: Operands, given: Tensors, sums: Tensors, names: list[str]) -> list[Tensor]:
            leading, flags = (*arguments_of(operands), coefficients, *_input_norm(steps.value)), _only(names)
            settings = self.training, self.eps, flags
            found = OPS._conv1x1_store_backward.default(*leading, *given, own_moments, sums, *settings)
            gradients.update(zip([name for name in _NAMES if name in names], found, strict=False))
            return found[len(names) :]

        sums = run(operands, (grad, second, mask), [], first) if first or last else []
        if self.exchange is not None and last:
            self.exchange.add_up(sums[-1])
            if writes_filtered:
                operands = replaced(operands, residual=None, activation=NO_ACTIVATION)
            run(operands, (gradients["residual"], None, None), sums, last)
        sent = _through_input_norm(steps, gradients["input"]) if self.wanted[0] else ()
        return *[gradients.get(name) for name in _NAMES[1:]], None, None, *sent

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        if self.exchange is not None:
            raise RuntimeError("a synchronised layer has no double backward across ranks (create_graph=True)")
        operands, (mask, coefficients, _), grad = self._operands(y, saved), saved[3:], total_of(grads)
        leading, settings = arguments_of(operands), (self.training, self.eps)
        if mask is not None:  # as ones and zeros
            with torch.no_grad():
                given = y.new_ones(grad.shape), None, coefficients, mask
                (mask,) = OPS._conv1x1_backward.default(*leading, *given, *settings, _only(["residual"]))
        found = differentiable_backward(*leading, grad, None, coefficients, mask, *settings, self.wanted)
        return in_places(found, self.wanted)

    def _operands(self, input: Tensor, saved: Tensors) -> Operands:
        weight, residual, projection = saved[:3]
        return Operands(input, weight, *self.biases, residual, projection, None, in_backward(self.activation))
