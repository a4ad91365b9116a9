"""A user's own classes, which the stored pickles name."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x):
        return torch.relu(self.bn(self.conv(x)) + x)


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.silu(super().forward(x))


def network():
    return nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.ReLU(), Block(4), NormAct(4))
