"""A Linear, with arithmetic on both sides of its norm."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gemm = nn.Linear(16, features)
        self.shift = nn.Parameter(torch.randn(features))
        self.scale = nn.Parameter(torch.randn(features))
        self.bn = nn.BatchNorm1d(features)
        self.divisor = 1.5

    def forward(self, x):
        x = self.bn((self.gemm(x) - self.shift) * self.scale)
        return F.gelu(x / self.divisor + self.shift).relu()


def get_inputs():
    return [torch.rand(33, 16)]


def get_init_inputs():
    return [8]
