"""BatchNorm2d (KernelBench level 1, problem 33)."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(num_features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.bn(x)


shape = (128, 512, 28, 28)


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape)]


def get_init_inputs() -> list[object]:
    return [shape[1]]
