"""A `cat` whose parts a 1x1 convolution reads in place, with a norm between them or without."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusedbn import fused
from fusedbn._fusions import cat
from fusedbn._fusions.producers import convolved_after
from fusedbn._fusions.product import Geometry
from fusedbn._norm import normalize
from fusedbn.extensions.loader import OPS
from tests.fusions.test_kernels import stock
from tests.graph import support
from tests.graph.support import C, Compiled, batch, twins
from tests.mobile.support import assert_as_accurate, norm_of, results_of

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]

NEVER_STORED = "cat (never stored)"


class Dense(NamedTuple):
    """Each layer reads all the parts before it. The first two are views of one tensor."""

    widths: tuple = (8, 40, 24)
    plane: tuple = (3, 7, 5)
    activation: object = "silu"
    normalizes: bool = True
    training: bool = True
    readers: int = 8
    backward: str = "_second_steps"
    operator: str = "_stored1x1"

    @property
    def calls_cudnn(self):
        return self.readers == 1

    def __call__(self, run):
        x = run.leaf((self.plane[0], 2 * self.widths[0], *self.plane[1:]), shift=3.0)
        features = list(x.chunk(2, 1))[::-1]
        parts = [] if run.is_stock else [cat.part(features[0], self.readers)]
        for width in self.widths[1:]:
            channels = sum(feature.size(1) for feature in features)
            weight = run.leaf((width, channels, 1, 1))
            noise = run.draw(
                (self.plane[0], width, *self.plane[1:])
            )  # A zero weight would leave a constant channel.
            if run.is_stock:
                y = torch.cat(features, 1)
                y = stock(*norm_of(run, y, self.activation, self.training)) if self.normalizes else y
                features.append(stock(*norm_of(run, F.conv2d(y, weight), None, self.training)) + noise)
                continue
            parts.append(cat.part(features[-1], self.readers))
            held = cat.joined(parts)
            if self.normalizes:
                held = cat.normalize_parts(
                    held.parts, *norm_of(run, held.value, self.activation, self.training)
                )
            layer = norm_of(run, held.value, None, self.training, channels=width)
            features.append(normalize(*convolved_after(held, *layer, weight, Geometry(1, 0, 1, 1))) + noise)
        return features[:1:-1]


@pytest.mark.parametrize(
    "chain",
    [
        Dense(),
        Dense((8, *[8] * 8), (2, 3, 3), "relu"),
        Dense((72, 104, 16), (2, 3, 4)),
        Dense(training=False),
        Dense(normalizes=False, backward="_stored1x1_plain_backward"),
        Dense(readers=1),  # The second layer then stores its cat.
    ],
    ids=str,
)
def test_each_kind(chain, kernels):
    assert_as_accurate(chain, kernels, torch.bfloat16)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    "settings", [{"order": 2}, {"frozen": (0,)}, {"frozen": (0, 1, 2, 3, 4, 5)}], ids=str
)
def test_second_derivatives_and_frozen_tensors(settings, normalizes, kernels):
    chain = Dense((8, 16, 8), normalizes=normalizes, backward="_stored1x1")
    assert_as_accurate(chain, kernels, torch.bfloat16, **settings)


def test_a_part_is_measured_once_and_its_gradient_written_once(kernels):
    used = assert_as_accurate(Dense((8, 8, 8, 8)), kernels, torch.bfloat16)
    assert used.count("_moments") == used.count("_second_steps") == 4


def test_results_repeat_bit_for_bit(kernels):
    first, second = (results_of(Dense(plane=(4, 12, 12)), kernels, torch.bfloat16, "ours") for _ in "12")
    assert all(map(torch.equal, first, second))


def test_a_constant_gradient_cancels(kernels):
    x = (
        batch(kernels, torch.bfloat16, (4, C, 6, 5))
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
    )
    first, second = nn.BatchNorm2d(2 * C, device=kernels), nn.BatchNorm2d(C, device=kernels).eval()
    held = fused.batch_norm(fused.joined([fused.part(x, 2)] * 2), first, defer_for="convolution")
    y = fused.batch_norm(held, second, product=nn.Conv2d(2 * C, C, 1, device=kernels, dtype=x.dtype))
    assert held.parts and torch.autograd.grad(y, x, torch.full_like(y, 3))[0].abs().max() < 1e-5


@pytest.mark.launches_nothing
def test_parts_that_do_not_fit_get_the_error_of_cat(kernels):
    parts = [torch.ones(2, side, 4, C, device=kernels).bfloat16().movedim(-1, 1) for side in (3, 4)]
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        fused.joined(parts)


class DenseBlock(nn.Module):
    """`meddle` may do something to the features after each layer."""

    def __init__(self, depth=3, meddle=lambda features: None):
        super().__init__()
        self.meddle, self.layers = meddle, nn.ModuleList()
        for width in range(C, C * depth + 1, C):
            narrowing = (
                nn.BatchNorm2d(width),
                nn.SiLU(),
                nn.Conv2d(width, C, 1, bias=False),
                nn.BatchNorm2d(C),
            )
            self.layers.append(nn.Sequential(*narrowing, nn.SiLU(), nn.Conv2d(C, C, 3, padding=1)))
        self.end = nn.Sequential(nn.Conv2d(C * depth + C, C, 1), nn.BatchNorm2d(C))

    def forward(self, x):
        features = [
            x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
        ]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
            self.meddle(features)
        return self.end(torch.cat(features, dim=-3))


@pytest.fixture
def images(kernels, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.inductor.FEWEST_ELEMENTS", 0)
    for fusion, answer in (("cat", True), ("conv1x1", False)):
        monkeypatch.setattr(f"fusedbn._fusions.{fusion}.is_faster", lambda *_, answer=answer: answer)
    torch.compiler.reset()
    return batch(kernels, torch.float32, (3, C, 6, 5)).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("form", ["alone", "traced", "inductor"])
def test_the_backend_stores_no_cat_of_a_dense_block(form, images):
    original, model = twins(DenseBlock(), images.device.type, torch.float32)
    compiled = Compiled(model, form, dynamic=form == "traced")
    support.assert_as_accurate(original, compiled, images)
    assert sum(NEVER_STORED in pattern for pattern in compiled.patterns[:7]) == 4


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_the_second_steps_add_the_gradient_of_a_stored_cat(form, images, monkeypatch):
    block, names = DenseBlock(), support.spy_on(monkeypatch, cat, "_second_name_of")
    block.end = nn.Sequential(nn.BatchNorm2d(4 * C), nn.SiLU())
    original, model = twins(block, images.device.type, torch.float32)
    support.assert_as_accurate(original, Compiled(model, form), images)
    assert len(names) >= 3


@pytest.mark.parametrize(
    "view", [lambda it: it[:, 8:32], lambda it: it[:, 4:28], lambda it: it[:, :24].contiguous()]
)
def test_a_plain_gradient_may_lie_in_any_way(view, kernels):
    assert cat.cat_kernels()
    x, wide = (batch(kernels, torch.bfloat16, (3, 7, 5, width)).movedim(-1, 1) for width in (24, 40))
    doubling = torch.full((7, 24), 2.0, device=kernels)
    assert torch.equal(OPS._second_steps(x, [x], [doubling], [None], view(wide)), 2 * x + view(wide))


@pytest.mark.parametrize("change", [lambda it: it[1].mul_(2), lambda it: it[-1][:, :2].sigmoid_().detach()])
def test_a_part_that_is_changed_is_copied_by_its_cat(change, images):
    original, model = twins(DenseBlock(meddle=change), images.device.type, torch.float32)
    with torch.no_grad(), torch.autocast(images.device.type, torch.bfloat16):
        torch.testing.assert_close(Compiled(model, "alone")(images), original(images), atol=0.1, rtol=0.05)


def test_an_input_may_be_changed_before_backward(images):
    model, gradients = DenseBlock(2).to(images.device, torch.bfloat16), []
    compiled = Compiled(model, "alone")
    for changes in (False, True):
        y = compiled(x := images.detach().bfloat16())
        x.add_(changes)
        gradients.append(torch.autograd.grad(y, model.parameters(), y.detach().cos()))
    assert NEVER_STORED in compiled.patterns[0] and all(map(torch.equal, *gradients))


def test_saved_memory_grows_linearly_with_the_depth(images):
    def saved_bytes(depth):
        kept, model = {}, Compiled(DenseBlock(depth).to(images.device, torch.bfloat16), "alone")

        def note(tensor):
            if tensor.dim() == 4 and tensor.shape[2:] == images.shape[2:]:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        model(x := images.bfloat16().requires_grad_())
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        return sum(kept.values())

    sizes = [saved_bytes(depth) for depth in (1, 2, 3)]
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0


@pytest.mark.gpu
def test_at_a_networks_sizes(kernels):
    assert_as_accurate(Dense((128, 32, 32, 128), (16, 28, 28), "relu"), kernels, torch.bfloat16)
