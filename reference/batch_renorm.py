"""Batch Renormalization (Ioffe, 2017) over dimension 1 of an input of two or more dimensions."""

import torch
from torch import nn


class Model(nn.Module):
    running_mean: torch.Tensor
    running_std: torch.Tensor
    num_batches_tracked: torch.Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.01,
        affine: bool = True,
        rmax: float = 3.0,
        dmax: float = 5.0,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.momentum = momentum
        self.rmax = rmax
        self.dmax = dmax
        self.weight = nn.Parameter(torch.ones(num_features)) if affine else None
        self.bias = nn.Parameter(torch.zeros(num_features)) if affine else None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_std", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Like BatchNorm, 16-bit input is normalised in float32.
        values = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.training:
            variance, mean = torch.var_mean(values, [0, *range(2, x.dim())], correction=0)
            std = torch.sqrt(variance + self.eps)
            with torch.no_grad():
                r = torch.clamp(std / self.running_std, 1 / self.rmax, self.rmax)
                d = torch.clamp((mean - self.running_mean) / self.running_std, -self.dmax, self.dmax)
                self.running_mean.add_(mean - self.running_mean, alpha=self.momentum)
                self.running_std.add_(std - self.running_std, alpha=self.momentum)
                self.num_batches_tracked.add_(1)
            scale, shift = r / std, d
        else:
            mean = self.running_mean
            scale, shift = 1 / self.running_std, torch.zeros_like(mean)
        if self.weight is not None and self.bias is not None:
            scale, shift = self.weight * scale, self.weight * shift + self.bias
        per_channel = [-1] + [1] * (x.dim() - 2)
        y = (values - mean.view(per_channel)) * scale.view(per_channel) + shift.view(per_channel)
        return y.to(x.dtype)


shape = (32, 256, 56, 56)


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape)]


def get_init_inputs() -> list[object]:
    return [shape[1]]
