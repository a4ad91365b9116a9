"""What the stock operators do not keep for backward may be changed in place before it."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fusedbn import functional
from tests.graph.support import Block, C, Compiled, batch, twins

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "never_stored")]


def projected(m, x):
    return F.silu(m.bn(m.conv(x)))


def by_function(m, x):
    arguments = functional.layer_arguments(m.bn)
    return functional.conv_batch_norm(x, m.conv.weight, m.conv.bias, **arguments, activation="silu")


def linear(m, x):
    return F.silu(m.flat(m.linear(x.movedim(1, -1).flatten(0, 2))))


def gated(m, x):
    return F.silu(m.bn(x)) * m.shift.expand(x.size(0), C, 1, 1).to(x.dtype).sigmoid()


# The function, whether it runs under autocast, what is frozen, and what is changed. Outside autocast, the
# model is bfloat16.
CASES = {
    "a 1x1 weight under autocast": (projected, True, [], "conv.weight"),
    "the same through the function": (by_function, True, [], "conv.weight"),
    "a Linear's weight under autocast": (linear, True, [], "linear.weight"),
    "the input of a frozen convolution": (projected, False, ["x", "conv"], "x"),
    "the weight of a frozen convolution": (projected, False, ["x", "conv"], "conv.weight"),
    "the input of a frozen Linear": (linear, False, ["linear"], "x"),
    "the weight of a first Linear": (linear, False, ["x"], "linear.weight"),
    "the bias before a scale": (lambda m, x: F.silu(m.bn(x) * m.scale), False, [], "bn.bias"),
    "a frozen weight before a scale": (
        lambda m, x: F.silu(m.bn(x) * m.scale),
        False,
        ["x", "bn"],
        "bn.weight",
    ),
    "the input of a frozen norm, before a scale": (lambda m, x: m.bn(x) * m.scale, False, ["x", "bn"], "x"),
    "before a residual": (
        lambda m, x: F.silu(m.bn(x) + m.shift * torch.ones_like(x)),
        False,
        ["x", "bn"],
        "x",
    ),
    "before a gate": (gated, False, ["x", "bn"], "x"),
}


def gradients(run, model, x, case, change):
    _, casts, frozen, changed = case
    x = x.clone().requires_grad_("x" not in frozen)
    for name in set(frozen) - {"x"}:
        model.get_submodule(name).requires_grad_(False)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=casts):
        y = run(x)
    with torch.no_grad():
        change(x if changed == "x" else model.get_parameter(changed))
    torch.manual_seed(1)
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    return torch.autograd.grad(y, leaves, torch.randn(y.shape).to(y), materialize_grads=True)


def assert_the_change_is_unseen(name, device, form):
    function, casts, *_ = case = CASES[name]
    dtype = torch.float32 if casts else torch.bfloat16
    stock, model = twins(Block(function), device, dtype)
    original = copy.deepcopy(model.state_dict())
    x = batch(device, dtype).contiguous(memory_format=torch.channels_last)
    compiled = model if function is by_function else Compiled(model, form)
    stock.function = projected if function is by_function else function
    gradients(stock, stock, x, case, torch.Tensor.neg_)  # The stock model allows it.
    expected = gradients(compiled, model, x, case, lambda tensor: None)
    for change in (lambda tensor: tensor.data.add_(3), lambda tensor: tensor.clamp_(-0.01, 0.01)):
        model.load_state_dict(original)
        torch.testing.assert_close(gradients(compiled, model, x, case, change), expected, rtol=0, atol=0)
    assert function is by_function or all(site.fused for site in compiled.sites)


@pytest.mark.parametrize("name", CASES)
def test_without_inductor(name, kernels):
    assert_the_change_is_unseen(name, kernels, "alone")


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiler_keeps_the_cast_weight(form, kernels):
    assert_the_change_is_unseen("a 1x1 weight under autocast", kernels, form)
