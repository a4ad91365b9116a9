"""The route of large CPU tensors: its tiles, its eval, its higher derivatives, and the layers' contract."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusedbn
from fusedbn._norm import on_cpu
from tests.layers import test_accuracy, test_contract, test_ensembles, test_renorm, test_shapes
from tests.oracle import ACTIVATIONS, DTYPES, Step, Unfused, assert_near, in_layout, randomized


@pytest.fixture(autouse=True)
def _no_tensor_is_small(monkeypatch):
    monkeypatch.setattr(on_cpu, "_SMALL_ELEMENTS", 0)


@pytest.fixture
def device():
    return "cpu"


# These files' tensors are mostly small, so their tests run again here.
for module in (test_accuracy, test_contract, test_ensembles, test_renorm, test_shapes):
    globals().update({name: test for name, test in vars(module).items() if name.startswith("test_")})


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(7, 3, 2, 2), (3, 11, 3, 3), (2, 2, 9, 9), (5, 50), (1, 1, 90)], ids=str)
def test_tiles_cut_every_dimension(shape, layout, monkeypatch):
    monkeypatch.setattr(on_cpu, "_TILE_ELEMENTS_PER_THREAD", max(40 // torch.get_num_threads(), 1))
    for renorm in (False, True):
        Step.random("cpu", shape, layout=layout, renorm=renorm).check()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("mean", [0.0, 3.9, 30.0, 10_000.0])
def test_eval_loses_nothing_to_a_large_mean(mean, layout):
    layer, x = fusedbn.BatchNorm2d(8).eval(), in_layout(torch.randn(16, 8, 12, 12) + mean, layout)
    layer.running_mean.fill_(mean)
    layer.running_var.uniform_(0.97, 1.1)
    with torch.no_grad():
        y = layer(x)
    assert y.stride() == x.stride() and (y - Unfused(layer)(x.double())).abs().max() <= 4e-6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_eval_without_autograd_changes_no_input(activation, dtype):
    layer, inputs = randomized(fusedbn.BatchNorm1d(4)).to(dtype).eval(), torch.randn(2, 9, 4, dtype=dtype)
    before = inputs.clone()
    with torch.no_grad():
        y = layer(*inputs, activation)
    assert_near(y, Unfused(layer)(*inputs.double(), activation), roundings=4 if dtype.itemsize > 2 else 0.51)
    assert y.dtype == dtype and torch.equal(inputs, before)


def test_a_fused_output_may_be_changed_in_place(device):
    layer, x = fusedbn.BatchNorm1d(4).to(device), torch.randn(9, 4, device=device, requires_grad=True)
    expected = torch.autograd.grad(Unfused(layer)(x.double(), None, "relu").sum() * 2, x)[0]
    assert_near(torch.autograd.grad(layer(x, None, "relu").mul_(2).sum(), x)[0], expected, scale=1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [fusedbn.BatchNorm1d, fusedbn.BatchRenorm1d])
def test_second_and_batched_derivatives_in_float32(kind, training):
    layer = randomized(kind(4)).train(training)
    x, dy, found = torch.randn(9, 4), torch.randn(2, 9, 4), []
    for module, dtype in ((Unfused(layer), torch.float64), (layer, torch.float32)):
        leaves = [x.to(dtype, copy=True).requires_grad_(), *module.parameters()]
        y = module(leaves[0], None, "silu")
        batched = torch.autograd.grad(y, leaves, dy.to(dtype), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, leaves, dy[0].to(dtype), create_graph=True)
        found.append([*batched, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)])
    for expected, actual in zip(*found, strict=True):
        assert_near(actual, expected, roundings=64, scale=1)


def test_a_tracer_sees_no_branch_on_values():
    layer = fusedbn.BatchNorm1d(4).eval()
    with torch.no_grad():
        traced = make_fx(layer)(torch.randn(3, 4))
        x = torch.randn(3, 4)
        assert_near(traced(x), Unfused(layer)(x.double()))
