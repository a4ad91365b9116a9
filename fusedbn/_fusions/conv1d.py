"""Which 1-D convolutions the kernels take. depthwise.py finds and runs them, as it does the 2-D ones."""

import torch
from torch import Tensor

from fusedbn._fusions.conv1x1 import has_tensor_cores_for
from fusedbn._fusions.product import Geometry
from fusedbn._ops.checks import per_dimension

# The limits of tiling.h and binding.cpp in csrc/fusions/conv1d/.
_MAX_WINDOW, _MAX_CHANNELS, _MAX_LENGTH, _MAX_POSITIONS, _MOST_IDLE_POSITIONS = 95, 2**19, 2**28, 2**31, 128


def takes_depthwise(input: Tensor, window: int, padding: int, has_backward: bool) -> bool:
    fits = 1 <= window <= _MAX_WINDOW and _fits(input, input.size(1), padding)
    return fits and depthwise_is_faster(input.numel(), input.size(0) * input.size(2), has_backward)


def takes_1x1(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    (stride, padding, dilation, _), (samples, inputs, length) = geometry, input.shape
    return (
        weight.shape[1:] == (inputs, 1)
        and per_dimension(stride, 1) == per_dimension(dilation, 1) == [1]
        and (padding in ("same", "valid") or per_dimension(padding, 1) == [0])
        and _fits(input, weight.size(0), 0)
        and has_tensor_cores_for(input, dtype)
        and one_by_one_is_faster(samples, length, inputs, weight.size(0))
    )


def _fits(input: Tensor, outputs: int, padding: int) -> bool:
    padded = input.size(2) + 2 * padding
    return (
        input.size(1) <= _MAX_CHANNELS
        and 0 < outputs <= _MAX_CHANNELS
        and padded <= _MAX_LENGTH
        and input.size(0) * (padded + _MOST_IDLE_POSITIONS) <= _MAX_POSITIONS
    )


def depthwise_is_faster(elements: int, positions: int, has_backward: bool) -> bool:
    """A block works on one channel's `positions`, so few of them leave its threads idle."""
    return elements >= 2**18 and positions >= 256


def one_by_one_is_faster(samples: int, length: int, inputs: int, outputs: int) -> bool:
    """No size has been timed yet."""
    return False
