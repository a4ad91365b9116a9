"""The backward step of training-mode BatchNorm, from its saved statistics."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(
        self,
        grad_out: torch.Tensor,
        x: torch.Tensor,
        weight: torch.Tensor,
        mean: torch.Tensor,
        invstd: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns dx, dweight and dbias. eps has no effect here: it is already inside invstd."""
        return torch.ops.aten.native_batch_norm_backward(
            grad_out, x, weight, None, None, mean, invstd, True, 1e-5, [True, True, True]
        )


shape = (32, 256, 56, 56)


def get_inputs() -> list[torch.Tensor]:
    x = torch.rand(shape)
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    return [torch.randn(shape), x, torch.randn(shape[1]), mean, torch.rsqrt(variance + 1e-5)]


def get_init_inputs() -> list[object]:
    return []
