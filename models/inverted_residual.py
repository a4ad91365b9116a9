"""MobileNetV2's block. Each BatchNorm takes its statistics inside the kernel of the convolution before it."""

from typing import Any

from torch import Tensor, nn

from fusedbn.functional import conv_batch_norm, layer_arguments


def _unit(x: Tensor, conv: nn.Conv2d, bn: nn.BatchNorm2d, **rest: Any) -> Tensor:
    weight = conv.weight.to(x.dtype)
    return conv_batch_norm(
        x, weight, None, **layer_arguments(bn), padding=conv.padding, groups=conv.groups, **rest
    )


class ModelNew(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.narrow = nn.Conv2d(width, channels, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        y = _unit(x, self.widen, self.bn1, activation="relu6")
        y = _unit(y, self.depthwise, self.bn2, activation="relu6")
        return _unit(y, self.narrow, self.bn3, residual=x)
