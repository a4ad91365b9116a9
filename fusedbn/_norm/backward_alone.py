"""BatchNorm's backward on its own, and the compensated per-channel sums that it is made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.checks import check_input, check_like_input, check_per_channel, needs_gradient, real_type
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.fakes import dense_like, new_real
from fusedbn._ops.operands import in_places
from fusedbn._ops.wide_math import batch_dims, input_gradient, like_input, per_channel, widen
from fusedbn.extensions.loader import OPS


def _kernels_serve_without_autograd(input: Tensor, *others: Tensor | None) -> bool:
    """These kernels have no derivative, so a call that needs one takes the portable path."""
    return not needs_gradient(input, *others) and kernels_serve(input, backward_kernels)


def _sum_channels(terms: Tensor, input: Tensor) -> Tensor:
    dims = batch_dims(input)
    if input.dtype != torch.float64 or input.numel() == 0:
        return terms.sum(dims)
    # No wider type exists. Rounded to a common grid, the terms add exactly; what is left of them is tiny.
    bound = terms.detach().abs().sum(dims, keepdim=True)
    grid = torch.exp2(bound.log2().ceil() + 2)
    coarse = ((terms.detach() + grid) - grid).nan_to_num(0.0, 0.0, 0.0)
    return coarse.sum(dims) + (terms - coarse).sum(dims)


def wide_sums(dy: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Σ dy and Σ dy (x - mean) in ATen operations, not yet rounded."""
    grad = widen(dy.to(x.dtype), x)
    return _sum_channels(grad, x), _sum_channels(grad * (widen(x, x) - per_channel(mean, x)), x)


def channel_sum_and_dot(dy: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Σ dy and Σ dy (x - mean) for each channel (dimension 1), in float32 or for float64 in float64."""
    if _kernels_serve_without_autograd(x, dy, mean):
        return OPS.channel_sums.default(x, dy, mean)
    check_input(x)
    check_like_input("dy", dy, x)
    check_per_channel(x, mean=mean)
    total, dot = wide_sums(dy, x, mean)
    return total.to(real_type(x)), dot.to(real_type(x))


def channel_dot(dy: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Σ dy (x - mean) for each channel (dimension 1), in float32 or for float64 in float64."""
    return channel_sum_and_dot(dy, x, mean)[1]


def channel_sum(x: Tensor) -> Tensor:
    """Σ x for each channel (dimension 1), in float32 or for float64 in float64."""
    if _kernels_serve_without_autograd(x):
        return OPS.channel_sums.default(x, x, None)[0]
    check_input(x)
    return _sum_channels(widen(x, x), x).to(real_type(x))


def _backward_portably(
    dy: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, spread: Tensor, train: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    invstd = widen(spread, x) if train else (widen(spread, x) + eps).rsqrt()
    scale = invstd if weight is None else invstd * weight
    total, dot = wide_sums(dy, x, mean)
    if train:
        count = max(x.numel() // max(x.size(1), 1), 1)
        centered = widen(x, x) - per_channel(mean, x)
        dx = input_gradient(dy, x, centered, invstd, scale, total / count, dot / count)
    else:
        dx = like_input(widen(dy, x) * per_channel(scale, x), x)
    dtype = real_type(x) if weight is None else weight.dtype
    return dx, (dot * invstd).to(dtype), total.to(dtype)


def batch_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """(dx, dweight, dbias) as `aten.native_batch_norm_backward` gives them, with None where masked."""
    names = ("save_mean", "save_invstd") if train else ("running_mean", "running_var")
    mean, spread = (save_mean, save_invstd) if train else (running_mean, running_var)
    if mean is None or spread is None:
        raise RuntimeError(f"{names[0]} and {names[1]} must be defined when train is {train}")
    if len(output_mask) != 3:
        raise ValueError(f"output_mask must hold 3 flags, not {len(output_mask)}")
    arguments = grad_out, input, weight, mean, spread, train, eps
    if _kernels_serve_without_autograd(input, grad_out, weight, mean, spread):
        found = OPS.batch_norm_backward.default(*arguments, output_mask)
    else:
        check_input(input)
        check_like_input("grad_out", grad_out, input)
        check_per_channel(input, **{"weight": weight, names[0]: mean, names[1]: spread})
        found = [t for t, want in zip(_backward_portably(*arguments), output_mask, strict=True) if want]
    dx, dweight, dbias = in_places(found, output_mask)
    return dx, dweight, dbias


def _fake_backward(_grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any) -> list[Tensor]:
    like = new_real(input, input.size(1)) if weight is None else weight
    results = (dense_like(input), like.new_empty(like.shape), like.new_empty(like.shape))
    return [result for result, want in zip(results, rest[-1], strict=True) if want]


def _fake_channel_sums(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return new_real(grad, grad.size(1)), new_real(grad, grad.size(1))


_FAKES: Any = {"batch_norm_backward": _fake_backward, "channel_sums": _fake_channel_sums}
backward_kernels = lazy_extension("bn_backward", _FAKES)
