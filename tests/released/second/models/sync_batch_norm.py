"""BatchNorm across ranks, with the residual add and ReLU fused."""

from torch import Tensor, nn

from fusedbn import SyncBatchNorm


class ModelNew(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = SyncBatchNorm(num_features)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.bn(x, residual, "relu")
