"""MobileNetV2's block: a 1x1 convolution that widens, a depthwise 3x3, a 1x1 that narrows and a shortcut."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.narrow = nn.Conv2d(width, channels, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The weights are kept in float32, and rounded to the input's type for the products."""
        y = F.relu6(self.bn1(F.conv2d(x, self.widen.weight.to(x.dtype))))
        y = F.relu6(self.bn2(F.conv2d(y, self.depthwise.weight.to(x.dtype), padding=1, groups=y.size(1))))
        return self.bn3(F.conv2d(y, self.narrow.weight.to(x.dtype))) + x


shape = (128, 24, 56, 56)
width = 144


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(shape).to(torch.bfloat16, memory_format=torch.channels_last)]


def get_init_inputs() -> list[object]:
    return [shape[1], width]
