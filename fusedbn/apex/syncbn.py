"""The ten functions of Apex's `syncbn` extension. Like Apex's, they are not differentiable.

Statistics are float32, or float64 for float64 input. In the `_c_last` forms, C is the last dimension.
"""

import torch
from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION, RELU, Activation
from fusedbn._ops.batch_norm_backward import channel_sum_and_dot
from fusedbn._ops.checks import check_input, check_like_input, check_per_channel, real_type
from fusedbn._ops.operands import Operands, tensors_of
from fusedbn._ops.sync_batch_norm import pool_moments, stats_from, steps_for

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
    mean, _, squares = steps_for(x).rank_moments(x)[:-1].chunk(3)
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
    moments = torch.cat([means, torch.zeros_like(means), biased_vars * sizes, sizes], dim=1)
    mean, low, squares, count = pool_moments(moments.where(sizes > 0, 0))
    return (
        _real(mean + low, means),
        _real(squares / (count - 1), means),
        _real((squares / count + eps).rsqrt(), means),
    )


@torch.no_grad()
def _apply(
    x: Tensor,
    z: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    activation: Activation,
) -> Tensor:
    check_input(x)
    check_per_channel(x, mean=mean, inv_std=inv_std, weight=weight, shift=shift)
    tensors = tensors_of(Operands(x, weight, shift, residual=z))
    return steps_for(x).pooled_forward(tensors, *activation, False, None, mean, inv_std, None, 0.0, 0.0, [])[
        0
    ]


def batchnorm_forward(
    x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, shift: Tensor | None
) -> Tensor:
    return _apply(x, None, mean, inv_std, weight, shift, NO_ACTIVATION)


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
    return _apply(_rows(x), added, mean, inv_std, weight, shift, RELU if fuse_relu else NO_ACTIVATION).view(
        x.shape
    )


@torch.no_grad()
def reduce_bn(
    dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """sum_dy, sum_dy_xmu, grad_weight and grad_bias. Without a weight, the last two are empty."""
    check_input(x)
    check_per_channel(x, inv_std=inv_std, weight=weight)
    total, dot = channel_sum_and_dot(dy, x, mean)
    if weight is None:
        return total, dot, total.new_empty(0), total.new_empty(0)
    # A copy: callers all-reduce sum_dy in place, and grad_bias must stay local.
    return total, dot, (dot * inv_std).to(weight.dtype), total.to(weight.dtype, copy=True)


def reduce_bn_c_last(
    dy: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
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
    stats = stats_from(_real(mean, x), torch.zeros_like(mean), _real(inv_std, x), weight, None)
    totals = torch.cat([sum_dy, sum_dy_xmu, counts.sum().double().view(1)])
    return steps_for(x).pooled_input_gradient(tensors_of(Operands(x)), *NO_ACTIVATION, dy, stats, totals)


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
    dx = batchnorm_backward(
        _rows_like("dy", dy, x), _rows(x), mean, inv_std, weight, sum_dy, sum_dy_xmu, counts
    )
    return dx.view(x.shape)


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
