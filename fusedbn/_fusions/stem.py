"""A network's first convolution has too few channels for tensor cores. These are the same sums with more.

The input and the weight are rearranged. Their extra elements are zeros, and autograd does the rest.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._fusions import conv1x1
from fusedbn._fusions.product import Convolution, Produced
from fusedbn._norm import Operands, Source
from fusedbn._ops.checks import per_dimension, smaller
from fusedbn._ops.operands import replaced
from fusedbn._torch import suggest_memory_format

# Rearranging takes a few launches, which a smaller result does not pay for.
FEWEST_ROWS = 200_000
MOST_CHANNELS = 4
_MOST_IN_A_PATCH = 32


def produce(convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    input, (weight, geometry, shape, dtype) = operands.input, convolution
    if (
        weight.dim() != 4
        or weight.size(1) > MOST_CHANNELS
        or geometry.groups != 1
        or isinstance(geometry.padding, str)
        or max(per_dimension(geometry.dilation)) > 1
        or suggest_memory_format(input) != torch.channels_last
        or not conv1x1.has_tensor_cores_for(input, dtype)
    ):
        return None
    strides, paddings = (per_dimension(setting, 2) for setting in geometry[:2])
    reads_pixels = all(paddings[i] < weight.size(2 + i) for i in range(2))  # in every window
    stem, rows = Stem(input, weight, strides, paddings, shape, dtype), shape[0] * shape[2] * shape[3]
    if not reads_pixels or rows < FEWEST_ROWS:
        return None
    if stem.suits_patches() and conv1x1.kernels_take(operands, source, rows, shape[1]):
        patches, flat = stem.as_patches()
        return conv1x1.with_projection(replaced(operands, input=patches), flat, dtype), source
    # A zero weight spreads a NaN to more positions. In training its whole channel is NaN either way.
    if source.training and stem.suits_blocks():
        return replaced(operands, input=F.conv2d(*stem.as_blocks())), source
    return None


class Stem(NamedTuple):
    """A 2-D convolution of one group and no dilation, in 16 bits, channels-last, of few channels."""

    input: Tensor
    weight: Tensor
    strides: list[int]
    paddings: list[int]
    shape: list[int]  # of the result
    dtype: torch.dtype

    def suits_patches(self) -> bool:
        """They must be no larger than the result. Their gradient would cost more than they save."""
        wants_gradient = self.input.requires_grad and torch.is_grad_enabled()
        return self._patch_size() <= min(_MOST_IN_A_PATCH, self.shape[1]) and not wants_gradient

    def as_patches(self) -> tuple[Tensor, Tensor]:
        """For a 1x1 convolution, whose channels are each position's whole window."""
        windows = self._padded(list(self.weight.shape[2:]), 0)
        for i in range(2):
            windows = windows.unfold(1 + i, self.weight.size(2 + i), self.strides[i])
        patches, weight = windows.permute(0, 1, 2, 4, 5, 3).flatten(3), self.weight.movedim(1, -1).flatten(1)
        zeros = (0, self._patch_size() - weight.size(1))
        return F.pad(patches, zeros).movedim(-1, 1), F.pad(weight, zeros)[:, :, None, None]

    def suits_blocks(self) -> bool:
        return self.strides == [2, 2] and min(self.weight.shape[2:]) >= 5

    def as_blocks(self) -> tuple[Tensor, Tensor]:
        """For a convolution of stride 1 and half the size, whose 16 channels are 2x2 pixels."""
        even = [size + size % 2 for size in self.weight.shape[2:]]
        more = MOST_CHANNELS - self.weight.size(1)
        zeros = (0, more, 0, even[1] - self.weight.size(3), 0, even[0] - self.weight.size(2))
        return _in_blocks(self._padded(even, more)), _in_blocks(F.pad(self.weight.movedim(1, -1), zeros))

    def _patch_size(self) -> int:
        return (self.weight.numel() // self.weight.size(0) + 7) // 8 * 8

    def _padded(self, window: list[int], more_channels: int) -> Tensor:
        """With the channels last. Pixels that no window reads are left out: a zero would not cancel a NaN."""
        read, zeros = [], [0, more_channels]
        for i in (1, 0):
            start = (self.shape[2 + i] - 1) * self.strides[i] - self.paddings[i]  # of the last window
            read.append(smaller(start + self.weight.size(2 + i), self.input.size(2 + i)))
            zeros += [self.paddings[i], start + window[i] - read[-1]]
        return F.pad(self.input[:, :, : read[1], : read[0]].movedim(1, -1).to(self.dtype), zeros)


def _in_blocks(pixels: Tensor) -> Tensor:
    blocks = pixels.unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).transpose(2, 3)
    return blocks.flatten(3).contiguous().movedim(-1, 1)
