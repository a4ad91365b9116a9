"""The kernels give plain first derivatives. For any more, forward is computed again in the portable form."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._norm import portable
from fusedbn._ops.activations import NO_ACTIVATION
from fusedbn._ops.operands import Coefficients, Operands, operands_from, replaced
from fusedbn._ops.wide_math import widen


def gradients_of(function: Callable, tensors: Sequence[Any], wanted: Sequence[bool], grads: Any) -> list:
    """The wanted gradients of `function(*tensors)`. Under `create_graph=True`, autograd records them too."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a residual which the input was computed from gets only its direct gradient.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        leaves = [alias.requires_grad_() for alias, want in zip(aliases, wanted, strict=False) if want]  # type: ignore[union-attr]
        return list(torch.autograd.grad(function(*aliases), leaves, grads, create_graph=create_graph))


def refinish(moments: portable.Moments | None, operands: Operands, saved: Tensor, eps: float) -> Coefficients:
    """The coefficients that forward saved, as a function of the moments and the parameters."""
    center, low, invstd, r, d, _, shift = widen(saved.detach(), operands.input)
    if moments is None:
        offset = portable.offset_of(operands, invstd) * invstd
        d = d + (offset - offset.detach())
    else:
        low = (moments.center - center) + moments.low
        invstd = (portable.statistics_of(moments, operands)[1] + eps).rsqrt()
    found = portable.coefficients_of(operands, center, low, invstd, r, d)
    # The derivative is the new shift's and the value the old one's: the bias may have been changed since.
    return replaced(found, shift=shift + (found.shift - found.shift.detach()))


def recompute(operands: Operands, saved: Tensor, training: bool, eps: float) -> Tensor:
    """The result that forward stored, or would have."""
    operands = portable.after_first_activation(operands)
    if operands.projection is not None:
        rows = operands.input.movedim(1, -1)
        product = rows @ operands.projection.flatten(1).to(rows.dtype).T
        operands = replaced(operands, input=product.movedim(-1, 1))
    x = widen(operands.input, operands.input)
    moments = portable.moments_of(x, saved[0].to(x.dtype)) if training else None
    return portable.add_and_round(portable.apply(x, refinish(moments, operands, saved, eps)), operands)


def differentiable_backward(*arguments: Any) -> list[Tensor]:
    """The operator `_backward`. `mask` is the derivative of a ReLU whose residual was not kept."""
    grad, _already_added, saved, mask, training, eps, wanted = arguments[3:]
    operands, wants = operands_from(*arguments[:3]), set(itertools.compress(Operands._fields, wanted))
    if mask is not None:
        operands, grad = replaced(operands, activation=NO_ACTIVATION), grad * mask
    # Where forward did not keep them, their values do not matter to any gradient.
    if "residual" in wants and operands.residual is None:
        operands = replaced(operands, residual=operands.input.new_zeros(grad.shape, requires_grad=True))
    if "bias" in wants and operands.bias is None:
        operands = replaced(operands, bias=saved.new_zeros(grad.size(1), requires_grad=True))

    def forward(*aliases: Any) -> Tensor:
        return recompute(operands_from(list(aliases), *operands.activation), saved, training, eps)

    return gradients_of(forward, operands[:-1], wanted, grad)
