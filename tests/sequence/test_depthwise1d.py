"""The 1-D depthwise kernels, with a norm on either side, both or neither, against float64 PyTorch."""

import pytest
import torch

from fusedbn._live_layers import ACTIVATIONS
from tests import backends
from tests.mobile.support import assert_a_constant_gradient_leaves_nothing, assert_as_accurate, results_of
from tests.sequence.support import TYPES, Chain, assert_copies_get_the_same, constant_channels, far_from_zero

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("window", [31, 63, 95])
def test_each_kernel(window, stride, dtype, kernels):
    assert_as_accurate(Chain((3, 33, 131), window, stride), kernels, dtype)


@pytest.mark.parametrize("window", [1, 2, 3, 7, 8, 9, 16, 17, 20, 29, 32, 33, 54, 64, 87])
def test_each_end_of_a_window(window, kernels):
    assert_as_accurate(Chain((4, 33, 101), window), kernels, torch.float32)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("after", ["silu", False])
@pytest.mark.parametrize("before", ["silu", False])
def test_a_norm_on_either_side(before, after, bias, training, kernels):
    chain = Chain(before=before, after=after, bias=bias, training=training, stride=1 + bias)
    assert_as_accurate(chain, kernels, torch.bfloat16)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, kernels):
    assert_as_accurate(Chain((3, 129, 45), before=activation, after=activation), kernels, torch.float32)


def test_the_second_step_has_no_pass_of_its_own(kernels):
    used = assert_as_accurate(Chain(before=False), kernels, torch.bfloat16)
    assert used == ["_depthwise1d", "_finish", "_store", "_store_backward", "_depthwise1d_backward"]


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("length", "padding"),
    [(1, 5), (2, 7), (11, 0), (16, 5), (18, "valid"), (28, 10), (37, 4), (5, 23), (64, (1,))],
)
def test_lengths_and_paddings(length, padding, stride, dtype, kernels):
    """The planes start at every place of a chunk, and the padding may be longer than the window."""
    assert_as_accurate(Chain((11, 33, length), 11, stride, padding), kernels, dtype)


@pytest.mark.parametrize("steps", [1, 2, 128])
@pytest.mark.parametrize(("shape", "window", "stride"), [((2, 2, 2501), 31, 1), ((29, 3, 77), 41, 2)])
def test_each_tiling(shape, window, stride, steps, kernels):
    with backends.forced_plan(backends.GPUS["sm_75"], slots=steps):
        assert_as_accurate(Chain(shape, window, stride), kernels, torch.bfloat16)


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 2, 3), (0, 1, 2, 3), (4, 5)])
def test_frozen_tensors(frozen, kernels):
    ours, exact = (
        results_of(Chain(), kernels, torch.float32, side, frozen=frozen) for side in ("ours", "exact")
    )
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("before", ["silu", False])
def test_a_second_derivative(before, kernels):
    ours, exact = (
        results_of(Chain(before=before), kernels, torch.float32, side, 2) for side in ("ours", "exact")
    )
    for own, truth in zip(ours, exact, strict=True):
        assert (own - truth).double().norm() <= 1e-4 * truth.double().norm().clamp(min=1)


@pytest.mark.parametrize("before", ["silu", False])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize(
    ("prepare", "dtype"),
    [(far_from_zero, torch.float32), (constant_channels, torch.float32), (constant_channels, torch.bfloat16)],
)
def test_hard_inputs(prepare, dtype, padding, before, kernels):
    assert_as_accurate(Chain((3, 128, 45), before=before, padding=padding, prepare=prepare), kernels, dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_constant_gradient_leaves_nothing(dtype, kernels):
    assert_a_constant_gradient_leaves_nothing(Chain(before=False, after=None), kernels, dtype)


@pytest.mark.parametrize("place", [0, 20, 44])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_value_stays_in_its_channel_and_window(value, stride, place, kernels):
    def spoil(x, _):
        x[1, 2, place] = value

    chain = Chain(stride=stride, before="relu6", after=False, training=False, prepare=spoil)
    ours, exact = (results_of(chain, kernels, torch.bfloat16, side) for side in ("ours", "exact"))
    for results in (ours, exact):  # Within the channel, it may reach a weight that it meets only in a zero.
        results[2] = results[2].sum(-1)
    for own, truth in zip(ours, exact, strict=True):
        assert torch.equal(own.isfinite(), truth.isfinite())


def test_results_repeat_bit_for_bit(kernels):
    first, second = (results_of(Chain((9, 4, 333)), kernels, torch.bfloat16, "ours") for _ in "12")
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "chain",
    [Chain((32, 256, 397), 31, bias=True), Chain((16, 64, 1601), 33, 2), Chain((16, 512, 800), 75)],
    ids=lambda chain: str(chain.shape),
)
def test_at_a_networks_sizes(chain, dtype, kernels):
    assert_as_accurate(chain, kernels, dtype)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels):
    assert_copies_get_the_same(Chain((2, 64, 1001), 31), kernels, 2**31 // (2 * 64 * 1001) + 9)
