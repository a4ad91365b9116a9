"""A ModelNew for KernelBench: the constructor of its Model, and a forward of fused calls."""

import torch
from torch import nn
from torch.nn import functional as F
from fusedbn import fused


class Block(nn.Module):

    def __init__(self, channels, projects):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(channels)
        self.shortcut = nn.BatchNorm2d(channels) if projects else nn.Identity()
        self.act = nn.ReLU() if projects else nn.LeakyReLU(0.2)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)) + self.shortcut(x))


class ModelNew(nn.Module):

    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 3, padding=1)
        self.bn = nn.BatchNorm2d(channels)
        self.blocks = nn.Sequential(Block(channels, True), Block(channels, False))
        self.last = nn.BatchNorm2d(channels, momentum=None)
        self.assumptions = fused.Assumptions(self, "40597e4a4a1d", {"blocks.1.act": {"negative_slope": 0.2}})

    def forward(self, x):
        self.assumptions.check(self)
        fused.require(x.dim() == 4, "x.dim() == 4")
        x, x1 = fused.batch_norm(
            x, self.bn, product=self.conv, activation="relu", max_pool=(3, 2, 1, 1, False), twice=True
        )
        blocks = list(self.blocks)
        blocks_0 = blocks[0]
        x = fused.batch_norm(x, blocks_0.shortcut, defer_for="residual")
        x1, x = fused.batch_norm(
            x1, blocks_0.bn, product=blocks_0.conv, residual=x, activation="relu", twice=True
        )
        blocks_1 = blocks[1]
        x1 = fused.batch_norm(
            x1, blocks_1.bn, product=blocks_1.conv, residual=x, activation=("leaky_relu", 0.2)
        )
        x1 = fused.batch_norm(x1, self.last, activation="relu", average_pool=(2, 2))
        return x1
