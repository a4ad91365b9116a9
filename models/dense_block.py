"""DenseNet's block. No layer's `cat` is stored, nor its normalised form: the 1x1 reads the parts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedbn import fused


class Layer(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, 4 * growth, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)

    def forward(self, parts: list[Any], dtype: torch.dtype) -> Tensor:
        y = fused.batch_norm(fused.joined(parts), self.bn1, activation="relu", defer_for="convolution")
        conv1 = self.conv1.weight.to(dtype), None, (1, 0, 1, 1)  # stride, padding, dilation and groups
        y = fused.batch_norm(y, self.bn2, product=conv1, activation="relu")
        return F.conv2d(y, self.conv2.weight.to(dtype), padding=1)


class ModelNew(nn.Module):
    def __init__(self, channels: int, growth: int, depth: int = 6) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(channels + i * growth, growth) for i in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        features, parts = [x.clone()], []  # Backward keeps the parts, and the caller may change x before it.
        for place, layer in enumerate(self.layers):
            parts.append(fused.part(features[-1], readers=len(self.layers) - place))
            features.append(layer(parts, x.dtype))
        return torch.cat(features, 1)
