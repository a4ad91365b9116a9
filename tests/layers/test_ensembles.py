"""Under `vmap`, an ensemble is folded into the channels, so the kernels serve it."""

import copy

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint

import fusedbn
from tests.oracle import Unfused, assert_near, randomized

LAYERS = {
    "norm": lambda: fusedbn.BatchNorm1d(4),
    "cumulative": lambda: fusedbn.BatchNorm1d(4, momentum=None),
    "renorm": lambda: fusedbn.BatchRenorm1d(4, momentum=0.3),
}


def assert_as_members_alone(members, run, alone, x, residual):
    """`run` takes the function of one member. The residual is the same for all."""
    parameters, buffers = func.stack_module_state(members)
    template = copy.deepcopy(members[0]).to("meta")

    def member(parameters, buffers, x):
        return func.functional_call(template, (parameters, buffers), (x, residual, "silu"))

    y = run(member)(parameters, buffers, x.requires_grad_())
    dy = torch.randn_like(y)
    found = [y, *torch.autograd.grad(y, [x, residual, *parameters.values()], dy), *buffers.values()]
    y = torch.stack(
        [layer(part.double(), residual.double(), "silu") for layer, part in zip(alone, x, strict=True)]
    )
    y.backward(dy.double())
    state = [[*(p.grad for p in layer.parameters()), *layer.buffers()] for layer in alone]
    expected = [y, x.grad, residual.grad, *map(torch.stack, zip(*state, strict=True))]
    for actual, wanted in zip(found, expected, strict=True):
        assert_near(actual.float(), wanted, roundings=16, scale=1)


def ensemble(device, make, size=3, training=True):
    members = [randomized(make()).to(device).train(training) for _ in range(size)]
    for index, member in enumerate(members):
        member.num_batches_tracked += 2 * index
    return members


def data(device, size=3, shape=(6, 4)):
    return torch.randn(size, *shape, device=device), torch.randn(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_stacked_members(device, kind, training, shape):
    members = ensemble(device, LAYERS[kind], training=training)
    assert_as_members_alone(members, func.vmap, list(map(Unfused, members)), *data(device, shape=shape))


def test_each_member_follows_its_own_schedule(device):
    members = ensemble(device, lambda: fusedbn.BatchRenorm1d(4, schedule=(0, 4, 4)))
    alone = [Unfused(member) for member in members]
    for oracle, limits in zip(alone, [(1, 0), (2, 2.5), (3, 5)], strict=True):
        oracle.norm.settings = (*oracle.norm.settings[:2], *limits)
    x, residual = data(device)
    assert_as_members_alone(members, func.vmap, alone, x * 10 + 20, residual)


def nested(member):
    def run(*arguments):
        split = torch.utils._pytree.tree_map(lambda t: t.unflatten(0, (2, 2)), arguments)
        return func.vmap(func.vmap(member))(*split).flatten(0, 1)

    return run


WAYS = {
    "nested": nested,
    "members-last": lambda member: lambda *a: func.vmap(member, (0, 0, 2))(*a[:2], a[2].movedim(0, 2)),
    "checkpointed": lambda member: lambda *a: checkpoint(func.vmap(member), *a, use_reentrant=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_map(device, way):
    members = ensemble(device, LAYERS["renorm"], 4)
    assert_as_members_alone(members, WAYS[way], list(map(Unfused, members)), *data(device, 4))


@pytest.mark.may_use_aten
def test_compiled(device):
    torch.compiler.reset()
    members = ensemble(device, LAYERS["renorm"])
    run = lambda member: torch.compile(func.vmap(member), backend="aot_eager", fullgraph=True)  # noqa: E731
    assert_as_members_alone(members, run, list(map(Unfused, members)), *data(device))


def test_one_layer_over_many_batches(device):
    layer, x = randomized(fusedbn.BatchNorm1d(4)).to(device).eval(), torch.randn(3, 6, 4, device=device)
    assert_near(func.vmap(layer)(x), torch.stack([Unfused(layer)(part.double()) for part in x]))


@pytest.mark.launches_nothing
def test_members_cannot_move_buffers_that_they_share(device):
    x = torch.randn(3, 6, 4, device=device)
    for layer in (torch.nn.BatchNorm1d(4).to(device), fusedbn.BatchNorm1d(4).to(device)):
        with pytest.raises(RuntimeError):
            func.vmap(layer)(x)
        assert not layer.running_mean.any()
