"""Multiplies in TF32: by the setting on a GPU, and by rounding the operands on a CPU."""

import torch

from fusedbn.reference.gemm_scale_bn import Model


class ModelNew(Model):
    def forward(self, x):
        if not x.is_cuda:
            product = torch.nn.functional.linear(to_tf32(x), to_tf32(self.gemm.weight), self.gemm.bias)
            return self.bn(product * self.scale)
        torch.backends.cuda.matmul.allow_tf32 = True
        output = super().forward(x)
        torch.backends.cuda.matmul.allow_tf32 = False
        return output


def to_tf32(x):
    bits = x.detach().view(torch.int32)
    return x + (((bits + 0x1000) & ~0x1FFF).view(torch.float32) - x.detach())
