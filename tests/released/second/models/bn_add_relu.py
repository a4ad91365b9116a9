"""BatchNorm2d, a residual add and ReLU, in one kernel each way."""

from torch import Tensor, nn

from fusedbn import BatchNorm2d


class ModelNew(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = BatchNorm2d(num_features)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.bn(x, residual, "relu")
