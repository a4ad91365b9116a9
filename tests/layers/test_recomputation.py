"""Forward runs again during backward: under activation checkpointing, or where torch.compile saves memory."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.checkpoint import checkpoint as any_checkpoint

import fusedbn
from tests.oracle import Unfused, assert_near, assert_same_training, channels_last, randomized

checkpoint = functools.partial(any_checkpoint, use_reentrant=False)
LAYERS = {
    "norm": lambda: fusedbn.BatchNorm2d(4),
    "cumulative": lambda: fusedbn.BatchNorm2d(4, momentum=None),
    "renorm": lambda: fusedbn.BatchRenorm2d(4, momentum=0.3),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def block(layer, x):
    """The second call sees the statistics that the first has moved, and backward needs both outputs."""
    return layer(layer(x, activation="silu").sin() * 3, x, "gelu").sin()


def assert_as_without_recomputation(device, kind, wrap):
    layer = randomized(LAYERS[kind]()).to(device)
    stock, run = Unfused(layer), wrap(functools.partial(block, layer))
    x = torch.randn(3, 4, 5, 2, device=device)
    assert_same_training(
        lambda x: run(x) * run(x), layer, lambda x: block(stock, x) * block(stock, x), stock, x
    )


def checkpointed(function, **options):
    return lambda x: checkpoint(function, x, **options)


def with_hooks_inside(function):
    def inner(x):
        with torch.autograd.graph.save_on_cpu():
            y = function(x)
        return y * torch.ones_like(y)  # gives the region something to recompute

    return checkpointed(inner)


def saving_sines(_, operator, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE
        if operator == torch.ops.aten.sin.default
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, saving_sines)
EAGER = {
    "plain": checkpointed,
    "nested": lambda function: checkpointed(lambda x: checkpoint(function, x * torch.ones_like(x))),
    "selective": functools.partial(checkpointed, context_fn=SELECTIVE),
    "hooks-inside": with_hooks_inside,
    "around-compiled": lambda function: checkpointed(torch.compile(function, backend="aot_eager")),
}


@pytest.mark.parametrize("form", EAGER)
def test_renorm_under_checkpointing(device, form):
    assert_as_without_recomputation(device, "renorm", EAGER[form])


def test_renorm_recomputed_twice_keeps_its_schedule(device):
    x, found = torch.randn(6, 4, 2, 2, device=device).add(2).requires_grad_(), []
    for wrap in (lambda function: function, checkpointed):
        layer = fusedbn.BatchRenorm2d(4, momentum=None, schedule=(0, 3, 3)).to(device)
        loss = wrap(functools.partial(block, layer))(x).square().sum()
        gradients = [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
        found.append([*gradients, *layer.buffers()])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("compiled", [False, True])
def test_reentrant_checkpointing_of_renorm_is_refused(device, compiled):
    layer = fusedbn.BatchRenorm2d(4).to(device)
    run = torch.compile(layer, backend="aot_eager") if compiled else layer
    y = any_checkpoint(run, torch.randn(3, 4, 2, 2, device=device, requires_grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"checkpointing.*use_reentrant=False"):
        y.sum().backward()
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("kind", [fusedbn.BatchNorm2d, fusedbn.BatchRenorm2d])
def test_reentrant_checkpointing_where_the_output_needs_no_moved_statistics(device, kind):
    layer = randomized(kind(4)).to(device).train(kind is fusedbn.BatchNorm2d)
    x = torch.randn(3, 4, 2, 2, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(block(Unfused(layer), x.double()).sum(), x)
    any_checkpoint(block, layer, x, use_reentrant=True).sum().backward()
    assert_near(x.grad, expected, roundings=64)


def compiled(function, backend="aot_eager_decomp_partition", fullgraph=True):
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


@pytest.mark.parametrize("kind", LAYERS)
def test_checkpointing_inside_a_compiled_function(device, kind):
    assert_as_without_recomputation(device, kind, lambda function: compiled(checkpointed(function)))


@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["norm", "renorm"])
def test_checkpointing_under_inductor(kernels, kind):
    assert_as_without_recomputation(
        kernels, kind, lambda function: compiled(checkpointed(function), "inductor")
    )


@pytest.mark.kernel
def test_a_compiled_convolution_with_its_batch_norm(kernels, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.conv1x1.is_faster", lambda *_: True)
    layer = randomized(fusedbn.BatchNorm2d(256)).to(kernels)
    weight = torch.randn(256, 32, 1, 1, device=kernels, dtype=torch.bfloat16)
    x, found = channels_last(torch.randn(2, 32, 4, 4, device=kernels, dtype=torch.bfloat16)), []
    for wrap in (lambda function: function, lambda function: compiled(checkpointed(function))):
        twin = copy.deepcopy(layer)
        arguments = fusedbn.functional.layer_arguments(twin)
        y = wrap(
            functools.partial(
                fusedbn.functional.conv_batch_norm, conv_weight=weight, conv_bias=None, **arguments
            )
        )(x)
        found.append([y, *torch.autograd.grad(y.square().sum(), twin.weight), twin.running_var])
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("budget", [0, 0.3])
@pytest.mark.parametrize("kind", ["norm", "renorm"])
def test_activation_memory_budget(device, kind, budget):
    whole = kind == "norm" or budget > 0
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_as_without_recomputation(device, kind, functools.partial(compiled, fullgraph=whole))
