"""Normalises with the unbiased variance."""

import torch

from fusedbn.reference.batch_norm import Model


class ModelNew(Model):
    def forward(self, x):
        bn = self.bn
        if not self.training:
            return bn(x)
        with torch.no_grad():
            bn(x)  # updates the buffers
        variance, mean = torch.var_mean(x, (0, 2, 3), keepdim=True)
        return (x - mean) * torch.rsqrt(variance + bn.eps) * bn.weight.view(-1, 1, 1) + bn.bias.view(-1, 1, 1)
