"""BatchNorm over all ranks of the default process group, the residual add and ReLU."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = nn.SyncBatchNorm(num_features)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.bn(x) + residual)


shape = (128, 1024, 14, 14)


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape).to(torch.bfloat16, memory_format=torch.channels_last) for _ in range(2)]


def get_init_inputs() -> list[object]:
    return [shape[1]]
