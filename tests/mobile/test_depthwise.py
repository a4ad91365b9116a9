"""The depthwise kernels, with a norm on either side, both or neither, against float64 PyTorch."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional as F

from fusedbn._fusions.deferred import defer
from fusedbn._fusions.depthwise import convolved_alone
from fusedbn._fusions.gate import gated
from fusedbn._fusions.producers import convolved, convolved_after
from fusedbn._fusions.product import Geometry
from fusedbn._live_layers import ACTIVATIONS
from fusedbn._norm import normalize
from tests import backends
from tests.fusions.test_kernels import stock
from tests.mobile.support import (
    assert_a_constant_gradient_leaves_nothing,
    assert_as_accurate,
    norm_of,
    results_of,
)

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]

TYPES = [torch.float32, torch.bfloat16, torch.float16]
STENCILS = list(itertools.product((3, 5, 7), (1, 2)))


class Chain(NamedTuple):
    """`before` and `after` are the activations of the norms, or False for no norm."""

    shape: tuple = (3, 40, 9, 10)
    window: int = 3
    stride: int = 1
    padding: object = None
    before: object = "silu"
    after: object = "silu"
    bias: bool = False
    gate: bool = False
    training: bool = True
    prepare: object = None  # changes the input and the weight
    operator: str = "_depthwise"

    def __call__(self, run):
        channels, padding = self.shape[1], self.window // 2 if self.padding is None else self.padding
        y, weight = run.leaf(self.shape, shift=1.0), run.leaf((channels, 1, self.window, self.window))
        weight.data.div_(4)
        if self.prepare:
            self.prepare(y.data, weight.data)
        bias = run.leaf((channels,)) if self.bias else None
        geometry, is_stock = Geometry(self.stride, padding, 1, channels), run.is_stock
        if self.before is not False:
            layer = norm_of(run, y, self.before, self.training)
            y = stock(*layer) if is_stock else defer(*layer, "convolution")
        if is_stock or self.after is False:
            y = (
                F.conv2d(y, weight, bias, *geometry)
                if is_stock
                else convolved_alone(y, weight, bias, geometry)
            )
            if self.after is False:
                return [y]
            layer = norm_of(run, y, self.after, self.training)
        elif self.before is False:
            layer = convolved(*norm_of(run, y, self.after, self.training, pre_bias=bias), weight, geometry)
        else:
            layer = norm_of(run, y.value, self.after, self.training, pre_bias=bias)
            layer = convolved_after(y, *layer, weight, geometry)
        if not self.gate:
            return [stock(*layer) if is_stock else normalize(*layer)]
        gate = run.leaf((*self.shape[:2], 1, 1))
        if is_stock:
            return [(y := stock(*layer)) * gate, y.mean((2, 3))]
        return [gated(y := defer(*layer, "mean"), gate), y.mean]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("window", "stride"), STENCILS)
def test_each_kernel(window, stride, dtype, kernels):
    assert_as_accurate(Chain(window=window, stride=stride), kernels, dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("after", ["silu", False])
@pytest.mark.parametrize("before", ["silu", False])
def test_a_norm_on_either_side(before, after, bias, training, kernels):
    chain = Chain(before=before, after=after, bias=bias, training=training, stride=1 + bias)
    assert_as_accurate(chain, kernels, torch.bfloat16)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, kernels):
    assert_as_accurate(Chain((2, 32, 6, 8), before=activation, after=activation), kernels, torch.float32)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("gate", [False, True])
def test_the_second_step_has_no_pass_of_its_own(gate, dtype, kernels):
    used = assert_as_accurate(Chain(before=False, gate=gate), kernels, dtype)
    consumer = (
        ["_plane_mean", "_gate", "_gate_sums", "_gate_backward"] if gate else ["_store", "_store_backward"]
    )
    assert used == ["_depthwise", "_finish", *consumer, "_depthwise_backward"]


@pytest.mark.parametrize(("window", "stride"), STENCILS)
@pytest.mark.parametrize(
    ("plane", "padding"),
    [((1, 2), 3), ((7, 8), 0), ((8, 7), (1, 0)), ((2, 67), (3, 2)), ((37, 3), (2, 3)), ((15, 29), "valid")],
)
def test_planes_and_paddings(plane, padding, window, stride, kernels):
    assert_as_accurate(Chain((11, 20, *plane), window, stride, padding), kernels, torch.float32)


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (7, 1), (7, 2)])
@pytest.mark.parametrize(
    "fields",
    [
        {"threads": 128, "width": 1},
        {"threads": 192, "width": 3, "slots": 2},
        {"width": 8, "slots": 1},
        {"width": 2, "slots": 4, "sharing": 9},
    ],
    ids=str,
)
def test_each_tiling(fields, window, stride, kernels):
    """With one SM, a block takes many steps, and its rings go round."""
    with backends.forced_plan(backends.GPUS["sm_75"]._replace(sms=1), **fields):
        assert_as_accurate(Chain((5, 8, 19, 44), window, stride), kernels, torch.bfloat16)


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 2, 3), (0, 1, 2, 3), (4, 5)])
def test_frozen_tensors(frozen, kernels):
    chain, settings = Chain(), {"frozen": frozen}
    ours, exact = (results_of(chain, kernels, torch.float32, side, **settings) for side in ("ours", "exact"))
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("before", ["silu", False])
def test_a_second_derivative(before, gate, kernels):
    chain = Chain((3, 8, 5, 4), before=before, gate=gate)
    ours, exact = (results_of(chain, kernels, torch.float32, side, 2) for side in ("ours", "exact"))
    for own, truth in zip(ours, exact, strict=True):
        assert (own - truth).double().norm() <= 1e-4 * truth.double().norm().clamp(min=1)


def far_from_zero(x, _):
    x.copy_((x + 10_000).float())


def constant_channels(x, weight):
    x[:, ::2], weight[1::4] = 3.0, 0.0


@pytest.mark.parametrize("before", ["silu", False])
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    ("prepare", "dtype"),
    [(far_from_zero, torch.float32), (constant_channels, torch.float32), (constant_channels, torch.bfloat16)],
)
def test_hard_inputs(prepare, dtype, padding, before, kernels):
    assert_as_accurate(Chain(before=before, padding=padding, prepare=prepare), kernels, dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_constant_gradient_leaves_nothing(dtype, kernels):
    assert_a_constant_gradient_leaves_nothing(Chain(before=False, after=None), kernels, dtype)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_value_stays_in_its_channel_and_window(value, kernels):
    def spoil(x, _):
        x[1, 5, 4, 4] = value

    chain = Chain(before="relu6", after=False, training=False, prepare=spoil)
    ours, exact = (results_of(chain, kernels, torch.bfloat16, side) for side in ("ours", "exact"))
    for own, truth in zip(ours, exact, strict=True):
        assert torch.equal(own.isfinite(), truth.isfinite())


def test_results_repeat_bit_for_bit(kernels):
    first, second = (
        results_of(Chain((6, 40, 20, 20), gate=True), kernels, torch.bfloat16, "ours") for _ in "12"
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    "chain",
    [
        Chain((32, 144, 56, 56), 3, 2, gate=True),
        Chain((64, 672, 14, 14), 5),
        Chain((8, 96, 65, 65), 7, bias=True),
    ],
    ids=lambda chain: str(chain.shape),
)
def test_at_a_networks_sizes(chain, dtype, kernels):
    assert_as_accurate(chain, kernels, dtype)
