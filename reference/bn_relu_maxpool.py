"""The end of a ResNet's stem: BatchNorm, ReLU and max-pooling."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(num_features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.max_pool2d(torch.relu(self.bn(x)), 3, 2, 1)


shape = (256, 64, 112, 112)


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape).to(torch.bfloat16, memory_format=torch.channels_last)]


def get_init_inputs() -> list[object]:
    return [shape[1]]
