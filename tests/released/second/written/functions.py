"""A ModelNew for KernelBench: the constructor of its Model, and a forward of fused calls."""

import torch
from torch import nn
from torch.nn import functional as F
from fusedbn import fused


class ModelNew(nn.Module):

    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3)
        self.up = nn.ConvTranspose2d(channels, channels, 3, 2, 1, output_padding=1, groups=2)
        self.bn, self.middle, self.last = (nn.BatchNorm2d(channels) for _ in range(3))
        self.assumptions = fused.Assumptions(self, "560cc5a141c6")

    def forward(self, x):
        self.assumptions.check(self)
        if self.training:
            fused.require(self.bn.training, "self.bn.training")
        else:
            fused.require(not self.bn.training, "not self.bn.training")
        fused.require(x.dim() == 4, "x.dim() == 4")
        if self.training:
            x = fused.batch_norm(
                x,
                {
                    "running_mean": self.bn.running_mean,
                    "running_var": self.bn.running_var,
                    "weight": self.bn.weight,
                    "bias": self.bn.bias,
                    "training": True,
                    "momentum": 0.3,
                    "eps": 1e-05,
                    "num_batches_tracked": None,
                },
                product=(self.conv.weight, self.conv.bias, (2, 1, 1, 1)),
                activation="tanh",
            )
        else:
            x = fused.batch_norm(
                x,
                {
                    "running_mean": self.bn.running_mean,
                    "running_var": self.bn.running_var,
                    "weight": self.bn.weight,
                    "bias": self.bn.bias,
                    "training": False,
                    "momentum": 0.3,
                    "eps": 1e-05,
                    "num_batches_tracked": None,
                },
                product=(self.conv.weight, self.conv.bias, (2, 1, 1, 1)),
                activation="tanh",
            )
        x = fused.batch_norm(x, self.middle, product=self.up, first_activation="mish")
        x = fused.batch_norm(x, self.last, centers=True)
        return x
