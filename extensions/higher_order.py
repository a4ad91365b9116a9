"""The backward of the kernels' forward in differentiable ATen operations, for `create_graph=True`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedbn.extensions.activations import NO_ACTIVATION, Activation
from fusedbn.extensions.fakes import STATS_ROWS
from fusedbn.extensions.portable import Operands, finish_output, per_channel, standardize, standardize_with
from fusedbn.extensions.sources import NAMESPACE


def _replay(operands: Operands, stats: Tensor, training: bool, eps: float, activation: Activation) -> Tensor:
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
    return finish_output(z, operands, activation)


def _differentiable_backward(
    grad: Tensor,
    tensors: Sequence[Tensor | None],
    stats: Tensor,
    gate: Tensor | None,
    training: bool,
    eps: float,
    activation: int,
    parameter: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """`gate` is the derivative of a ReLU whose residual was not kept."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a residual which the input was computed from gets only its direct gradient.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        input, residual, weight, bias, pre_scale, pre_bias = aliases
        assert input is not None
        # Where forward did not keep them, their values do not matter to any gradient.
        if wanted[1] and residual is None:
            residual = torch.zeros_like(input, requires_grad=True)
        if wanted[3] and bias is None:
            bias = stats.new_zeros(input.size(1), requires_grad=True)
        operands = Operands(input, residual, weight, bias, pre_scale, pre_bias)
        output = _replay(
            operands, stats, training, eps, (activation, parameter) if gate is None else NO_ACTIVATION
        )
        grad = grad if gate is None else grad * gate
        leaves = [
            tensor for tensor, want in zip(operands, wanted, strict=True) if want and tensor is not None
        ]
        return list(torch.autograd.grad(output, leaves, grad, create_graph=create_graph))


def register_differentiable_backward() -> torch.library.Library:
    library = torch.library.Library(NAMESPACE, "IMPL")
    library.impl("_differentiable_backward", _differentiable_backward, "CompositeImplicitAutograd")
    return library
