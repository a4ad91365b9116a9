"""The ten functions of Apex's `syncbn` extension. Like Apex's, they are not differentiable.

Statistics are float32, or float64 for float64 input. In the `_c_last` forms, C is the last dimension.
"""

import torch
from torch import Tensor

from fusedbn._norm import layer_kernels, moments, portable
from fusedbn._norm.backward_alone import channel_sum_and_dot
from fusedbn._norm.store import portable_store_backward
from fusedbn._ops.activations import NO_ACTIVATION, RELU
from fusedbn._ops.checks import check_input, check_like_input, check_per_channel, real_type
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import ONLY_INPUT, Operands, arguments_of
from fusedbn._ops.wide_math import widen
from fusedbn.extensions.loader import OPS

__all__ = [
    "batchnorm_backward",
    "batchnorm_backward_c_last",
    "batchnorm_forward",
    "batchnorm_forward_c_last",
    "reduce_bn",
    "reduce_bn_c_last",
    "relu_bw_c_last",
    "welford_mean_var",
    "welford_mean_var_c_last",
    "welford_parallel",
]

_Sums = tuple[Tensor, Tensor, Tensor, Tensor]


def _rows(x: Tensor) -> Tensor:
    check_input(x)
    return x.flatten(0, -2)


def _rows_like(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    check_like_input(name, tensor, x)
    return _rows(tensor)


def _real(values: Tensor, like: Tensor) -> Tensor:
    return values.to(real_type(like))


@torch.no_grad()
def welford_mean_var(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. Both are zero for an empty batch."""
    check_input(x)
    mean, _, squares = moments(x)[:-1].chunk(3)
    return _real(mean, x), _real(squares / max(x.numel() // x.size(1), 1), x)


def welford_mean_var_c_last(x: Tensor) -> tuple[Tensor, Tensor]:
    return welford_mean_var(_rows(x))


@torch.no_grad()
def welford_parallel(
    means: Tensor, biased_vars: Tensor, counts: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The pooled mean, the unbiased variance, and the inverse deviation of the biased one."""
    if means.dim() != 2 or biased_vars.shape != means.shape or counts.shape != means.shape[:1]:
        raise RuntimeError(
            "means and biased_vars must be (ranks, channels) and counts (ranks,), "
            f"but they are {means.shape}, {biased_vars.shape} and {counts.shape}"
        )
    sizes = counts.double()[:, None]
    rows = torch.cat([means, torch.zeros_like(means), biased_vars * sizes, sizes], dim=1)
    center, low, variance, count = portable.pooled(rows.where(sizes > 0, 0))
    unbiased, invstd = variance * count / (count - 1), (variance + eps).rsqrt()
    return _real(center + low, means), _real(unbiased, means), _real(invstd, means)


@torch.no_grad()
def _apply(operands: Operands, mean: Tensor, inv_std: Tensor) -> Tensor:
    x = operands.input
    check_input(x)
    check_per_channel(x, mean=mean, inv_std=inv_std, weight=operands.weight, shift=operands.bias)
    if kernels_serve(x, layer_kernels):
        return OPS._store_with.default(*arguments_of(operands), mean, inv_std)
    coefficients = portable.coefficients_of(operands, widen(mean, x), 0.0, widen(inv_std, x))
    return portable.add_and_round(portable.apply(widen(x, x), coefficients), operands)


def batchnorm_forward(
    x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, shift: Tensor | None
) -> Tensor:
    return _apply(Operands(x, weight, shift), mean, inv_std)


def batchnorm_forward_c_last(
    x: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    fuse_relu: bool,
) -> Tensor:
    added = None if z is None else _rows_like("z", z, x)
    activation = RELU if fuse_relu else NO_ACTIVATION
    operands = Operands(_rows(x), weight, shift, residual=added, activation=activation)
    return _apply(operands, mean, inv_std).view(x.shape)


@torch.no_grad()
def reduce_bn(dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None) -> _Sums:
    """sum_dy, sum_dy_xmu, grad_weight and grad_bias. Without a weight, the last two are empty."""
    check_input(x)
    check_per_channel(x, inv_std=inv_std, weight=weight)
    total, dot = channel_sum_and_dot(dy, x, mean)
    if weight is None:
        return total, dot, total.new_empty(0), total.new_empty(0)
    # A copy: callers all-reduce sum_dy in place, and grad_bias must stay local.
    return total, dot, (dot * inv_std).to(weight.dtype), total.to(weight.dtype, copy=True)


def reduce_bn_c_last(dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None) -> _Sums:
    return reduce_bn(_rows_like("dy", dy, x), _rows(x), mean, inv_std, weight)


@torch.no_grad()
def batchnorm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    """dx, from the sums of all ranks and each rank's count."""
    check_input(x)
    check_like_input("dy", dy, x)
    check_per_channel(x, mean=mean, inv_std=inv_std, weight=weight, sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu)
    saved = portable.stacked(portable.coefficients_of(Operands(x, weight), mean, 0.0, _real(inv_std, x)))
    totals = torch.cat([sum_dy, sum_dy_xmu, counts.sum().double().view(1)])
    backward = OPS._store_backward.default if kernels_serve(x, layer_kernels) else portable_store_backward
    return backward(*arguments_of(Operands(x)), saved, None, dy, [totals], True, 0.0, ONLY_INPUT)[0]


def batchnorm_backward_c_last(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    rows = _rows_like("dy", dy, x), _rows(x)
    return batchnorm_backward(*rows, mean, inv_std, weight, sum_dy, sum_dy_xmu, counts).view(x.shape)


@torch.no_grad()
def relu_bw_c_last(
    dy: Tensor,
    x: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
) -> Tensor:
    """dy, but zero where bn(x) + z <= 0."""
    check_like_input("dy", dy, x)
    return dy.masked_fill(batchnorm_forward_c_last(x, z, mean, inv_std, weight, shift, False) <= 0, 0)
