"""Random parameters, buffers and gradients, drawn so that no term of the formulas drops out."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fusedbn._bench.checking.compare import norms_of

# Errors and partial sums can be several times the gradient that they belong to.
_HEADROOM = 16


def random_parameter(parameter: Tensor) -> Tensor:
    """Vectors take both signs and stay clear of zero, where one channel's noise would set every bound."""
    values = parameter.detach()
    if not values.is_floating_point():
        return values
    factor = torch.empty_like(values).uniform_(0.5, 1.5)
    if values.squeeze().dim() > 1:
        return values * factor
    return factor.copysign(torch.randn_like(values))


def random_buffer(name: str, buffer: Tensor) -> Tensor:
    """Running statistics far enough from the batch's that Renorm clips r and d, both ways."""
    if name.endswith("running_mean"):
        return 2 * torch.randn_like(buffer)
    if name.endswith(("running_var", "running_std")):
        spread = torch.linspace(-math.log(8), math.log(8), buffer.numel(), device=buffer.device).exp()
        return spread[torch.randperm(buffer.numel(), device=buffer.device)].view_as(buffer).to(buffer.dtype)
    return buffer


def random_gradient(output: Tensor) -> Tensor:
    """Noise, plus a mean, plus some of the output: with noise alone, BatchNorm's sums hardly reach dx."""
    values = output.detach()
    grad = torch.empty_like(values).normal_(0.5)
    return grad.add_(values, alpha=0.5 / (norms_of(values).rms or 1)).nan_to_num_(0, 0, 0)


def loss_scale(exact: Iterable[Tensor], dtype: torch.dtype) -> float:
    """The power of two for dy that keeps these gradients within float16. An overflow cannot be judged."""
    if dtype != torch.float16:
        return 1.0
    largest = max((norms_of(gradient).largest for gradient in exact), default=0)
    excess = _HEADROOM * largest / torch.finfo(dtype).max
    return 2.0 ** -math.ceil(math.log2(max(excess, 1)))
