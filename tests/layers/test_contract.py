"""The layers beside the installed PyTorch's."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedbn
from tests.oracle import assert_near

SHAPES = {"1d": (6, 4, 5), "2d": (3, 4, 5, 2), "3d": (2, 4, 3, 2, 3)}


def pair(device, kind="2d", **options):
    """Ours, and PyTorch's in float64, with the same random state."""
    ours = getattr(fusedbn, f"BatchNorm{kind}")(4, **options)
    stock = getattr(nn, f"BatchNorm{kind}")(4, **options)
    for tensor in (*ours.parameters(), *ours.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 2)
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock.to(device, torch.float64)


def assert_same_step(
    ours, stock, device, shape=SHAPES["2d"], call=lambda layer, x: layer(x), input_grad=True
):
    x, dy = torch.randn(shape, device=device) + 1, torch.randn(shape, device=device)
    found = []
    for layer, dtype in ((ours, torch.float32), (stock, torch.float64)):
        leaf = x.to(dtype, copy=True).requires_grad_(input_grad)
        y = call(layer, leaf)
        wanted = [tensor for tensor in (leaf, *layer.parameters()) if tensor.requires_grad]
        found.append([y, *torch.autograd.grad(y, wanted, dy.to(dtype)), *layer.buffers()])
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected, roundings=16, scale=1, eps=torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.3}],
    ids=str,
)
def test_training_then_eval(device, kind, options):
    ours, stock = pair(device, kind, **options)
    assert isinstance(ours, type(stock))
    for training in (True, True, True, False):
        assert_same_step(ours.train(training), stock.train(training), device, SHAPES[kind])


def test_settings_are_read_on_every_call(device):
    ours, stock = pair(device)
    changes = [
        ("eps", 0.5),
        ("momentum", 0.7),
        ("momentum", None),
        ("track_running_stats", False),
        ("training", False),
    ]
    for name, value in [*changes, ("running_mean", None)]:
        for layer in (ours, stock):
            setattr(layer, name, value)
            layer.running_var = None if layer.running_mean is None else layer.running_var
        assert_same_step(ours, stock, device)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("frozen", [["weight"], ["bias"], ["weight", "bias"], ["input"]], ids=str)
def test_only_some_gradients_are_needed(device, frozen, training):
    ours, stock = pair(device)
    for layer in (ours, stock):
        for name, parameter in layer.train(training).named_parameters():
            parameter.requires_grad_(name not in frozen)
    assert_same_step(ours, stock, device, input_grad="input" not in frozen)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("varied", [0, 1], ids=["input", "residual"])
def test_only_one_of_input_and_residual_needs_a_gradient(device, varied, activation):
    fixed = torch.randn(SHAPES["2d"], device=device)

    def call(layer, leaf):
        x, residual = (fixed.to(leaf.dtype), leaf) if varied else (leaf, fixed.to(leaf.dtype))
        if isinstance(layer, fusedbn.BatchNorm2d):
            return layer(x, residual, activation)
        return getattr(nn.functional, activation)(layer(x) + residual)

    assert_same_step(*pair(device), device, call=call)


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x) * layer(x.square()),
        lambda layer, x: layer(x).mul_(2).relu_(),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    ],
    ids=["twice", "output-changed-in-place", "checkpointed"],
)
def test_ways_of_calling(device, call):
    assert_same_step(*pair(device), device, call=call)


def test_running_statistics_keep_their_version(device):
    layer = pair(device)[0]
    versions = layer.running_mean._version, layer.running_var._version
    layer(torch.randn(SHAPES["2d"], device=device))
    assert (layer.running_mean._version, layer.running_var._version) == versions


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_without_autograd(device, training, mode):
    ours, stock = (layer.train(training) for layer in pair(device))
    x = torch.randn(SHAPES["2d"], device=device)
    with mode():
        assert_near(ours(x, x, "relu"), (stock(x.double()) + x).relu())
    assert_near(ours.running_var, stock.running_var)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("kind", [fusedbn.BatchNorm2d, fusedbn.BatchRenorm2d])
@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3)], ids=str)
def test_empty_batch(device, shape, kind):
    layer = kind(4).to(device)
    y = layer(torch.empty(shape, device=device, requires_grad=True), activation="relu")
    y.sum().backward()
    assert y.shape == shape and layer.num_batches_tracked == 1
    assert not layer.running_mean.any() and not layer.weight.grad.any() and not layer.bias.grad.any()


def test_without_bias(device):
    ours, stock = fusedbn.BatchNorm2d(4, bias=False).to(device), nn.BatchNorm2d(4).to(device, torch.float64)
    stock.bias = None
    ours.reset_parameters()
    assert "bias" not in ours.state_dict()
    assert_same_step(ours, stock, device)


def test_copies_and_checkpoints(device):
    ours, stock = pair(device)
    stored = io.BytesIO()
    torch.save(stock.state_dict(), stored)
    loaded = fusedbn.BatchNorm2d(4).to(device)
    loaded.load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
    assert list(ours.state_dict()) == list(stock.state_dict())
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), loaded):
        assert type(clone) is fusedbn.BatchNorm2d
        assert_same_step(clone, copy.deepcopy(stock), device)


@pytest.mark.parametrize("kind", [fusedbn.BatchNorm2d, fusedbn.BatchRenorm2d, fusedbn.SyncBatchNorm])
def test_meta_device(kind):
    x = torch.empty(2, 4, 3, 3, device="meta").contiguous(memory_format=torch.channels_last)
    y = kind(4, device="meta")(x, x, "relu")
    assert y.is_meta and y.stride() == x.stride()


def test_autocast_and_grad_scaler(device):
    model = nn.Sequential(nn.Linear(4, 8), fusedbn.BatchNorm1d(8)).to(device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=4.0)
    for overflow in (True, False):
        before = model[1].weight.detach().clone()
        with torch.autocast(device, torch.float16):
            y = model(torch.randn(16, 4, device=device))
        dy = torch.randn(16, 8, device=device)
        dy[3, 2] = 1e9 if overflow else 0
        optimizer.zero_grad()
        scaler.scale((y * dy).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert y.dtype == torch.float16 and torch.equal(model[1].weight, before) == overflow
