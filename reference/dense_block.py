"""DenseNet's block: each layer reads the `cat` of the input and of all the layers' results before it."""

import torch
from torch import nn
from torch.nn import functional as F


class Layer(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, 4 * growth, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The weights are kept in float32, and rounded to the input's type for the products."""
        y = F.conv2d(F.relu(self.bn1(x)), self.conv1.weight.to(x.dtype))
        return F.conv2d(F.relu(self.bn2(y)), self.conv2.weight.to(x.dtype), padding=1)


class Model(nn.Module):
    def __init__(self, channels: int, growth: int, depth: int = 6) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(channels + i * growth, growth) for i in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


shape = (64, 64, 56, 56)
growth = 32


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape).to(torch.bfloat16, memory_format=torch.channels_last)]


def get_init_inputs() -> list[object]:
    return [shape[1], growth]
