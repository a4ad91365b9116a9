"""The kernels of a stored 1x1 convolution, with a norm and a gate before it or without, against float64."""

from typing import NamedTuple

import pytest
import torch
from torch.nn import functional as F

from fusedbn import fused
from fusedbn._fusions import cat, shortcut, stem, stored1x1
from fusedbn._fusions.deferred import defer, input_of
from fusedbn._fusions.gate import gated
from fusedbn._fusions.producers import convolved, convolved_after
from fusedbn._fusions.product import Geometry, convolve
from fusedbn._live_layers import ACTIVATIONS
from fusedbn._norm import normalize
from fusedbn.extensions.loader import OPS
from tests import backends
from tests.fusions.test_kernels import Run, stock
from tests.mobile.support import assert_as_accurate, norm_of, results_of

pytestmark = pytest.mark.kernel

TYPES = [torch.bfloat16, torch.float16]


class Chain(NamedTuple):
    """Any depthwise convolution, a norm, any gate, the 1x1 convolution, and its norm."""

    shape: tuple = (3, 40, 7, 9)
    outputs: int = 24
    activation: object = "silu"
    gate: bool = False
    depthwise: bool = False
    training: bool = True
    shift: float = 1.0
    constant: bool = False
    operator: str = "_stored1x1"

    @property
    def calls_cudnn(self):
        return self.outputs > 192

    @property
    def backward(self):
        if self.calls_cudnn:
            return "_gate_sums" if self.gate else "_store_backward"
        return f"_stored1x1{'_gated' * self.gate}_backward"

    def __call__(self, run):
        x, channels = run.leaf(self.shape, shift=self.shift), self.shape[1]
        weight, means = run.leaf((self.outputs, channels, 1, 1)), []
        if self.constant:
            x.data[:, ::2], weight.data[1::4] = 3.0, 0.0
        stencil = (run.leaf((channels, 1, 3, 3)), Geometry(1, 1, 1, channels)) if self.depthwise else None
        if stencil and run.is_stock:
            x = F.conv2d(x, stencil[0], None, *stencil[1])
        layer = norm_of(run, x, self.activation, self.training)
        if stencil and not run.is_stock:
            layer = convolved(*layer, *stencil)
        y = stock(*layer) if run.is_stock else defer(*layer, "mean" if self.gate else "convolution")
        if self.gate:
            gate, means = run.leaf((*self.shape[:2], 1, 1)), [y.mean((2, 3)) if run.is_stock else y.mean]
            y = y * gate if run.is_stock else gated(y, gate, for_convolution=True)
        if run.is_stock:
            return [stock(*norm_of(run, F.conv2d(y, weight), None, self.training)), *means]
        layer = norm_of(run, y.value, None, self.training, channels=self.outputs)
        return [normalize(*convolved_after(y, *layer, weight, Geometry(1, 0, 1, 1))), *means]


class Plain(NamedTuple):
    """The convolution and its norm. With a shortcut, a block's last norm comes before them."""

    shape: tuple = (3, 264, 5, 3)
    outputs: int = 24
    shortcut: int = 0  # its stride
    uses: tuple = (0, 1)  # of the convolution and the shortcut
    backward: str = "_stored1x1_plain_backward"

    @property
    def calls_cudnn(self):
        is_wide = self.outputs > 256 or (self.shortcut and self.shape[1] > 256)
        return is_wide or self.shortcut == 2 or len(self.uses) == 1

    @property
    def operator(self):
        return "_train" if self.shortcut else "_stored1x1"

    def __call__(self, run):
        x, weight = (
            run.leaf(self.shape, shift=1.0),
            run.leaf((self.outputs, self.shape[1], *[1] * (len(self.shape) - 2))),
        )
        if self.shortcut:
            layer = norm_of(run, x, "relu", True, residual=run.leaf(self.shape))
            x = stock(*layer) if run.is_stock else shortcut.with_shortcut(*layer, self.shortcut)
        if run.is_stock:
            outputs = [stock(*norm_of(run, convolve(x, weight), "silu", True)), x]
        else:
            layer = (
                *norm_of(run, input_of(x), "silu", True, channels=self.outputs),
                weight,
                Geometry(1, 0, 1, 1),
            )
            output = normalize(*(convolved_after(x, *layer) if self.shortcut else convolved(*layer)))
            outputs = [output, shortcut.second_name(x) if self.shortcut else x]
        if self.shortcut == 2:
            weight, geometry = run.leaf((16, self.shape[1], 1, 1)), Geometry(2, 0, 1, 1)
            layer = norm_of(run, input_of(outputs[1]), None, True, channels=16)
            if run.is_stock:
                outputs[1] = stock(layer[0]._replace(input=convolve(x, weight, None, 2)), layer[1])
            else:
                outputs[1] = normalize(*convolved_after(outputs[1], *layer, weight, geometry))
        return [outputs[use] for use in self.uses]


@pytest.fixture(autouse=True)
def _every_size_is_measured(monkeypatch):
    monkeypatch.setattr(stored1x1, "measuring_pays", lambda *_: True)
    monkeypatch.setattr("fusedbn._fusions.conv1x1.is_faster", lambda *_: False)


@pytest.mark.parametrize(("gate", "dtype"), list(zip([False, True], TYPES, strict=True)), ids=str)
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((5, 8, 3, 2), 8),
        ((3, 40, 7, 9), 24),
        ((2, 72, 13, 11), 40),
        ((2, 64, 1, 33), 64),
        ((9, 448, 2, 1), 96),
        ((3, 136, 5, 4), 104),
        ((2, 144, 4, 5), 160),
        ((2, 40, 3, 3), 264),
    ],
)
def test_each_size(shape, outputs, gate, dtype, kernels):
    assert_as_accurate(Chain(shape, outputs, gate=gate), kernels, dtype)


@pytest.mark.parametrize(
    "chain",
    [
        Plain(),
        Plain((2, 264, 2, 3, 3), 256),
        Plain(outputs=264, backward="_store_backward"),
        Plain((3, 72, 7, 5), 64, shortcut=True),
        Plain((2, 136, 5, 4), 256, shortcut=True),
        Plain((3, 72, 7, 10), 128, shortcut=2),
        Plain((2, 16, 6, 5), 8, shortcut=2),
        Plain((2, 16, 5, 4), 8, True, (0,), "_backward"),
    ],
    ids=str,
)
def test_each_size_with_no_norm_before(chain, kernels):
    assert_as_accurate(chain, kernels, torch.bfloat16)


@pytest.mark.parametrize("stride", [1, 2])
def test_only_the_shortcut_has_a_gradient(stride, kernels):
    chain = Plain((2, 16, 5, 4), 8, stride, (1,), "_backward")
    assert_as_accurate(chain, kernels, torch.bfloat16, frozen=(1, 5, 6))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("settings", [{"order": 2}, {"frozen": (0, 1)}, {"frozen": (0, 2, 3, 4)}], ids=str)
def test_second_derivatives_and_frozen_tensors_beside_a_shortcut(settings, stride, kernels):
    chain = Plain(
        (4, 16, 6, 5), 8, stride, backward="_train" if "order" in settings else "_stored1x1_plain_backward"
    )
    assert_as_accurate(chain, kernels, torch.float16, **settings)


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize(
    ("sms", "tiling"),
    [
        (1, {"sharing": 1, "depth": 2, "width": 32, "threads": 256}),
        (2, {"sharing": 1, "depth": 3, "threads": 64, "slots": 0}),
        (132, {"width": 1}),
    ],
    ids=str,
)
def test_each_tiling(sms, tiling, gate, kernels):
    with backends.forced_plan(backends.GPUS["sm_86"]._replace(sms=sms), **tiling):
        assert_as_accurate(Chain((3, 72, 13, 11), 40, gate=gate), kernels, torch.bfloat16)


def test_the_widest_on_the_least_shared_memory(kernels):
    with backends.forced_plan(backends.GPUS["sm_86"]._replace(sms=1)):
        assert_as_accurate(Plain((2, 520, 3, 3), 256, shortcut=True), kernels, torch.float16)


def test_rows_past_the_end_do_not_overflow(kernels):
    """The norm takes this input to small values, and would take a zero beyond float16's range."""
    x = (
        torch.full((2, 8, 3, 3), 60_000.0, device=kernels)
        .half()
        .contiguous(memory_format=torch.channels_last)
    )
    first, second = (torch.nn.BatchNorm2d(8, device=kernels).eval() for _ in "12")
    first.running_mean.fill_(59_999.0), first.running_var.fill_(0.25)
    conv = torch.nn.Conv2d(8, 8, 1, bias=False, device=kernels, dtype=x.dtype)
    ours = fused.batch_norm(fused.batch_norm(x, first, defer_for="convolution"), second, product=conv)
    (actual,) = torch.autograd.grad(ours, conv.weight, torch.ones_like(x))
    exact = second.double()(conv.double()(first.double()(x.double())))
    torch.testing.assert_close(actual, torch.autograd.grad(exact.sum(), conv.weight)[0].half())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, kernels):
    assert_as_accurate(Chain((2, 32, 6, 5), 16, activation), kernels, torch.float16)


@pytest.mark.parametrize("gate", [False, True])
def test_eval_mode(gate, kernels):
    assert_as_accurate(Chain(gate=gate, depthwise=True, training=False), kernels, torch.bfloat16)


@pytest.mark.parametrize("gate", [False, True])
def test_between_two_of_our_convolutions_a_norm_has_no_pass(gate, kernels):
    used = assert_as_accurate(Chain(gate=gate, depthwise=True), kernels, torch.bfloat16)
    forward = ["_depthwise", "_finish", *["_plane_mean"] * gate, "_stored1x1", "_finish", "_store"]
    # Given the plane's sums and asked for no input gradient, `_gate_backward` only adds up the samples.
    backward = ["_stored1x1_gated_backward", "_gate_backward"] if gate else ["_stored1x1_backward"]
    assert [name for name in used if name != "_store_backward"] == [
        *forward,
        *backward,
        "_depthwise_backward",
    ]


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize(
    "settings", [{"order": 2}, {"frozen": (0, 2)}, {"frozen": (0, 2, 3, 4)}, {"frozen": (1,)}], ids=str
)
def test_second_derivatives_and_frozen_tensors(settings, gate, kernels):
    assert_as_accurate(Chain((4, 16, 6, 5), 8, gate=gate, depthwise=True), kernels, torch.float16, **settings)


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("hard", [{"shift": 300.0}, {"constant": True}], ids=str)
def test_hard_inputs(hard, gate, kernels):
    assert_as_accurate(
        Chain(gate=gate, **hard), kernels, torch.float16 if "shift" in hard else torch.bfloat16
    )


def test_a_constant_gradient_leaves_nothing(kernels):
    x = Run(kernels, torch.bfloat16, False).leaf((3, 40, 7, 9))
    first, second = torch.nn.BatchNorm2d(40, device=kernels), torch.nn.BatchNorm2d(8, device=kernels).eval()
    conv = torch.nn.Conv2d(40, 8, 1, device=kernels, dtype=x.dtype)
    y = fused.batch_norm(fused.batch_norm(x, first, defer_for="convolution"), second, product=conv)
    assert torch.autograd.grad(y, x, torch.full_like(y, 0.75))[0].abs().max() < 1e-6


def test_results_repeat_bit_for_bit(kernels):
    first, second = (
        results_of(Chain((6, 40, 20, 20), gate=True), kernels, torch.bfloat16, "ours") for _ in "12"
    )
    assert all(map(torch.equal, first, second))


def test_a_deferred_result_is_convolved_only_once(kernels):
    x = Run(kernels, torch.bfloat16, False).draw((2, 16, 4, 4))
    first, second = torch.nn.BatchNorm2d(16, device=kernels), torch.nn.BatchNorm2d(8, device=kernels)
    conv = torch.nn.Conv2d(16, 8, 1, device=kernels, dtype=x.dtype)
    held = fused.batch_norm(x, first, defer_for="convolution")
    fused.batch_norm(held, second, product=conv)
    with pytest.raises(ValueError, match="only one gate or convolution"):
        fused.batch_norm(held, second, product=conv)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((16, 32, 112, 112), 16),
        ((64, 384, 14, 14), 64),
        ((64, 480, 14, 14), 80),
        ((32, 672, 14, 14), 112),
        ((64, 1152, 7, 7), 192),
    ],
)
def test_at_a_networks_sizes(shape, outputs, dtype, kernels):
    assert_as_accurate(Chain(shape, outputs, gate=dtype == torch.float16, depthwise=True), kernels, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("side", "inputs"), [(56, 256), (28, 512), (14, 1024)])
def test_at_a_resnets_sizes(side, inputs, kernels):
    assert_as_accurate(
        Plain((16, inputs, side, side), inputs // 4, shortcut=1 + (side < 56)), kernels, torch.bfloat16
    )


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernels):
    """It goes through the depthwise kernels too."""
    run = Run(kernels, torch.bfloat16, False)
    batch, first, second = run.draw((2, 64, 64, 64)), run.draw((64, 1, 3, 3)), run.draw((16, 64, 1, 1))
    layers = [norm_of(run, batch, "elu", True, channels=channels) for channels in (64, 16)]

    def function(x):
        held = defer(
            *convolved(layers[0][0]._replace(input=x), layers[0][1], first, Geometry(1, 1, 1, 64)),
            "convolution",
        )
        return normalize(
            *convolved_after(
                held, layers[1][0]._replace(input=held.value), layers[1][1], second, Geometry(1, 0, 1, 1)
            )
        )

    found, grad = [], run.draw((2, 16, 64, 64))
    for copies in (1, 2**31 // batch.numel() + 1):
        x, dy = (t.permute(0, 2, 3, 1).repeat(copies, 1, 1, 1).permute(0, 3, 1, 2) for t in (batch, grad))
        y = function(x.requires_grad_())
        found.append([y[-2:].clone(), torch.autograd.grad(y, x, dy)[0][-2:].clone()])
    # Copies of a batch have its statistics, so the last copy must get what the batch alone gets.
    for small, large in zip(*found, strict=True):
        assert (small - large).float().norm() <= 2**-7 * small.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["shortcut", "parts", "stem"])
def test_more_than_2_to_the_31_elements_in_the_other_kernels(name, kernels):
    """Each sample's result depends on that sample alone."""
    run = Run(kernels, torch.bfloat16, False)
    assert stored1x1.stored1x1_kernels() and cat.cat_kernels() and stem.stem_kernels()
    weight, window, step = run.draw((8, 64, 1, 1)), run.draw((64, 16, 4, 4)), run.draw((7, 64), torch.float32)
    function = {
        "shortcut": lambda x: OPS._stored1x1_plain_backward(x, [], x, False, weight, False, x[:, :8])[1],
        "parts": lambda x: OPS._second_steps(x, [x], [step], [None], x),
        "stem": lambda x: OPS._stem(x[:, :16], window, False)[0],
    }[name]
    batch = run.draw((2, 64, 131, 131))
    copies = batch.movedim(1, -1).repeat(2**31 // (2 * 64 * 128**2) + 1, 1, 1, 1).movedim(-1, 1)
    assert torch.equal(function(copies)[-2:], function(batch))
