"""A convolution with its BatchNorm: the tasks, and the blocks that the grids time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusedbn._bench.suites.case import Case, Data, Floor, Shape, Task
from fusedbn.functional import conv_batch_norm, layer_arguments

_ACTIVATION_NAMES = {"relu": "ReLU", "relu6": "ReLU6", "silu": "SiLU", "hardswish": "Hardswish"}


def moderate_mean(dtype: torch.dtype) -> float:
    """A product is rounded before it is normalised: with a larger mean, only noise would be compared."""
    return min(100.0, 1 / (32 * torch.finfo(dtype).eps))


def _moderate(case: Case, data: Data) -> Tensor:
    if data is Data.LARGE_MEAN:
        return case.random(Data.VARIED).add_(moderate_mean(case.dtype))
    return case.random(data)


class Convolution(Task):
    """A size is the input's shape, then the output's channels."""

    tiny = (4, 16, 9, 9, 48)
    dimensions = (5,)
    dtype = torch.bfloat16
    channels_last = True
    has_matrix_product = True
    extensions: tuple[str, ...] = ("batch_norm", "conv1x1")
    residual = False
    stride = 1

    def init_inputs(self, case: Case) -> list[Any]:
        return [case.shape[1], case.shape[4]]

    def output_shape(self, shape: Shape) -> Shape:
        batch, _, height, width, outputs = shape
        return (batch, outputs, -(-height // self.stride), -(-width // self.stride))

    def inputs(self, case: Case, data: Data) -> list[Any]:
        x = _moderate(replace(case, shape=case.shape[:4]), data)
        plain = Data.VARIED if data is Data.LARGE_MEAN else data
        return [x, replace(case, shape=self.output_shape(case.shape)).random(plain)] if self.residual else [x]

    def floor(self, case: Case) -> Floor | None:
        """Each tensor is read or written once in each direction."""
        shape = self.output_shape(case.shape)

        def move_bytes(inputs: Any, grads: Any) -> object:
            x, *residual = inputs
            moved = [x.amax(), residual[0].neg() if residual else x.new_zeros(shape)]
            return [*moved, x.neg(), grads[0].neg() if residual else grads[0].amax()] if grads else moved

        return move_bytes

    def live_elements(self, case: Case) -> int:
        batch, inputs, height, width, outputs = case.shape
        return batch * height * width * (3 * inputs + (8 if self.residual else 6) * outputs)

    def values_per_channel(self, shape: Shape) -> int:
        batch, _, height, width = self.output_shape(shape)
        return batch * height * width


class ConvBnAddRelu(Convolution):
    name = "conv_bn_add_relu"
    summary = "relu(bn(conv1x1(x)) + residual); a size is the input's, then the output's channels"
    sizes: ClassVar[Mapping[str, Shape]] = {
        "default": (256, 64, 56, 56, 256),
        "small": (32, 128, 28, 28, 512),
    }
    residual = True


class ConvBnSilu(Convolution):
    name = "conv_bn_silu"
    summary = "silu(bn(conv1x1(x))); a size is the input's, then the output's channels"
    sizes: ClassVar[Mapping[str, Shape]] = {
        "default": (128, 24, 56, 56, 144),
        "small": (128, 40, 28, 28, 240),
    }


class InvertedResidual(Convolution):
    name = "inverted_residual"
    summary = "MobileNetV2's block; a size is the input's, then the channels that it is widened to"
    sizes: ClassVar[Mapping[str, Shape]] = {
        "default": (128, 24, 56, 56, 144),
        "small": (128, 96, 14, 14, 576),
    }
    extensions: tuple[str, ...] = ("batch_norm", "conv1x1", "depthwise", "stored1x1")

    def floor(self, case: Case) -> Floor | None:
        """Its wide tensors are all inside it, so a copy of its input would say nothing."""
        return None

    def live_elements(self, case: Case) -> int:
        return 2 * super().live_elements(case)


class DenseBlock(InvertedResidual):
    name = "dense_block"
    summary = "six layers of a DenseNet; a size is the input's, then the channels that each layer adds"
    sizes: ClassVar[Mapping[str, Shape]] = {"default": (64, 64, 56, 56, 32), "small": (64, 128, 28, 28, 32)}
    tiny = (2, 16, 5, 5, 8)
    extensions = ("batch_norm", "cat", "conv1x1", "gate", "stored1x1")

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], shape[1] + 6 * shape[4], *shape[2:4]

    def live_elements(self, case: Case) -> int:
        return 24 * math.prod(self.output_shape(case.shape))


class DepthwiseBlock(Task):
    """Float32 parameters under autocast, as in training code."""

    autocast = has_matrix_product = True
    extensions = ("batch_norm", "depthwise")
    live_tensors = 8

    def __init__(self, window: int, stride: int) -> None:
        self.window, self.stride = window, stride
        self.name = f"Depthwise{window}x{window}{f'/{stride}' if stride > 1 else ''}+BN+ReLU6"

    def _conv(self, case: Case) -> nn.Conv2d:
        size, padding = case.shape[1], self.window // 2
        return nn.Conv2d(size, size, self.window, self.stride, padding, groups=size, bias=False)

    def reference(self, case: Case) -> nn.Module:
        return _StockBlock(self._conv(case), "relu6")

    def ours(self, case: Case) -> nn.Module:
        return _FusedBlock(self._conv(case), "relu6")

    def inputs(self, case: Case, data: Data) -> list[Any]:
        return [_moderate(case, data)]

    def floor(self, case: Case) -> Floor | None:
        return super().floor(case) if self.stride == 1 else None


class ConvBlock(Convolution):
    """Float32 parameters under autocast, as in training code."""

    autocast = True

    def __init__(self, activation: str | None, residual: bool = False, stride: int = 1) -> None:
        self.activation, self.residual, self.stride = activation, residual, stride
        after = "+add" * residual + (f"+{_ACTIVATION_NAMES[activation]}" if activation else "")
        self.name = f"Conv{f'/{stride}' if stride > 1 else ''}+BN{after}"

    def _conv(self, case: Case) -> nn.Conv2d:
        return nn.Conv2d(case.shape[1], case.shape[4], 1, self.stride, bias=False)

    def reference(self, case: Case) -> nn.Module:
        return _StockBlock(self._conv(case), self.activation)

    def ours(self, case: Case) -> nn.Module:
        return _FusedBlock(self._conv(case), self.activation)


class _StockBlock(nn.Module):
    def __init__(self, conv: nn.Conv2d, activation: str | None) -> None:
        super().__init__()
        self.conv = conv
        self.bn = nn.BatchNorm2d(conv.out_channels)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.bn(self.conv(x))
        y = y if residual is None else y + residual
        return getattr(nn.functional, self.activation)(y) if self.activation else y


class _FusedBlock(_StockBlock):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return conv_batch_norm(
            x,
            self.conv.weight,
            None,
            **layer_arguments(self.bn),
            stride=self.conv.stride,
            padding=self.conv.padding,
            groups=self.conv.groups,
            residual=residual,
            activation=self.activation,
        )
