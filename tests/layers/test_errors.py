"""Bad input: an error that names the cause, with no kernel launched and no buffer changed."""

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn import functional

pytestmark = pytest.mark.launches_nothing

SPOILERS = {
    "length": lambda t: torch.cat([t, t]),
    "dtype": lambda t: t.long() if t.dim() > 1 else t.double(),
    "device": lambda t: t.cpu() if t.is_cuda else t.to("meta"),
}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize("name", ["running_mean", "running_var", "weight", "bias", "residual"])
def test_wrong_argument_is_named(device, name, fault):
    layer, x = fusedbn.BatchNorm1d(4, momentum=None).to(device), torch.randn(3, 4, device=device)
    residual = SPOILERS[fault](x) if name == "residual" else None
    if name != "residual":
        spoiled = SPOILERS[fault](getattr(layer, name).detach())
        setattr(layer, name, spoiled if name.startswith("running") else nn.Parameter(spoiled))
    with pytest.raises(RuntimeError, match=name):
        layer(x, residual)
    assert layer.num_batches_tracked == 0


def _learned_mean(layer, x):
    layer.running_mean.requires_grad_()
    return layer(x)


def _zero_mean_only(module, x):
    return module.batch_norm(x, x.new_zeros(4), None, training=True)


BAD_CALLS = {
    "one value": lambda layer, _, x: layer(x[:1]),
    "dimensions": lambda layer, _, x: layer(x[..., None, None]),
    "channels": lambda layer, _, x: layer(x[:, :3]),
    "integers": lambda _, module, x: module.batch_norm(x.long(), None, None, training=True),
    "float64 input": lambda layer, _, x: layer(x.double()),
    "no statistics in eval": lambda _, module, x: module.batch_norm(x, None, None),
    "one statistic": lambda _, module, x: _zero_mean_only(module, x),
    "no momentum": lambda _, module, x: module.batch_norm(x, None, None, training=True, momentum=None),
    "learned statistics": lambda layer, _, x: _learned_mean(layer, x),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_exception_type_is_pytorchs(device, fault):
    x = torch.randn(3, 4)
    with pytest.raises(Exception) as stock:
        BAD_CALLS[fault](nn.BatchNorm1d(4), nn.functional, x)
    layer = fusedbn.BatchNorm1d(4).to(device)
    with pytest.raises(stock.type):
        BAD_CALLS[fault](layer, functional, x.to(device))
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()


@pytest.mark.parametrize(
    ("activation", "error"), [("tanh", ValueError), (nn.Tanh(), TypeError), (torch.relu, TypeError)]
)
def test_unknown_activation_lists_the_known_ones(device, activation, error):
    with pytest.raises(error, match="relu, silu"):
        fusedbn.BatchNorm1d(4).to(device)(torch.randn(3, 4, device=device), activation=activation)


@pytest.mark.parametrize(
    "options", [{"rmax": 0.5}, {"dmax": -1}, {"schedule": (10, 5, 20)}, {"schedule": (1, 2)}], ids=str
)
def test_renorm_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fusedbn.BatchRenorm1d(4, **options)


def test_backward_arguments(device):
    x, vector = torch.randn(3, 4, device=device), torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="grad_out"):
        functional.batch_norm_backward(x[:2], x, None, None, None, vector, vector, True, 0, [True] * 3)
    with pytest.raises(RuntimeError, match="save_invstd"):
        functional.batch_norm_backward(x, x, None, None, None, vector, vector[:3], True, 0, [True] * 3)
    with pytest.raises(RuntimeError, match="running_mean"):
        functional.batch_norm_backward(x, x, None, None, None, vector, vector, False, 0, [True] * 3)
    with pytest.raises(RuntimeError, match="mean"):
        functional.channel_dot(x, x, vector[:2])
