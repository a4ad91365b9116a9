"""The start of an inverted residual block: a 1x1 convolution that widens, BatchNorm and SiLU."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(out_channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The weight is kept in float32, and rounded to the input's type for the product."""
        return F.silu(self.bn(F.conv2d(x, self.conv.weight.to(x.dtype))))


shape = (128, 24, 56, 56)
out_channels = 144


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape).to(torch.bfloat16, memory_format=torch.channels_last)]


def get_init_inputs() -> list[object]:
    return [shape[1], out_channels]
