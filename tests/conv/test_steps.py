"""The never-stored convolution in steps: after a norm that is not stored either, and with every source."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fusedbn._fusions.deferred import defer, input_of
from fusedbn._fusions.producers import convolved, convolved_after
from fusedbn._fusions.product import Geometry
from fusedbn._live_layers import ACTIVATIONS
from fusedbn._norm import normalize
from fusedbn._ops.activations import add_and_activate
from tests import backends
from tests.conv.steps import forced_tilings
from tests.fusions.test_every_combination import LIMITS, WithAnotherRank, stock_norm
from tests.fusions.test_kernels import Run
from tests.graph import support
from tests.graph.support import Block, Bottleneck, Compiled, twins
from tests.mobile.support import assert_as_accurate, norm_of, results_of

pytestmark = pytest.mark.kernel


class Recorded(WithAnotherRank):
    def __init__(self, batch, log):
        self.batch, self.log = batch, log

    def gather(self, own):
        self.log.append(("gather", own.numel()))
        return super().gather(own)

    def add_up(self, totals):
        self.log.append(("add up", totals.numel()))
        return super().add_up(totals)


class Chain(NamedTuple):
    """Any norm with the activation `before`, the convolution, its norm, any residual, and `after`."""

    shape: tuple = (3, 24, 7, 5)
    outputs: int = 40
    before: object = "relu"  # False: no norm
    after: object = "relu"
    residual: object = True  # or "deferred"
    source: str = "batch"
    twice: bool = False
    mean: float = 1.0
    depthwise: bool = False  # before all the rest
    log: list | None = None
    operator: str = "_conv1x1_store"

    def layer(self, run, input, activation, channels, **others):
        operands, source = norm_of(
            run, input, activation, self.source != "running", channels=channels, **others
        )
        if self.source == "synchronised":
            batch = run.draw((2, channels, *self.shape[2:]), shift=-1.0)
            source = source._replace(exchange=Recorded(batch, [] if self.log is None else self.log))
        return operands, source._replace(limits=LIMITS if self.source == "renorm" else ())

    def __call__(self, run):
        """Rounding may open or close a ReLU that is near zero. There, a square sends it no gradient."""
        return [y.square() if self.after == "relu" else y for y in self.outputs_of(run)]

    def outputs_of(self, run):
        def stock(operands, source):
            z = stock_norm(operands.input, operands, source)
            return add_and_activate(z, operands.residual, operands.activation)

        batch, inputs, *plane = self.shape
        x, weight = run.leaf(self.shape, shift=self.mean), run.leaf((self.outputs, inputs, 1, 1))
        weight.data.div_(4)
        if self.before is not False:
            stencil = (run.leaf((inputs, 1, 3, 3)), Geometry(1, 1, 1, inputs)) if self.depthwise else None
            x = F.conv2d(x, stencil[0], None, *stencil[1]) if stencil and run.is_stock else x
            layer = self.layer(run, x, self.before, inputs)
            layer = convolved(*layer, *stencil) if stencil and not run.is_stock else layer
            layer[0].bias.data.add_(self.mean - 1)
            x = stock(*layer) if run.is_stock else defer(*layer, "convolution")
        added = {"residual": run.leaf((batch, self.outputs, *plane))} if self.residual else {}
        if self.residual == "deferred":
            layer = self.layer(run, added["residual"], None, self.outputs)
            found = (stock(*layer), None) if run.is_stock else defer(*layer, "residual").as_residual()
            added = dict(zip(("residual", "residual_coefficients"), found, strict=True))
        layer = self.layer(
            run, F.conv2d(x, weight) if run.is_stock else input_of(x), self.after, self.outputs, **added
        )
        if run.is_stock:
            return [stock(*layer)] * (1 + self.twice)
        convolution = *layer, weight, Geometry(1, 0, 1, 1)
        produced = convolved(*convolution) if self.before is False else convolved_after(x, *convolution)
        return list(normalize(*produced, twice=True)) if self.twice else [normalize(*produced)]


ENDINGS = [
    {},
    {"twice": True},
    {"residual": "deferred"},
    {"after": None, "residual": False},
    {"after": None, "twice": True},
    {"after": "silu", "residual": False, "twice": True},
    {"after": "silu"},
]


@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype"),
    [(8, 16, torch.bfloat16), (64, 72, torch.float16), (72, 80, torch.bfloat16), (232, 264, torch.float16)],
)
@pytest.mark.parametrize("before", ["relu", "silu"])
def test_each_depth_normalises_its_input(before, inputs, outputs, dtype, fused):
    assert_as_accurate(Chain((3, inputs, 7, 5), outputs, before), fused, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_before(activation, fused):
    assert_as_accurate(Chain((2, 16, 6, 5), 24, activation, None, False), fused, torch.float16)


@pytest.mark.parametrize("source", ["batch", "running", "synchronised", "renorm"])
@pytest.mark.parametrize("ending", ENDINGS, ids=str)
def test_each_source_and_ending(ending, source, fused):
    assert_as_accurate(Chain(source=source, **ending), fused, torch.float16)


@pytest.mark.parametrize("ending", ENDINGS[::3], ids=str)
@pytest.mark.parametrize("before", [False, None])
def test_a_ranks_weight_gradient_holds_its_inputs_large_mean(before, ending, fused):
    assert_as_accurate(Chain(before=before, source="synchronised", mean=30.0, **ending), fused, torch.float16)


def test_the_norm_before_stores_nothing(fused):
    used = assert_as_accurate(Chain(), fused, torch.bfloat16)
    forward = ["_measure", "_conv1x1_moments", "_finish", "_conv1x1_store"]
    assert used == [*forward, "_conv1x1_store_backward", "_store_backward"]


@pytest.mark.parametrize("order", [1, 2])
def test_a_depthwise_convolution_takes_that_norms_moments_and_last_step(order, fused, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.depthwise.is_faster", lambda *_: True)
    used = assert_as_accurate(
        Chain(before="silu", after=None, depthwise=True), fused, torch.float16, order=order
    )
    assert used[:2] == ["_depthwise", "_finish"]
    assert order == 2 or used[-2:] == ["_store_backward", "_depthwise_backward"]


@pytest.mark.parametrize("before", [False, "relu"])
@pytest.mark.parametrize("frozen", [(), (0,), (0, 2, 3), (0, 1, 2, 3), (1,)], ids=str)
def test_the_collectives_are_those_of_the_stored_route(frozen, before, fused, monkeypatch):
    chain, stored = Chain(before=before, source="synchronised", log=[]), []
    assert_as_accurate(chain._replace(log=None), fused, torch.bfloat16, frozen=frozen)
    results_of(chain, fused, torch.bfloat16, "ours", frozen=frozen)
    monkeypatch.setattr("fusedbn._fusions.conv1x1.MAX_INPUTS", 0)
    results_of(chain._replace(log=stored), fused, torch.bfloat16, "ours", frozen=frozen)
    assert chain.log == stored


@pytest.mark.parametrize("ending", ENDINGS[1::2] + ENDINGS[2:3], ids=str)
def test_second_derivatives(ending, fused):
    assert_as_accurate(Chain((4, 8, 6, 5), 16, "silu", **ending), fused, torch.float16, order=2)


def test_a_synchronised_norm_refuses_a_second_derivative(fused):
    with pytest.raises(RuntimeError, match="no double backward across ranks"):
        results_of(Chain(before=False, source="synchronised"), fused, torch.bfloat16, "ours", order=2)


@pytest.mark.parametrize("tiling", [{"slices": 1, "row_warps": 1, "rows": 16, "stages": 2}, {}], ids=str)
def test_many_tiles_repeat_bit_for_bit(tiling, fused):
    chain = Chain((7, 40, 11, 9), 48)
    with backends.forced_plan(backends.GPUS["sm_86"]._replace(sms=2)), forced_tilings(**tiling):
        assert_as_accurate(chain, fused, torch.bfloat16)
        first, second = (results_of(chain, fused, torch.bfloat16, "ours") for _ in "12")
    assert all(map(torch.equal, first, second))


def test_what_a_frozen_convolution_does_not_keep_may_change_before_backward(fused):
    found = []
    for changes in (False, True):
        run = Run(fused, torch.bfloat16, False)
        x, weight = run.draw((3, 8, 4, 4)), run.draw((16, 8, 1, 1))
        operands, source = Chain((3, 8, 4, 4), source="synchronised").layer(run, x, "silu", 16)
        output = normalize(*convolved(operands, source, weight, Geometry(1, 0, 1, 1)))
        if changes:
            x.zero_(), weight.zero_()
        found.append(run.gradients([output]))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    ("form", "checkpointed"),
    [("alone", False), ("traced", True), pytest.param("inductor", False, marks=pytest.mark.slow)],
)
def test_the_backend_finds_it_in_a_bottleneck(form, checkpointed, fused, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.inductor.FEWEST_ELEMENTS", 0)
    monkeypatch.setattr("fusedbn._fusions.product.FEWEST_ELEMENTS_UNTRACED", 0)
    monkeypatch.setattr("fusedbn._fusions.widening.is_faster", lambda *_: True)
    torch.compiler.reset()

    def forward(m, x):  # Run eagerly, a checkpoint would move the buffers twice.
        is_region = checkpointed and torch.compiler.is_compiling()
        return checkpoint(m.body, x, use_reentrant=False) if is_region else m.body(x)

    block = Block(forward)
    block.body = Bottleneck(8, 8, 1, nn.SiLU)
    stock, model = twins(block, fused, torch.float32)
    compiled = Compiled(model, form)
    support.assert_as_accurate(stock, compiled, support.rows(fused).float())
    assert compiled.patterns[1:3] == [
        "conv + bn + silu + the 1x1 convolution after it",
        "conv (never stored) + bn + add + silu",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["batch", "synchronised"])
@pytest.mark.parametrize("shape", [(32, 64, 56, 56), (64, 128, 28, 28), (128, 256, 14, 14)], ids=str)
def test_at_a_networks_sizes(shape, source, fused):
    assert_as_accurate(Chain(shape, 4 * shape[1], source=source, twice=True), fused, torch.bfloat16)
