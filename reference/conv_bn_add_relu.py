"""The end of a bottleneck block: a 1x1 convolution, BatchNorm, the residual add and ReLU."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(out_channels)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """The weight is kept in float32, and rounded to the input's type for the product."""
        return torch.relu(self.bn(F.conv2d(x, self.conv.weight.to(x.dtype))) + residual)


batch_size = 256
in_channels = 64
out_channels = 256
side = 56


def get_inputs() -> list[torch.Tensor]:
    return [
        torch.rand(batch_size, channels, side, side).to(torch.bfloat16, memory_format=torch.channels_last)
        for channels in (in_channels, out_channels)
    ]


def get_init_inputs() -> list[object]:
    return [in_channels, out_channels]
