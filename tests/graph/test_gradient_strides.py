"""A model that the backend moves to channels-last still gives the gradients' strides of the stock one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusedbn._graph import layout_choice
from tests.graph.support import Block, Compiled, assert_same_step, batch, twins, widest
from tests.source.support import Written

pytestmark = [pytest.mark.usefixtures("without_tf32")]


@pytest.fixture
def always_moves(monkeypatch):
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)


def gradients(run, model, x, create_graph):
    leaves = [x.clone().requires_grad_(), *model.parameters()]
    found = torch.autograd.grad(
        run(leaves[0]).sin().sum(), leaves, create_graph=create_graph, allow_unused=True
    )
    return [gradient for gradient in found if gradient is not None]


def assert_same_strides(stock, run, model, x, create_graph):
    actual = gradients(run, model, x, create_graph)
    expected = gradients(stock, stock, x.to(next(stock.parameters())), create_graph)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_dtype=False, check_stride=True)


def unit(m, x):
    return F.silu(m.bn(m.wide(x)))


FUNCTIONS = {
    "a chain": lambda m, x: m.conv(unit(m, x)),
    "a shortcut": lambda m, x: m.conv(m.bn(m.wide(x * x)) + x),
    "a factor": lambda m, x: m.conv(unit(m, x.detach()) * x * m.scale + x[0]),
    "a part of a cat": lambda m, x: m.conv(torch.cat([unit(m, x.detach()), x])),
    "a slice of the channels": lambda m, x: m.conv(unit(m, torch.cat([x, x], 1)[:, 3:11])),
    "a crop": lambda m, x: m.conv(unit(m, x[:, :, 1:, 1:])),
    "a view between": lambda m, x: m.conv(unit(m, x).view(x.shape) * x),
    "a transposed convolution": lambda m, x: m.conv(m.bn(F.conv_transpose2d(x, m.wide.weight))),
    "a checkpoint": lambda m, x: m.conv(checkpoint(unit, m, x, use_reentrant=False)),
}


@pytest.mark.kernel
@pytest.mark.parametrize("name", FUNCTIONS)
def test_without_inductor(name, kernels, always_moves):
    stock, model = twins(Block(FUNCTIONS[name]), kernels, widest(kernels))
    compiled, x = Compiled(model), batch(kernels, widest(kernels))
    for create_graph in (False, True):
        assert_same_strides(stock, compiled, model, x, create_graph)


class ViewsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return (grad.view(grad.size(0), -1) * 2).view(grad.shape)


@pytest.mark.kernel
@pytest.mark.parametrize("form", ["alone", "traced"])
def test_a_function_in_the_graph_can_view_its_gradient(form, kernels, always_moves, any_size):
    def function(m, x):
        y = F.conv2d(ViewsItsGradient.apply(x), ViewsItsGradient.apply(m.wide.weight), padding=1)
        return m.conv(F.silu(m.bn(y)))

    stock, model = twins(Block(function), kernels, widest(kernels))
    assert_same_step(stock, Compiled(model, form), batch(kernels, widest(kernels)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_written_file(create_graph, device, tmp_path, always_moves):
    constructor = (
        "self.last, self.up = nn.Conv2d(channels, channels, 3, padding=1), nn.ConvTranspose2d(channels, 2, 2)"
    )
    written = Written(tmp_path, "return self.up(self.last(F.silu(self.bn(self.conv(x)) + x)))", constructor)
    assert "product=fused.contiguous_gradient(self.conv)" in written.forward
    for channels in (4, 8):  # The layers are still read when they are called.
        reference, ours = written.pair(channels, device=device)
        assert_same_strides(
            reference, ours, ours, torch.randn(3, channels, 6, 6, device=device), create_graph
        )
