"""Takes the variance as E[x²] - E[x]²."""

import torch

from fusedbn.reference.batch_norm import Model


class ModelNew(Model):
    def forward(self, x):
        bn = self.bn
        if not self.training:
            return bn(x)
        with torch.no_grad():
            bn(x)  # updates the buffers
        mean = x.mean((0, 2, 3), keepdim=True)
        variance = ((x * x).mean((0, 2, 3), keepdim=True) - mean * mean).clamp_min(0)
        return (x - mean) * torch.rsqrt(variance + bn.eps) * bn.weight.view(-1, 1, 1) + bn.bias.view(-1, 1, 1)
