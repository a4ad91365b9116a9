import copy

import pytest
import torch

import fusedbn
from tests.convert.blocks import C

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has removed it
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")


def randomise(model):
    """Parameters and statistics that hide nothing, as ones and zeros would."""
    with torch.no_grad():
        for layer in model.modules():
            if getattr(layer, "running_var", None) is not None:
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.5)
                layer.running_mean.normal_(0, 0.5)
                layer.running_var.uniform_(0.5, 1.5)
    return model


def pair(model, **options):
    """The float64 model, and a converted copy of it."""
    stock = randomise(model).double()
    return stock, fusedbn.convert(copy.deepcopy(stock), **options)


def example(shape=(3, C, 5, 5)):
    return torch.randn(shape, dtype=torch.float64)


def step(model, x):
    """Everything that one forward and backward produce, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    input = leaf.clone()
    y = model(input)
    y.backward(torch.randn(y.shape, dtype=torch.float64).to(y))
    results = {
        "output": y,
        "input afterwards": input,
        "input gradient": leaf.grad,
        **dict(model.named_buffers()),
    }
    results.update({f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None})
    return {name: None if value is None else value.detach().clone() for name, value in results.items()}


def assert_same(stock, converted, x=None, device="cpu"):
    x = (example() if x is None else x).to(device)
    stock, converted = stock.to(device), converted.to(device)
    for training in (True, False):
        actual, expected = step(converted.train(training), x), step(stock.train(training), x)
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    stock.train()
    converted.train()


def relative_error(stock, converted, x):
    """The largest error in the output, a gradient or a buffer, relative to that tensor's size."""
    actual, expected = step(converted, x), step(stock, x)
    assert actual.keys() == expected.keys()
    return max(((actual[k] - v).abs().max() / v.abs().max().clamp(min=1)).item() for k, v in expected.items())


def patterns(model, *inputs):
    """What each BatchNorm call is fused with, such as "add + relu", or "" for nothing."""
    report = fusedbn.explain(model, *inputs)
    return [site.pattern.removeprefix("BatchNorm").removeprefix(" + ") for site in report.sites]
