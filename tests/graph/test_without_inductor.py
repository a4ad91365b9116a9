"""What Dynamo's graph leaves to a compiler is right without one."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.graph.support import Block, Compiled, assert_same_step, batch, check, twins

KEEP_CONVOLUTIONS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default]
)
CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": KEEP_CONVOLUTIONS},
    "reentrant": {"use_reentrant": True},
}


def noisy(m, x):
    y = F.silu(F.batch_norm(m.wide(x), None, None, m.bn.weight, training=True))
    return m.conv(F.dropout(y, 0.5) + torch.rand_like(y)).sin()


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_draws_the_same_numbers_again(kind, device):
    check(lambda m, x: checkpoint(noisy, m, x, **CHECKPOINTS[kind]), device, fullgraph=True)


def test_a_checkpoint_inside_another(device):
    def outer(m, x):
        return F.dropout(checkpoint(noisy, m, x, **CHECKPOINTS["selective"])).sin()

    check(lambda m, x: checkpoint(outer, m, x, use_reentrant=False), device)


def test_a_checkpoint_follows_its_policy():
    asked = []

    def policy(context, operator, *_, **__):
        asked.append(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    compiled = Compiled(lambda x: checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts))
    compiled(x := torch.ones(2, requires_grad=True))
    asked.clear()
    compiled(x)
    assert torch.ops.aten.sin.default in asked


class DoublesRelu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is F.relu else result


def rectified(m, x):
    return F.relu(m.conv(F.relu(m.bn(x))) + x)


def test_a_mode_around_the_call_applies_once(device):
    stock, model = twins(Block(rectified), device)
    compiled, x = Compiled(model), batch(device)
    with DoublesRelu():
        assert_same_step(stock, compiled, x)
        assert F.relu(torch.ones(())) == 2, "the mode has not been put back"
    assert_same_step(stock, compiled, x)


def test_a_mode_across_a_graph_break_applies_once(device):
    def function(m, x):
        with DoublesRelu():
            x = rectified(m, x)
            torch._dynamo.graph_break()
            return F.relu(m.other(x)).sin()

    check(function, device)


def test_the_default_device_holds():
    with torch.device("meta"):
        assert Compiled(lambda: torch.ones(2) * 2)().is_meta


def test_a_nested_region():
    region = torch.compiler.nested_compile_region(lambda x: F.dropout(x).sin())
    check(lambda m, x: region(region(m.conv(x))), "cpu")


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def penalty_gradient(run, model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
    return slope, lambda: torch.autograd.grad(slope.square().sum(), model.wide.weight)


def test_a_traced_function_refuses_a_second_derivative_and_names_the_cure():
    stock, model = twins(Block(lambda m, x: m.conv(Swish.apply(m.wide(x))) + x), "cpu")
    x = batch("cpu")
    expected, expected_second = penalty_gradient(stock, stock, x)
    slope, second = penalty_gradient(Compiled(model), model, x)
    torch.testing.assert_close(slope, expected)
    with pytest.raises(RuntimeError, match=r"torch\.compiler\.disable"):
        second()
    outside = torch.compiler.disable(lambda x: Swish.apply(x))
    model.function = lambda m, x: m.conv(outside(m.wide(x))) + x
    torch.testing.assert_close(penalty_gradient(Compiled(model), model, x)[1](), expected_second())


def test_a_traced_function_has_its_first_derivative(device):
    check(lambda m, x: m.conv(Swish.apply(m.bn(m.wide(x)))), device)


def layer():
    return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()


@pytest.mark.kernel
def test_changing_sizes_and_weights(kernels):
    stock, model = twins(nn.Sequential(*layer(), *layer()), kernels)
    compiled = Compiled(model, dynamic=True)
    for size in (3, 5, 3, 5):
        assert_same_step(stock, compiled, batch(kernels, shape=(size, 8, 4, 4)))
        for form in (stock, model):
            form[0].weight = nn.Parameter(form[0].weight.detach().flip(0))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.kernel
def test_a_checkpoint_around_the_compiled_model(reentrant, kernels):
    stock, model = twins(nn.Sequential(*layer(), *layer()), kernels)
    found = []
    for form in (Compiled(model), stock):
        x = torch.linspace(-1, 2, 256).sin().view(2, 8, 4, 4).to(kernels, torch.float64).requires_grad_()
        for _ in range(2):
            checkpoint(form, x, use_reentrant=reentrant).square().sum().backward()
        found.append([x.grad, *(parameter.grad for parameter in form.parameters())])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.kernel
def test_the_buckets_of_ddp(dynamic, kernels, process_group, monkeypatch):
    """DDP first runs each bucket's graph on fake tensors."""
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 64)
    block = Block(lambda m, x: m.other(m.wide(m.bn(m.conv(x)).relu())).relu())
    stock, model = twins(block, kernels)
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)
    compiled = Compiled(parallel, dynamic=dynamic)
    compiled.model = model
    for _ in range(2):
        assert_same_step(stock, compiled, batch(kernels))
    assert compiled.patterns == ["bn + relu"] * 2
