"""Which 1-D convolutions the kernels take. depthwise.py finds and runs them, as it does the 2-D ones."""

import torch
from torch import Tensor

from fusedbn._fusions.conv1x1 import has_tensor_cores_for
from fusedbn._fusions.product import Geometry
from fusedbn._graph.nodes import usual_size
from fusedbn._ops.checks import per_dimension

# The limits of tiling.h and binding.cpp in csrc/fusions/conv1d/.
_MAX_WINDOW, _MAX_CHANNELS, _MAX_LENGTH, _MAX_POSITIONS, _MOST_IDLE_POSITIONS = 95, 2**19, 2**28, 2**31, 128


def takes_depthwise(input: Tensor, window: int, padding: int, has_backward: bool) -> bool:
    fits = 1 <= window <= _MAX_WINDOW and _fits(input, input.size(1), padding)
    windows = usual_size(input.size(2)) + 2 * padding - window + 1
    return fits and depthwise_is_faster(usual_size(input.numel() * window), windows, has_backward)


def takes_1x1(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> bool:
    (stride, padding, dilation, _), (samples, inputs, length) = geometry, input.shape
    return (
        weight.shape[1:] == (inputs, 1)
        and per_dimension(stride, 1) == per_dimension(dilation, 1) == [1]
        and (padding in ("same", "valid") or per_dimension(padding, 1) == [0])
        and _fits(input, weight.size(0), 0)
        and has_tensor_cores_for(input, dtype)
        and one_by_one_is_faster(*map(usual_size, (samples, length, inputs, weight.size(0))))
    )


def _fits(input: Tensor, outputs: int, padding: int) -> bool:
    padded = input.size(2) + 2 * padding
    return (
        input.size(1) <= _MAX_CHANNELS
        and 0 < outputs <= _MAX_CHANNELS
        and padded <= _MAX_LENGTH
        and input.size(0) * (padded + _MOST_IDLE_POSITIONS) <= _MAX_POSITIONS
    )


# Both rules are from `python tools/sweep_mobile.py sequences` on an H100 and an H200. They are given the
# sizes that a graph was traced with, since a guard would compile it again for other lengths.


def depthwise_is_faster(products: int, windows: int, has_backward: bool) -> bool:
    """Where a plane has few `windows`, most threads only load. PyTorch's backward is slower even so."""
    return products >= 2**20 and (has_backward or windows >= 24)


def one_by_one_is_faster(samples: int, length: int, inputs: int, outputs: int) -> bool:
    """cuDNN needs no copies where planes are whole chunks, and is the slower the less they are aligned."""
    if length % 8 == 0 or inputs % 8 != 0 or outputs % 8 != 0 or samples * length < 1024:
        return False
    narrower = min(inputs, outputs)
    return narrower >= (128 if length % 2 == 1 else 512) and samples * length * narrower >= 2**18
