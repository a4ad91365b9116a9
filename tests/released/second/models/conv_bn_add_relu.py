"""A 1x1 convolution, BatchNorm, a residual add and ReLU. The convolution's output is never stored."""

from torch import Tensor, nn

from fusedbn.functional import conv_batch_norm, layer_arguments


class ModelNew(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.bn = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weight = self.conv.weight.to(x.dtype)
        return conv_batch_norm(
            x, weight, None, **layer_arguments(self.bn), residual=residual, activation="relu"
        )
