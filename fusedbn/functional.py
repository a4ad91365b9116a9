"""The layers as functions, BatchNorm's backward on its own, and compensated per-channel sums."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from fusedbn._normalize import run_batch_norm, run_batch_renorm
from fusedbn._reductions import batch_norm_backward, channel_dot, channel_sum, channel_sum_and_dot
from fusedbn.extensions.activations import ActivationLike
from fusedbn.extensions.portable import Running

__all__ = [
    "batch_norm",
    "batch_norm_backward",
    "batch_renorm",
    "channel_dot",
    "channel_sum",
    "channel_sum_and_dot",
]


def _running(mean: Tensor | None, spread: Tensor | None, momentum: float) -> Running:
    if momentum is None:
        raise TypeError("momentum must be a number: the cumulative average needs a layer's counter")
    return Running(mean, spread, None, momentum)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
) -> Tensor:
    """`activation(batch_norm(input, ...) + residual)`, with the arguments of PyTorch's function."""
    tensors = (input, running_mean, running_var, weight, bias)
    if has_torch_function_variadic(*tensors, residual):
        arguments = (*tensors, training, momentum, eps)
        return handle_torch_function(
            batch_norm, (*tensors, residual), *arguments, residual=residual, activation=activation
        )
    running = _running(running_mean, running_var, momentum)
    return run_batch_norm(input, residual, weight, bias, running, training, eps, activation)


def batch_renorm(
    input: Tensor,
    running_mean: Tensor,
    running_std: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.01,
    eps: float = 1e-5,
    rmax: float = 3.0,
    dmax: float = 5.0,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
) -> Tensor:
    """`activation(batch_renorm(input, ...) + residual)`. `running_std` has eps inside it."""
    tensors = (input, running_mean, running_std, weight, bias)
    if has_torch_function_variadic(*tensors, residual):
        arguments = (*tensors, training, momentum, eps, rmax, dmax)
        return handle_torch_function(
            batch_renorm, (*tensors, residual), *arguments, residual=residual, activation=activation
        )
    running = _running(running_mean, running_std, momentum)
    return run_batch_renorm(input, residual, weight, bias, running, training, eps, [rmax, dmax], activation)
