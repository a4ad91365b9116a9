"""Sends a call to the kernels, to the portable path, or for an exporter to PyTorch's own operator."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn.extensions.activations import NO_ACTIVATION, ActivationLike, add_and_activate, parse_activation
from fusedbn.extensions.loader import OPS, kernels_serve
from fusedbn.extensions.portable import Operands, Running, normalize_portably
from fusedbn.extensions.tracing import is_exporting


def check_eps(eps: float, training: bool) -> None:
    if eps <= 0:  # which values are refused depends on PyTorch's version, so ask it
        probe = torch.ones(2, 1, device="cpu")
        F.batch_norm(probe, probe[0].clone(), probe[1].clone(), training=training, eps=eps)


def run_batch_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    training: bool,
    eps: float,
    activation: ActivationLike,
) -> Tensor:
    parsed = parse_activation(activation)
    check_eps(eps, training)
    if kernels_serve(input, "batch_norm"):
        return OPS.batch_norm.default(input, residual, weight, bias, *running, training, eps, *parsed)
    if is_exporting() and (running.momentum is not None or running.counter is None):
        # Runtimes and quantisers know this operator, and fold it into the layer before.
        if running.counter is not None:
            running.counter.add_(1)
        momentum = running.momentum or 0.0
        output = F.batch_norm(input, running.mean, running.spread, weight, bias, training, momentum, eps)
        return add_and_activate(output, residual, parsed)
    return normalize_portably(Operands(input, residual, weight, bias), running, training, eps, (), parsed)


def check_limits(rmax: float, dmax: float) -> None:
    if not (rmax >= 1 and dmax >= 0):
        raise ValueError(f"rmax must be at least 1 and dmax at least 0, but they are {rmax} and {dmax}")


def run_batch_renorm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    training: bool,
    eps: float,
    limits: Sequence[float],
    activation: ActivationLike,
) -> Tensor:
    parsed = parse_activation(activation)
    check_eps(eps, training)
    check_limits(limits[0], limits[1])
    if running.mean is None or running.spread is None:
        raise ValueError("Batch Renormalization needs running_mean and running_std, in training too")
    if kernels_serve(input, "batch_renorm"):
        return OPS.batch_renorm.default(
            input, residual, weight, bias, *running, training, eps, limits, *parsed
        )
    return normalize_portably(Operands(input, residual, weight, bias), running, training, eps, limits, parsed)


def run_scaled_batch_norm(operands: Operands, running: Running, training: bool, eps: float) -> Tensor:
    """BatchNorm of `(input + pre_bias) * pre_scale`."""
    check_eps(eps, training)
    input, _, weight, bias, pre_scale, pre_bias = operands
    if kernels_serve(input, "gemm_scale_bn"):
        return OPS.scaled_batch_norm.default(
            input, weight, bias, pre_scale, pre_bias, *running, training, eps
        )
    return normalize_portably(operands, running, training, eps, (), NO_ACTIVATION)
