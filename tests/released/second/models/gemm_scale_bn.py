"""A GEMM, then the Linear's bias, the scale and BatchNorm in one kernel each way."""

import torch
from torch import Tensor, nn

from fusedbn.functional import layer_arguments, linear_batch_norm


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
        self.bn = nn.BatchNorm1d(out_features, eps=eps, momentum=momentum)

    def forward(self, x: Tensor) -> Tensor:
        gemm = self.gemm
        return linear_batch_norm(x, gemm.weight, gemm.bias, scale=self.scale, **layer_arguments(self.bn))
