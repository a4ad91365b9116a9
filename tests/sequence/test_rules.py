"""Which sizes the kernels take, and which stay with PyTorch."""

import pytest

from fusedbn._fusions.conv1d import depthwise_is_faster, one_by_one_is_faster


@pytest.mark.parametrize(
    ("shape", "window", "trains", "is_taken"),
    [
        ((32, 256, 397), 31, False, True),
        ((4, 256, 101), 31, True, True),
        ((4, 256, 101), 3, True, False),
        ((256, 256, 8), 31, True, True),
        ((256, 256, 8), 31, False, False),
    ],
)
def test_depthwise(shape, window, trains, is_taken):
    assert depthwise_is_faster(shape[0] * shape[1] * shape[2] * window, shape[2], trains) == is_taken


@pytest.mark.parametrize(
    ("length", "channels", "is_taken"),
    [
        (397, 256, True),
        (397, 64, False),
        (33, 128, False),
        (397, 250, False),
        (398, 256, False),
        (398, 512, True),
        (400, 512, False),
    ],
)
def test_1x1(length, channels, is_taken):
    assert one_by_one_is_faster(32, length, channels, channels) == is_taken
