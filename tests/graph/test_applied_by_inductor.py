"""Sites whose statistics and backward are the kernels', while Inductor applies the coefficients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusedbn._fusions import parts
from tests.graph.support import (
    Block,
    C,
    Compiled,
    assert_as_accurate,
    assert_same_step,
    rows,
    spy_on,
    twins,
    widest,
)

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "without_tf32")]


def added_after_the_activation(m, x):
    return x + F.silu(m.bn(m.wide(x)))


def scaled_after_the_activation(m, x):
    return m.wide(m.bn(x).relu() * m.scale + m.shift)


def split_and_joined(m, x):
    first, second = F.silu(m.bn(m.wide(x))).chunk(2, 1)
    return torch.cat([first, second, second + m.of_half(second)], 1)


def pyramid(m, x):
    levels = [F.silu(m.bn(m.wide(x)))]
    levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
    return F.interpolate(torch.cat(levels, 1), scale_factor=1.5, mode="bilinear")


def two_norms(m, x):
    return F.silu(m.bn(m.wide(x)) + m.other(m.conv(x)))


def pair(function, device):
    block = Block(function)
    block.of_half = nn.Conv2d(C // 2, C // 2, 3, padding=1)
    return twins(block, device, widest(device))


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "function",
    [added_after_the_activation, scaled_after_the_activation, split_and_joined, pyramid, two_norms],
)
def test_results_and_gradients(function, form, kernels, monkeypatch):
    copies = spy_on(monkeypatch, parts, "dense") if form == "traced" else None
    stock, model = pair(function, kernels)
    compiled = Compiled(model, form, fullgraph=True)
    assert_same_step(stock, compiled, rows(kernels))
    assert compiled.sites[0].ending == ("what Inductor fuses",)
    assert copies is None or bool(copies) == (function is split_and_joined)


def pooled(m, x):
    y = F.max_pool2d(m.bn(x).relu(), 2)
    return m.wide(y) + m.conv(y)


def upsampled(m, x):
    return m.wide(F.interpolate(m.bn(x).relu(), scale_factor=2))


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("function", "plane", "kept"),
    [
        (scaled_after_the_activation, (6, 5), 2),  # the inputs of the norm and of the convolution
        (two_norms, (6, 5), 3),  # the inputs of the convolutions and of the norms
        (pooled, (3, 2), 1),  # the chosen inputs
        (upsampled, (12, 10), 0),
    ],
)
def test_what_is_computed_again_is_not_kept(function, plane, kept, form, kernels):
    (stock, model), x, saved = pair(function, kernels), rows(kernels), []
    compiled = Compiled(model, form)
    assert_same_step(stock, compiled, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        compiled(x.requires_grad_())
    assert saved.count((*x.shape[:2], *plane)) == kept


def test_in_a_checkpoint_the_buffers_move_once(kernels):
    stock, model = pair(added_after_the_activation, kernels)
    model.function = lambda m, x: checkpoint(added_after_the_activation, m, x, use_reentrant=False)
    compiled = Compiled(model, "traced", fullgraph=True)
    assert_same_step(stock, compiled, rows(kernels))
    assert compiled.sites[0].ending == ("what Inductor fuses",)


def test_a_result_that_is_stored_anyway_is_the_kernels(kernels):
    stock, model = pair(lambda m, x: (y := m.bn(x).relu()) + m.wide(y), kernels)
    compiled = Compiled(model, "traced")
    assert_same_step(stock, compiled, rows(kernels))
    assert compiled.patterns == ["bn + relu"]


def test_inductor_does_not_write_over_the_coefficients(kernels):
    """The scale's gradient has the size of one of their rows, and Inductor reuses what it has kept."""
    stock, model = pair(scaled_after_the_activation, kernels)
    assert_same_step(stock, Compiled(model, "inductor"), rows(kernels))


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_the_convolutions_of_a_head_get_dense_gradients(form, kernels):
    def head(m, x):
        return torch.cat([m.conv(m.bn(x).relu()).flatten(2), m.wide(x).flatten(2)], 2)

    (stock, model), x = pair(head, kernels), rows(kernels)
    compiled = Compiled(model, form)
    assert_same_step(stock, compiled, x)
    y = compiled(x.requires_grad_().clone())
    with ConvolutionGradients() as seen:
        y.backward(torch.randn_like(y))
    assert seen.strides == [x.stride()] * 2


class ConvolutionGradients(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.strides = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten.convolution_backward.default:
            self.strides.append(arguments[0].stride())
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_learned_scale_after_a_convolution_that_is_never_stored(form, kernels):
    block = Block(lambda m, x: m.other(m.wide(m.scale * F.silu(m.bn(m.conv(x))) + m.shift)))
    (stock, model), x, saved = twins(block, kernels, torch.float32), rows(kernels).float(), []
    compiled = Compiled(model, form)
    assert_as_accurate(stock, compiled, x)
    noting = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t)
    with noting, torch.autocast(kernels, torch.bfloat16):
        compiled(x.requires_grad_().clone())
    assert saved.count(x.shape) == 3  # the input, the activation's result, and the second norm's input
