"""A GEMM, then the Linear's bias, the scale and BatchNorm in one kernel each way."""

import torch
from torch import Tensor, nn

from fusedbn._batch_norm import BatchNorm1d, running_state
from fusedbn._normalize import run_scaled_batch_norm
from fusedbn.extensions.linear import linear
from fusedbn.extensions.portable import Operands


class ModelNew(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        scale_shape: tuple[int, ...],
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        self.gemm = nn.Linear(in_features, out_features)
        self.scale = nn.Parameter(torch.randn(scale_shape))
        self.bn = BatchNorm1d(out_features, eps=eps, momentum=momentum)

    def forward(self, x: Tensor) -> Tensor:
        gemm, bn = self.gemm, self.bn
        scale: Tensor = self.scale
        if x.dim() != 2 or scale.dim() > 2 or scale.shape[:-1].numel() != 1:
            # Here the bias or the scale varies within one of BatchNorm's channels, so neither folds into it.
            return bn(gemm(x) * scale)
        if scale.shape != (gemm.out_features,):
            scale = scale.reshape(-1).expand(gemm.out_features)
        product = linear(x, gemm.weight)
        if product.dtype != scale.dtype:  # under autocast, the reference's multiplication promotes it
            product = product.to(torch.promote_types(product.dtype, scale.dtype))
        running, training = running_state(bn)
        operands = Operands(product, None, bn.weight, bn.bias, scale, gemm.bias)
        return run_scaled_batch_norm(operands, running, training, bn.eps)
