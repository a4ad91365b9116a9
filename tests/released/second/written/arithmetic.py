"""A ModelNew for KernelBench: the constructor of its Model, and a forward of fused calls."""

import torch
from torch import nn
from torch.nn import functional as F
from fusedbn import fused


class ModelNew(nn.Module):

    def __init__(self, features):
        super().__init__()
        self.gemm = nn.Linear(16, features)
        self.shift = nn.Parameter(torch.randn(features))
        self.scale = nn.Parameter(torch.randn(features))
        self.bn = nn.BatchNorm1d(features)
        self.divisor = 1.5
        self.assumptions = fused.Assumptions(self, "ac453ee50125")

    def forward(self, x):
        self.assumptions.check(self)
        fused.require(x.dim() == 2, "x.dim() == 2")
        x = fused.batch_norm(
            x,
            self.bn,
            product=self.gemm,
            before=(("sub", self.shift), ("mul", self.scale)),
            after=(("div", self.divisor), ("add", self.shift)),
            activation="gelu + relu",
        )
        return x
