"""Frozen layers and Batch Renormalization under the backend. tests/distributed has the synchronised ones."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedbn
from tests.convert.helpers import randomise, step
from tests.graph.support import (
    Block,
    Bottleneck,
    C,
    Compiled,
    assert_as_accurate,
    assert_same_step,
    batch,
    rows,
    twins,
    widest,
)
from tests.oracle import Unfused

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32", "any_size", "never_stored")]


class Frozen(nn.Module):
    """As torchvision and Hugging Face spell it."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def coefficients(self):
        weight, bias, mean, variance = (buffer.reshape(1, -1, 1, 1) for buffer in self.buffers())
        scale = weight * (variance + 1e-3).rsqrt()
        return scale, bias - mean * scale

    def forward(self, x):
        scale, shift = self.coefficients()
        return x * scale + shift


class FrozenInTheInputsType(Frozen):
    """As detectron2 does."""

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        shift = self.bias - self.running_mean * scale
        return x * scale.reshape(1, -1, 1, 1).to(x.dtype) + shift.reshape(1, -1, 1, 1).to(x.dtype)


def frozen(model, kind=Frozen):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.BatchNorm2d):
                setattr(parent, name, kind(layer.num_features))
    return model


def backbone(kind=Frozen):
    """Its last convolution stands for a detector's neck."""
    blocks = Bottleneck(C, C, 2, nn.ReLU), Bottleneck(4 * C, C, 1, nn.ReLU)
    return frozen(nn.Sequential(*blocks, nn.Conv2d(4 * C, C, 1)), kind)


@pytest.mark.parametrize("kind", [Frozen, FrozenInTheInputsType])
def test_a_frozen_layer_has_the_fusions_of_any_other(kind, kernels):
    block = Block(lambda m, x: m.other(m.conv(y := F.max_pool2d(m.bn(m.wide(x)).relu(), 2))) + y, kind)
    stock, model = twins(block, kernels, widest(kernels))
    assert_same_step(stock, compiled := Compiled(model, fullgraph=True), rows(kernels))
    assert compiled.patterns == ["conv + Frozenbn + relu + max-pool + two gradients", "conv + Frozenbn + add"]
    assert [site.name for site in compiled.sites] == ["bn", "other"]


@pytest.mark.parametrize(
    ("kind", "form"), [(Frozen, "alone"), (Frozen, "traced"), (FrozenInTheInputsType, "alone")]
)
def test_a_frozen_backbone_under_autocast(kind, form, kernels):
    stock = randomise(backbone(kind)).to(kernels)
    for layer in filter(lambda layer: isinstance(layer, Frozen), stock.modules()):
        layer.weight.mul_(0.1)  # No value is then near zero, where rounding would flip a ReLU's gate.
        layer.bias.copy_(torch.where(layer.bias > -0.2, 2.0, -7.0))
    model = copy.deepcopy(stock)
    assert_as_accurate(stock, compiled := Compiled(model, form), rows(kernels).float(), torch.float16)
    assert sum("(never stored) + Frozenbn" in pattern for pattern in compiled.patterns) == 5


def read_in_both_types(m, x):
    y = F.silu(m.bn(m.conv(x)), inplace=True)
    return m.wide(y) + y.square()


def changed_after_it_is_read(m, x):
    y = m.bn(m.conv(x))
    view = y[:, :1]
    return m.wide(y.relu_()) + view


@pytest.mark.may_use_aten
@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (read_in_both_types, True),
        (changed_after_it_is_read, False),
        (lambda m, x: m.bn(m.conv(x)).relu(), False),
        (lambda m, x: m.wide((m.bn(m.conv(x)) + x).relu()), False),
    ],
)
def test_a_promoted_result_stays_narrow_only_where_a_convolution_rounds_it(function, is_fused, kernels):
    stock, model = twins(Block(function, Frozen), kernels, torch.float32)
    assert_as_accurate(stock, compiled := Compiled(model), rows(kernels).float(), torch.float16)
    assert [site.fused for site in compiled.sites] == [is_fused]
    assert is_fused or "no 16-bit convolution" in compiled.reasons


def scaled_input_is_used(m, x):
    scale, shift = m.bn.coefficients()
    scaled = m.conv(x) * scale
    return (scaled + shift).relu() + scaled


def mean_moves_between(m, x):
    scale, shift = m.bn.coefficients()
    m.bn.running_mean.add_(1)
    return m.conv(x) * scale + shift


def input_changes_later(m, x):
    y = m.bn(z := m.conv(x)).relu()
    return y + z.mul_(2)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (scaled_input_is_used, "other uses"),
        (mean_moves_between, "comes between"),
        (input_changes_later, "may be changed"),
        (lambda m, x: m.bn(m.conv(x)[:, :1]), "another size"),
        (lambda m, x: m.bn(m.conv(x).flatten(0, 1)[:C]), "another size"),
    ],
)
def test_arithmetic_that_is_no_batch_norm_is_left(function, reason, kernels):
    stock, model = twins(Block(function, Frozen), kernels)
    assert_same_step(stock, compiled := Compiled(model), batch(kernels))
    assert reason in compiled.reasons


def test_frozen_buffers_may_be_written_before_backward(kernels):
    """DDP broadcasts them at each forward."""
    stock, model = twins(Block(lambda m, x: m.bn(m.wide(x)).relu(), Frozen), kernels)
    x = batch(kernels)
    for block, run in ((stock, stock), (model, Compiled(model))):
        y = run(x)
        for buffer in block.bn.buffers():
            buffer.add_(1)
        y.square().sum().backward()
    torch.testing.assert_close(model.wide.weight.grad, stock.wide.weight.grad)


@pytest.mark.parametrize("spelt_out", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_converting_first_saves_no_more(spelt_out, kernels):
    def saved_bytes(model):
        storages = set()
        with (
            torch.autograd.graph.saved_tensors_hooks(
                lambda t: storages.add(t.untyped_storage()) or t, lambda t: t
            ),
            torch.autocast(kernels, torch.bfloat16),
        ):
            Compiled(model, "traced")(rows(kernels).float())
        return sum(storage.nbytes() for storage in storages)

    model = nn.Sequential(Bottleneck(C, C, 1, nn.ReLU), nn.Conv2d(4 * C, C, 1)).eval()
    model = (frozen(model, torchvision_layer()) if spelt_out else model).to(kernels)
    assert 0 < saved_bytes(fusedbn.convert(copy.deepcopy(model))) <= saved_bytes(model)


def torchvision_layer():
    return pytest.importorskip("torchvision").ops.FrozenBatchNorm2d


def renorm(channels):
    layer = fusedbn.BatchRenorm2d(channels, momentum=0.1, rmax=1.5, dmax=0.5, schedule=(0, 0, 0))
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_std):
        tensor.detach().uniform_(0.5, 1.5)
    return layer


def pooled_and_gated(m, x):
    y = m.other(m.conv(F.max_pool2d(m.bn(m.wide(x) * m.scale).relu(), 2)))
    return y * y.mean((2, 3), keepdim=True).sigmoid()


@pytest.mark.parametrize(
    ("form", "function"),
    [
        ("alone", pooled_and_gated),
        ("traced", pooled_and_gated),
        ("traced", lambda m, x: checkpoint(pooled_and_gated, m, x, use_reentrant=False)),
        ("alone", lambda m, x: checkpoint(pooled_and_gated, m, x, use_reentrant=False)),
    ],
)
def test_renorm_has_the_fusions_of_batch_norm(form, function, kernels):
    stock, model = twins(Block(function, renorm), kernels, widest(kernels))
    stock.function, stock.bn, stock.other = pooled_and_gated, Unfused(stock.bn), Unfused(stock.other)
    stock.double()
    compiled = Compiled(model, form, fullgraph=True)
    for training in (True, True, False)[: 2 + (form == "alone")]:
        x = rows(kernels)
        stock.train(training), model.train(training)
        actual, expected = step(compiled, x), step(stock, x.double())
        values = [*actual.values()], [*expected.values()]
        torch.testing.assert_close(*values, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert compiled.patterns[:2] == [
        "conv + scale + BatchRenorm + relu + max-pool",
        "conv + BatchRenorm + mean + gate",
    ]


@pytest.mark.launches_nothing
def test_a_layer_that_is_out_of_reach_has_a_line_with_the_cure(kernels):
    model, x = nn.Sequential(nn.BatchNorm2d(C), nn.ReLU()).to(kernels), batch(kernels, torch.float32)
    (exported := Compiled(torch.export.export(model, (x,)).module()))(x)
    assert exported.patterns == ["not fused"] and "Cure: compile the model itself" in exported.reasons
    block = Block(lambda m, x: m.bn(m.conv(x)), lambda size: nn.BatchNorm2d(size, momentum=None))
    (broken := Compiled(block.to(kernels)))(x)
    assert "Cure: call fusedbn.convert(model)" in broken.reasons


@pytest.mark.slow
def test_inductor_takes_a_layer_without_buffers(kernels):
    block = Block(
        lambda m, x: F.max_pool2d(m.bn(x), 2), lambda n: nn.BatchNorm2d(n, track_running_stats=False)
    )
    stock, model = twins(block, kernels, widest(kernels))
    assert_same_step(stock, compiled := Compiled(model, "inductor"), rows(kernels))
    assert compiled.patterns == ["bn + max-pool"]
