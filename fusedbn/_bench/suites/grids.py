"""The grids: fixed lists of cases, each summed up by a geometric mean."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32

from fusedbn._bench.suites.case import Case, Shape, Task
from fusedbn._bench.suites.convolutions import ConvBlock, DepthwiseBlock
from fusedbn._bench.suites.layers import Layer, OneRank
from fusedbn._bench.suites.tasks import BatchRenorm

NCHW, NHWC = False, True
BN = Layer()
RELU = Layer("relu")
LEAKY_RELU = Layer("leaky_relu")
SILU = Layer("silu")
ADD_RELU = Layer("relu", residual=True)
RENORM = BatchRenorm()
CONV_RELU = ConvBlock("relu")
CONV_SILU = ConvBlock("silu")
CONV_ADD_RELU = ConvBlock("relu", residual=True)


class Row(NamedTuple):
    task: Task
    shape: Shape
    dtype: torch.dtype
    channels_last: bool
    origin: str = ""


@dataclass(frozen=True)
class Grid:
    summary: str
    rows: list[Row]
    training: bool = True
    compile_peer: bool = True
    paired: bool = False  # each row is followed by the same at ten times the batch

    def cases(self, name: str, device: torch.device) -> list[Case]:
        cases = []
        for task, shape, dtype, channels_last, origin in self.rows:
            batch, *rest = shape if device.type == "cuda" else _shrunk(shape)
            for factor in (1, 10) if self.paired else (1,):
                case = Case(task, name, (batch * factor, *rest), dtype, device, channels_last, origin=origin)
                cases.append(replace(case, training=self.training, compile_peer=self.compile_peer))
        return cases


def _shrunk(shape: Shape) -> Shape:
    """A shape of the same rank that a CPU handles at once."""
    batch, channels, *plane = shape
    return (min(batch, 4 if plane else 64), min(channels, 24), *(min(length, 7) for length in plane))


_RESIDUAL_SHAPES = [(128, 256, 56, 56), (128, 1024, 14, 14), (128, 2048, 7, 7)]
# The side, channels, window and stride of layers in MobileNetV2 and EfficientNet-B0.
DEPTHWISE_SIZES = [(112, 32, 3, 1), (112, 96, 3, 2), (56, 144, 3, 1), (28, 192, 3, 1), (14, 576, 3, 1)]
DEPTHWISE_SIZES += [(7, 960, 3, 1), (56, 144, 5, 2), (28, 240, 5, 1), (14, 672, 5, 1), (7, 1152, 5, 1)]

GRIDS = {
    "layers": Grid(
        "the BatchNorm layers of ResNet-like networks",
        [
            Row(BN, (2, 256, 32, 32), float32, NCHW),
            Row(BN, (32, 256, 56, 56), float32, NCHW),
            Row(BN, (128, 512, 28, 28), float32, NCHW),
            Row(BN, (128, 2048, 7, 7), float32, NCHW),
            Row(BN, (8, 32, 256, 256), float32, NCHW),
            Row(BN, (128, 1024, 14, 14), float16, NHWC),
            Row(BN, (128, 128, 28, 28), float16, NHWC),
            Row(RELU, (128, 512, 28, 28), bfloat16, NCHW),
            Row(RELU, (128, 64, 112, 112), bfloat16, NHWC),
            Row(RELU, (128, 128, 28, 28), bfloat16, NHWC),
            Row(RELU, (128, 256, 14, 14), bfloat16, NHWC),
            *(Row(ADD_RELU, shape, bfloat16, NHWC) for shape in _RESIDUAL_SHAPES),
        ],
    ),
    "networks": Grid(
        "layers of other networks: odd planes, 3 to 1000 channels, SiLU, 1-D and 3-D",
        [
            Row(SILU, (128, 144, 56, 56), bfloat16, NHWC, "EfficientNet-B0"),
            Row(SILU, (128, 672, 14, 14), bfloat16, NHWC, "EfficientNet-B0"),
            Row(SILU, (64, 816, 19, 19), float16, NCHW, "EfficientNet-B3"),
            Row(SILU, (16, 80, 160, 160), float16, NCHW, "YOLOv8x"),
            Row(SILU, (32, 576, 20, 20), float16, NHWC, "YOLOv8m"),
            Row(RELU, (16, 256, 65, 65), float32, NCHW, "DeepLabV3"),
            Row(ADD_RELU, (8, 18, 129, 257), bfloat16, NHWC, "HRNet-W18"),
            Row(BN, (64, 3, 224, 224), float32, NHWC, "input layer"),
            Row(LEAKY_RELU, (2, 32, 96, 96, 96), float16, NCHW, "3-D U-Net"),
            Row(RELU, (16, 45, 16, 56, 56), bfloat16, NHWC, "R(2+1)D"),
            Row(SILU, (32, 512, 749), bfloat16, NCHW, "Conformer"),
            Row(RELU, (4096, 1000), float32, NCHW, "MLP"),
        ],
    ),
    "conv": Grid(
        "1x1 convolutions that widen, with their BatchNorm; a size ends with the output's channels",
        [
            Row(CONV_ADD_RELU, (256, 64, 56, 56, 256), bfloat16, NHWC),
            Row(CONV_ADD_RELU, (256, 128, 28, 28, 512), bfloat16, NHWC),
            Row(CONV_ADD_RELU, (256, 256, 14, 14, 1024), bfloat16, NHWC),
            Row(CONV_ADD_RELU, (256, 512, 7, 7, 2048), bfloat16, NHWC),
            Row(CONV_RELU, (128, 16, 112, 112, 96), bfloat16, NHWC),
            Row(CONV_RELU, (128, 24, 56, 56, 144), bfloat16, NHWC),
            Row(CONV_RELU, (128, 32, 28, 28, 192), bfloat16, NHWC),
            Row(CONV_RELU, (128, 64, 14, 14, 384), bfloat16, NHWC),
        ],
    ),
    "conv_networks": Grid(
        "1x1 convolutions of other networks: SiLU, Hardswish, float16, odd planes, other widths, stride 2",
        [
            Row(CONV_SILU, (128, 16, 112, 112, 96), bfloat16, NHWC, "EfficientNet-B0"),
            Row(CONV_SILU, (128, 40, 28, 28, 240), bfloat16, NHWC, "EfficientNet-B0"),
            Row(CONV_SILU, (64, 32, 75, 75, 192), float16, NHWC, "EfficientNet-B3"),
            Row(CONV_SILU, (64, 96, 19, 19, 576), float16, NHWC, "EfficientNet-B3"),
            Row(ConvBlock("hardswish"), (256, 40, 28, 28, 240), float16, NHWC, "MobileNetV3"),
            Row(ConvBlock("relu6"), (96, 24, 65, 65, 144), float16, NHWC, "MobileNetV2 in DeepLab"),
            Row(CONV_ADD_RELU, (16, 64, 129, 257, 256), float16, NHWC, "ResNet-50 in DeepLab"),
            Row(CONV_ADD_RELU, (128, 104, 57, 57, 256), bfloat16, NHWC, "Res2Net-50"),
            Row(ConvBlock(None), (256, 64, 56, 56, 256), bfloat16, NHWC, "ResNet-50's shortcut"),
            Row(ConvBlock(None, stride=2), (256, 256, 56, 56, 512), bfloat16, NHWC, "ResNet-50's shortcut"),
        ],
    ),
    "depthwise": Grid(
        "depthwise convolutions of mobile networks, with their BatchNorm",
        [
            Row(DepthwiseBlock(window, stride), (128, channels, side, side), bfloat16, NHWC)
            for side, channels, window, stride in DEPTHWISE_SIZES
        ],
    ),
    "renorm": Grid(
        "Batch Renormalization",
        [Row(RENORM, shape, float32, NCHW) for shape in ((2, 256, 32, 32), (32, 256, 56, 56), (256, 2048))],
    ),
    "eval": Grid(
        "eval forward against an elementwise copy, on 16 MB and more",
        [
            Row(BN, (16, 256, 32, 32), float32, NCHW),
            Row(BN, (128, 2048, 7, 7), float32, NCHW),
            Row(RELU, (128, 128, 28, 28), bfloat16, NHWC),
            Row(SILU, (16, 80, 160, 160), float16, NCHW),
            Row(ADD_RELU, (128, 256, 56, 56), bfloat16, NHWC),
        ],
        training=False,
    ),
    "scaling": Grid(
        "time and memory at ten times the batch",
        [
            Row(BN, (32, 256, 56, 56), float32, NCHW),
            Row(ADD_RELU, (128, 1024, 14, 14), bfloat16, NHWC),
        ],
        compile_peer=False,
        paired=True,
    ),
    "sync": Grid(
        "one rank of SyncBatchNorm without the collectives; eager is torch.nn.SyncBatchNorm's kernels",
        [Row(OneRank(), shape, bfloat16, NHWC) for shape in _RESIDUAL_SHAPES],
        compile_peer=False,
    ),
}
