"""A ModelNew for KernelBench: the constructor of its Model, and a forward of fused calls."""

import torch
from torch import nn
from torch.nn import functional as F
from fusedbn import fused


class ModelNew(nn.Module):

    def __init__(self, channels):
        super().__init__()
        self.norms = nn.ModuleList((nn.BatchNorm2d(channels) for _ in range(3)))
        self.excite = nn.Conv2d(channels, channels, 1)
        self.assumptions = fused.Assumptions(self, "4266b9e8a1b1")

    def forward(self, x):
        self.assumptions.check(self)
        fused.require(x.dim() == 4, "x.dim() == 4")
        x1 = x.new_ones((x.size(0), 1, 1, 1))
        x1 = x1.cumsum(0)
        x1 = x1 / 2
        norms = list(self.norms)
        x2 = fused.batch_norm(x, norms[0], activation="silu", defer_for="mean")
        x3 = fused.plane_mean(x2, 4, False)
        x3 = self.excite(x3)
        x3 = x3.sigmoid()
        x2 = fused.gated(x2, x3)
        x2 = fused.batch_norm(x2, norms[1], defer_for="gate")
        x = fused.gated(x2, x1, x)
        x = fused.batch_norm(x, norms[2], activation="hardswish", defer_for="mean")
        x = fused.plane_mean(x, 2, False)
        return x
