"""The value that is normalised but not stored, and the two steps that lead to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedbn._norm import portable
from fusedbn._norm.kernels import layer_kernels
from fusedbn._norm.recomputation import moving
from fusedbn._norm.recompute import gradients_of, refinish
from fusedbn._norm.source import Source, check_source, takes_steps_apart
from fusedbn._ops.activations import comes_first
from fusedbn._ops.checks import check_buffers_are_constant, check_operands
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import FOLDED, Operands, Running, arguments_of, in_places, replaced
from fusedbn._ops.wide_math import widen
from fusedbn.extensions.loader import OPS


class Normalized(NamedTuple):
    """Stands for `activation((input - center) * scale + shift)`, which a consumer computes as it loads.

    Either the coefficients have a gradient, which leads back through `finish` to the parameters and the
    moments. Or they have none, and the consumer's own backward takes those steps too, which saves a pass.
    A plain tensor has None for them.
    """

    operands: Operands
    source: Source
    coefficients: Tensor

    def arguments(self) -> tuple[Any, ...]:
        """The four that the operators of every consumer start with. Torch 2.10 cannot trace a property."""
        return *arguments_of(self.operands), self.coefficients


def as_it_is(input: Tensor) -> Normalized:
    """For a consumer that also takes a plain tensor."""
    return Normalized(Operands(input), Source(Running(None, None, None, 0.0), False, 0.0), None)  # type: ignore[arg-type]


def why_stored(operands: Operands) -> str | None:
    """What only the layer's own kernel can do, so that the result has to be stored."""
    if operands.projection is not None:
        return "after a convolution or Linear that is never stored"
    if comes_first(operands.activation):
        return "where an activation comes first"
    return None if operands.residual is None else "after an add"


def normalized(operands: Operands, source: Source) -> Normalized:
    """Takes the statistics, and in training moves the buffers."""
    check_source(source)
    check_buffers_are_constant(*source.running[:2], source.is_renorm())
    if source.exchange is not None:
        check_operands(operands, source.running, True, source.is_renorm())  # before any rank waits
        operands = portable.unfolded(operands)  # Folded, their gradients would be right only as sums.
    elif source.moments is not None and source.moments.requires_grad and torch.is_grad_enabled():
        coefficients = moving(_coefficients, operands, source)
        parameters: Any = dict.fromkeys(Operands._fields[1:FOLDED])
        return Normalized(replaced(operands, **parameters), source, coefficients)
    with torch.set_grad_enabled(False):
        return Normalized(operands, source, moving(_coefficients, operands, source))


def _coefficients(operands: Operands, source: Source) -> Tensor:
    running, _, eps, limits, exchange, given = source[:6]
    if not source.training:
        return OPS._finish_running.default(*arguments_of(operands), *running[:2], eps, limits)
    if running.mean is None and running.counter is None and is_compiling():
        # Inductor fails on an operator with one result that could change buffers, and is given none.
        mean, spread = (operands.input.new_zeros(operands.input.size(1)) for _ in range(2))
        running = Running(mean, spread, None, 0.0)
        source = replaced(source, running=running)
    if not takes_steps_apart(source):  # both steps in one launch
        return OPS._measure.default(*arguments_of(operands), *running, eps, limits)
    own = moments(operands.input) if given is None else given
    return finish(own[None] if exchange is None else exchange.gather(own), operands, source)


def moments(input: Tensor) -> Tensor:
    """The producer for a tensor whose own kernel takes no moments. They are `portable.packed`."""

    def by_aten(_: Any, x: Tensor) -> Tensor:
        return portable.packed(portable.moments_of(widen(x, x)))

    if not kernels_serve(input, layer_kernels):
        return by_aten(None, input)
    return _with_derivative(lambda: OPS._moments.default(input), by_aten, input)


def finish(parts: Tensor, operands: Operands, source: Source) -> Tensor:
    """The coefficients, from a row of moments for each part of the batch. It moves the buffers."""
    if not kernels_serve(operands.input, layer_kernels):
        return portable.stacked(portable.finish(portable.pooled(parts), operands, source))
    like, eps = operands.input.new_empty(0), source.eps

    def by_kernel() -> Tensor:
        return OPS._finish.default(*arguments_of(operands), parts, *source.running, eps, source.limits)

    def by_aten(saved: Tensor, parts: Tensor, *parameters: Any) -> Tensor:
        found = refinish(portable.pooled(parts), Operands(like, *parameters), saved, eps)
        return portable.stacked(found).to(saved.dtype)

    return _with_derivative(by_kernel, by_aten, parts, *operands[1:FOLDED])


def _with_derivative(by_kernel: Callable[[], Tensor], by_aten: Callable, *tensors: Any) -> Tensor:
    return _Step.apply(by_kernel, by_aten, *tensors) if torch.is_grad_enabled() else by_kernel()


class _Step(torch.autograd.Function):
    """A kernel gives the result. Its derivative is that of `by_aten(result, *tensors)`."""

    @staticmethod
    def forward(ctx: Any, by_kernel: Callable[[], Tensor], by_aten: Any, *tensors: Any) -> Tensor:
        ctx.by_aten, result = by_aten, by_kernel()
        ctx.save_for_backward(result, *tensors)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        wanted = [False, *ctx.needs_input_grad[2:]]
        return in_places(gradients_of(ctx.by_aten, ctx.saved_tensors, wanted, grad), ctx.needs_input_grad)
