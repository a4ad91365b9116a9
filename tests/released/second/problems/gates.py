"""Squeeze-excite, a gate for each sample, and a head that takes each plane's mean."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(3))
        self.excite = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        keep = x.new_ones((x.size(0), 1, 1, 1)).cumsum(0) / 2
        y = F.silu(self.norms[0](x))
        y = y * self.excite(y.mean((2, 3), True)).sigmoid()
        y = self.norms[1](y) * keep + x
        return F.hardswish(self.norms[2](y)).mean((2, 3))


def get_inputs():
    return [torch.rand(3, 8, 5, 7).to(memory_format=torch.channels_last)]


def get_init_inputs():
    return [8]
