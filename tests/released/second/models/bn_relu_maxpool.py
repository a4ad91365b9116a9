"""BatchNorm2d, ReLU and max-pooling. The normalised tensor is never stored."""

from torch import Tensor, nn

from fusedbn.functional import batch_norm_max_pool2d, layer_arguments


class ModelNew(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(num_features)

    def forward(self, x: Tensor) -> Tensor:
        return batch_norm_max_pool2d(
            x, **layer_arguments(self.bn), activation="relu", kernel_size=3, stride=2, padding=1
        )
