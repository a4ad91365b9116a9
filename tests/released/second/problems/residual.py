"""The start of a ResNet, and a transition of a DenseNet."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, channels, projects):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(channels)
        self.shortcut = nn.BatchNorm2d(channels) if projects else nn.Identity()
        self.act = nn.ReLU() if projects else nn.LeakyReLU(0.2)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)) + self.shortcut(x))


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 3, padding=1)
        self.bn = nn.BatchNorm2d(channels)
        self.blocks = nn.Sequential(Block(channels, True), Block(channels, False))
        self.last = nn.BatchNorm2d(channels, momentum=None)

    def forward(self, x):
        x = F.max_pool2d(self.bn(self.conv(x)).relu(), 3, 2, 1)
        return F.avg_pool2d(self.last(self.blocks(x)).relu(), 2)


def get_inputs():
    return [torch.rand(3, 3, 8, 12).to(memory_format=torch.channels_last)]


def get_init_inputs():
    return [8]
