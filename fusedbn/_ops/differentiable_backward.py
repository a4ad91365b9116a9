"""The backward of the kernels' forward in differentiable ATen operations, for `create_graph=True`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION
from fusedbn._ops.operands import STATS_ROWS, Operands, operands_from, tensors_of
from fusedbn._ops.wide_math import (
    after_first_activation,
    finish_output,
    per_channel,
    standardize,
    standardize_with,
)


def replay(operands: Operands, stats: Tensor, training: bool, eps: float) -> Tensor:
    """Forward's result, from what it saved."""
    operands = after_first_activation(operands)
    if operands.projection is not None:
        rows = operands.input.movedim(1, -1)
        product = rows @ operands.projection.flatten(1).to(rows.dtype).T
        operands = operands._replace(input=product.movedim(-1, 1))
    input, saved = operands.input, dict(zip(STATS_ROWS, stats, strict=True))
    if training:
        z = standardize(operands, eps)[0] * per_channel(saved["r"], input) + per_channel(saved["d"], input)
    else:
        z = standardize_with(operands, saved["mean"], saved["invstd"])
        if operands.pre_scale is not None or operands.pre_bias is not None:
            # Here forward saved no running mean, but in d what an input of zero standardises to.
            of_zero = standardize_with(
                operands._replace(input=torch.zeros_like(input)), saved["mean"], saved["invstd"]
            )
            z = z + (per_channel(saved["d"], input) - of_zero.detach())
    if operands.bias is not None and operands.activation != NO_ACTIVATION:
        # The bias may have been changed since. Its value in forward is in the shift.
        through_d = saved["d"] if operands.weight is None else saved["d"] * operands.weight.detach()
        value = saved["shift"] + saved["scale"] * saved["mean_low"] - through_d
        operands = operands._replace(bias=(operands.bias - operands.bias.detach()) + value)
    return finish_output(z, operands)


def differentiable_backward(
    tensors: list[Tensor | None],
    activation: int,
    parameter: float,
    grad: Tensor,
    _second_grad: None,  # the caller has added it
    stats: Tensor,
    gate: Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """`gate` is the derivative of a ReLU whose residual was not kept."""
    create_graph = torch.is_grad_enabled()
    wants = dict(zip(Operands._fields, wanted, strict=False))
    with torch.enable_grad():
        # Aliases, so that a residual which the input was computed from gets only its direct gradient.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        operands = operands_from(aliases, *((activation, parameter) if gate is None else NO_ACTIVATION))
        # Where forward did not keep them, their values do not matter to any gradient.
        if wants["residual"] and operands.residual is None:
            operands = operands._replace(residual=operands.input.new_zeros(grad.shape, requires_grad=True))
        if wants["bias"] and operands.bias is None:
            operands = operands._replace(bias=stats.new_zeros(grad.size(1), requires_grad=True))
        output = replay(operands, stats, training, eps)
        pairs = zip(tensors_of(operands), wanted, strict=True)
        leaves = [tensor for tensor, want in pairs if want and tensor is not None]
        grad = grad if gate is None else grad * gate
        return list(torch.autograd.grad(output, leaves, grad, create_graph=create_graph))
