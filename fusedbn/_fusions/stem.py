"""A network's first convolution has too few channels for tensor cores. These are the same sums with more.

The input and the weight are rearranged. Their extra elements are zeros, and autograd does the rest.
An input that needs no gradient is rearranged by a kernel, and a 7x7 then has kernels of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._fusions import conv1x1, stored1x1
from fusedbn._fusions.product import Convolution, Produced, usual_rows
from fusedbn._norm import Normalized, Operands, Source
from fusedbn._norm.consumer import Steps, Tensors
from fusedbn._norm.value import as_it_is
from fusedbn._ops.checks import needs_gradient, per_dimension, smaller
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import new_rows
from fusedbn._ops.operands import replaced
from fusedbn._torch import suggest_memory_format
from fusedbn.extensions.loader import OPS

# Rearranging takes a few launches, which a smaller result does not pay for.
FEWEST_ROWS = 200_000
MOST_CHANNELS = 4
_MOST_IN_A_PATCH, _BLOCK_CHANNELS = 32, 16
_MAX_SIDE, _MAX_POSITIONS, _MAX_OUTPUTS = 2**24, 2**30, 2**10  # the limits of csrc/fusions/stem/binding.cpp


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
    if not reads_pixels or usual_rows(shape) < FEWEST_ROWS:
        return None
    if stem.suits_patches() and conv1x1.kernels_take(operands, source, rows, shape[1]):
        patches, flat = stem.as_patches()
        return conv1x1.with_projection(replaced(operands, input=patches), flat, dtype), source
    # A zero weight spreads a NaN to more positions. In training its whole channel is NaN either way.
    if source.training and stem.suits_blocks():
        blocks, weight = stem.as_blocks()
        if not _kernels_convolve(blocks, weight):
            return replaced(operands, input=F.conv2d(blocks, weight)), source
        operands = replaced(operands, input=blocks)
        return stored1x1.produced(_OfBlocks, as_it_is(blocks), weight, operands, source, None)[0]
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
        return self._patch_size() <= min(_MOST_IN_A_PATCH, self.shape[1]) and self._kernel_gathers()

    def as_patches(self) -> tuple[Tensor, Tensor]:
        """For a 1x1 convolution, whose channels are each position's whole window."""
        weight, shape = self.weight.movedim(1, -1).flatten(1), [self._patch_size(), *self.shape[2:]]
        patches = self._gathered(self.input, list(self.weight.shape[2:]), shape)
        return patches, F.pad(weight, (0, shape[0] - weight.size(1)))[:, :, None, None]

    def suits_blocks(self) -> bool:
        return self.strides == [2, 2] and min(self.weight.shape[2:]) >= 5

    def as_blocks(self) -> tuple[Tensor, Tensor]:
        """For a convolution of stride 1 and half the size, whose 16 channels are 2x2 pixels."""
        window = [(size + 1) // 2 for size in self.weight.shape[2:]]
        plane = [self.shape[2 + i] - 1 + window[i] for i in range(2)]
        # Pixels that no window reads are left out: a zero would not cancel a NaN.
        ends = [2 * (self.shape[2 + i] - 1) - self.paddings[i] + self.weight.size(2 + i) for i in range(2)]
        read = self.input[
            :, :, : smaller(ends[0], self.input.size(2)), : smaller(ends[1], self.input.size(3))
        ]
        weight = _in_blocks(self.weight, [0, 0], window)
        if self._kernel_gathers():
            return self._gathered(read, [2, 2], [_BLOCK_CHANNELS, *plane]), weight
        return _in_blocks(read.to(self.dtype), self.paddings, plane), weight

    def _patch_size(self) -> int:
        return (self.weight.numel() // self.weight.size(0) + 7) // 8 * 8

    def _kernel_gathers(self) -> bool:
        fits = self.input.size(2) <= _MAX_SIDE and self.input.size(3) <= _MAX_SIDE
        return fits and not needs_gradient(self.input) and stem_kernels()

    def _gathered(self, image: Tensor, window: list[int], shape: list[int]) -> Tensor:
        image = image if image.dtype == torch.float32 else image.to(self.dtype)
        geometry = window, self.strides, self.paddings
        return OPS._patches.default(image, *geometry, [self.shape[0], *shape], self.dtype)


def _in_blocks(image: Tensor, paddings: list[int], plane: list[int]) -> Tensor:
    zeros = [0, 0]
    for i in (1, 0):
        zeros += [paddings[i], 2 * plane[i] - paddings[i] - image.size(2 + i)]
    blocks = F.pad(image.movedim(1, -1), zeros).unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).transpose(2, 3)
    return F.pad(blocks.flatten(3), (0, _BLOCK_CHANNELS - 4 * image.size(1))).contiguous().movedim(-1, 1)


def _kernels_convolve(blocks: Tensor, weight: Tensor) -> bool:
    outputs, positions = weight.size(0), blocks.numel() // _BLOCK_CHANNELS
    fits = (
        weight.shape[2:] == (4, 4)
        and outputs % 8 == 0
        and outputs <= _MAX_OUTPUTS
        and positions <= _MAX_POSITIONS
    )
    return fits and not needs_gradient(blocks) and stem_kernels()


class _OfBlocks(stored1x1.Stored1x1):
    """Its input is a plain tensor, which gets no gradient."""

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        return OPS._stem.default(value.operands.input, others[1], self.measures), [others[1], None]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        return [OPS._stem_backward.default(steps.value.operands.input, grads[0])]


def _fake_forward(input: Tensor, weight: Tensor, measures: bool) -> tuple[Tensor, Tensor]:
    moments = input.new_empty(3 * weight.size(0) + 1 if measures else 0, dtype=torch.float64)
    return new_rows(input, (input.size(0), weight.size(0), input.size(2) - 3, input.size(3) - 3)), moments


def _fake_backward(input: Tensor, grad: Tensor) -> Tensor:
    return input.new_empty(grad.size(1), 4, 4, _BLOCK_CHANNELS, dtype=torch.float32).movedim(-1, 1)


def _fake_patches(image: Tensor, *rest: Any) -> Tensor:
    return torch.empty(rest[-2], dtype=rest[-1], device=image.device, memory_format=torch.channels_last)


_FAKES: Any = {"_patches": _fake_patches, "_stem": _fake_forward, "_stem_backward": _fake_backward}
stem_kernels = lazy_extension("stem", _FAKES)
