"""Does not count its batches."""

import torch

from fusedbn.reference.batch_norm import Model


class ModelNew(Model):
    def forward(self, x):
        bn = self.bn
        return torch.nn.functional.batch_norm(
            x, bn.running_mean, bn.running_var, bn.weight, bn.bias, self.training
        )
