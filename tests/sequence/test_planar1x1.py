"""The 1-D 1x1 convolution, with a norm on either side, both or neither, against float64 PyTorch."""

import functools

import pytest
import torch

from fusedbn._fusions.conv1d import takes_1x1
from fusedbn._fusions.product import Geometry
from fusedbn._live_layers import ACTIVATIONS
from tests import backends
from tests.fusions.test_kernels import Run
from tests.mobile.support import assert_a_constant_gradient_leaves_nothing, assert_as_accurate, results_of
from tests.sequence import support
from tests.sequence.support import assert_copies_get_the_same, constant_channels

pytestmark = pytest.mark.kernel

TYPES = [torch.bfloat16, torch.float16]
Chain = functools.partial(support.Chain, outputs=20)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(9, 24, 1), (5, 17, 7), (2, 16, 64), (3, 40, 45), (3, 9, 18), (1, 12, 1100)]
)
def test_each_size(shape, dtype, kernels):
    assert_as_accurate(Chain(shape), kernels, dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("after", ["silu", False])
@pytest.mark.parametrize("before", ["silu", False])
def test_a_norm_on_either_side(before, after, bias, training, kernels):
    assert_as_accurate(
        Chain(before=before, after=after, bias=bias, training=training), kernels, torch.bfloat16
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, kernels):
    """Only before it: after it, rounding to 16 bits decides on which side of a kink a value falls."""
    assert_as_accurate(Chain(before=activation), kernels, torch.float16)


@pytest.mark.parametrize("steps", [1, 3])
def test_each_tiling(steps, kernels):
    with backends.forced_plan(slots=steps):
        assert_as_accurate(Chain((7, 8, 501), outputs=8), kernels, torch.bfloat16)


def test_constant_channels(kernels):
    assert_as_accurate(Chain(prepare=constant_channels), kernels, torch.bfloat16)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_constant_gradient_leaves_nothing(dtype, kernels):
    assert_a_constant_gradient_leaves_nothing(Chain(before=False, after=None), kernels, dtype)


def test_a_bad_value_stays_at_its_position(kernels):
    def spoil(x, _):
        x[1, 2, -1] = float("nan")

    chain = Chain(after=False, training=False, prepare=spoil)
    ours, exact = (results_of(chain, kernels, torch.bfloat16, side) for side in ("ours", "exact"))
    for own, truth in zip(ours, exact, strict=True):
        assert torch.equal(own.isfinite(), truth.isfinite())


def test_a_second_derivative(kernels):
    assert_as_accurate(Chain(), kernels, torch.bfloat16, order=2)


def test_the_normalised_tensor_is_not_saved(kernels):
    run, saved, chain = Run(kernels, torch.bfloat16, False), [], Chain(after=False)
    run.is_stock = False
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda it: it
    ):
        chain(run)
    assert {tensor.data_ptr() for tensor in saved if tensor.dim() == 3} == {
        leaf.data_ptr() for leaf in run.leaves[:2]
    }


def test_results_repeat_bit_for_bit(kernels):
    first, second = (results_of(Chain((9, 16, 333)), kernels, torch.bfloat16, "ours") for _ in "12")
    assert all(map(torch.equal, first, second))


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("window", "settings", "dtype"),
    [
        (3, (1, 0), torch.bfloat16),
        (1, (2, 0), torch.bfloat16),
        (1, (1, 1), torch.float16),
        (1, (1, 0), torch.float32),
    ],
)
def test_other_convolutions_stay_with_pytorch(window, settings, dtype, kernels):
    x = torch.empty(2, 8, 9, device=kernels)
    assert takes_1x1(x, x.new_empty(8, 8, 1), Geometry(1, 0, 1, 1), torch.bfloat16)
    assert not takes_1x1(x, x.new_empty(8, 8, window), Geometry(*settings, 1, 1), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("shape", "outputs"), [((32, 256, 397), 256), ((16, 1024, 200), 512)])
def test_at_a_networks_sizes(shape, outputs, dtype, kernels):
    assert_as_accurate(Chain(shape, outputs=outputs, bias=True), kernels, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("norms", ["silu", False])
@pytest.mark.parametrize("shape", [(8, 1024, 99), (5, 17, 7), (2, 16, 64), (3, 9, 1101)])
def test_sums_stay_in_float32(shape, norms, kernels, monkeypatch):
    """The products are then plain float32 ones. The sanitizers can follow those, but not cuBLAS's others."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_as_accurate(Chain(shape, before=norms, after=norms, bias=True), kernels, torch.float16)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels):
    assert_copies_get_the_same(Chain((2, 64, 1001), outputs=64), kernels, 2**31 // (2 * 64 * 1001) + 9)
