"""Which 1-D convolutions the kernels take. depthwise.py finds and runs them, as it does the 2-D ones."""

from torch import Tensor

# The limits of tiling.h and binding.cpp in csrc/fusions/conv1d/.
_MAX_WINDOW, _MAX_CHANNELS, _MAX_LENGTH, _MAX_POSITIONS, _MOST_IDLE_POSITIONS = 95, 2**19, 2**28, 2**31, 128


def takes_depthwise(input: Tensor, window: int, padding: int, has_backward: bool) -> bool:
    fits = 1 <= window <= _MAX_WINDOW and _fits(input, input.size(1), padding)
    return fits and depthwise_is_faster(input.numel(), input.size(0) * input.size(2), has_backward)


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
