"""What each rank runs. Every rank draws the whole batch from one seed, and takes its own part."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedbn
from fusedbn._bench.running.runner import Options, run_case
from fusedbn._bench.suites.case import Case
from fusedbn._bench.suites.tasks import TASKS
from tests.oracle import Step, assert_near, in_layout


def layer_for(step, **options):
    layer = fusedbn.SyncBatchNorm(step.x.size(1), device=step.x.device, dtype=step.weight.dtype, **options)
    state = {"weight": step.weight, "bias": step.bias, "running_mean": step.mean, "running_var": step.spread}
    layer.load_state_dict(state, strict=False)
    return layer


def assert_pooled(step, part, layout="nchw", group=None, layer=None, wrap=lambda layer: layer):
    """`part` cuts this rank's share out of a full-size tensor."""
    expected, layer = step.expected(), layer or layer_for(step, process_group=group)
    x, residual = (
        None if t is None else in_layout(part(t), layout).requires_grad_() for t in (step.x, step.residual)
    )
    y = wrap(layer)(x, residual, step.activation)
    y.backward(part(step.dy))
    own = {"y": y, "dx": x.grad} | ({} if residual is None else {"dresidual": residual.grad})
    for name, value in own.items():
        assert value.dtype == x.dtype
        assert_near(
            value,
            part(expected[name]),
            name,
            1.5 if x.element_size() == 2 else 16,
            expected[name].abs().max().item(),
        )
    for gradient in (layer.weight.grad, layer.bias.grad):  # local until now
        dist.all_reduce(gradient, group=group)
    shared = {
        "dweight": layer.weight.grad,
        "dbias": layer.bias.grad,
        "mean": layer.running_mean,
        "spread": layer.running_std if step.renorm else layer.running_var,
    }
    for name, value in shared.items():
        assert_near(value, expected[name], name, 32)
    assert layer.num_batches_tracked == 1


def rows(sizes):
    return lambda tensor: tensor.split(sizes[: dist.get_world_size()])[dist.get_rank()].clone()


def batches(device, sizes, dtype, layout, **options):
    shape = (sum(sizes[: dist.get_world_size()]), 12, 5, 7)
    assert_pooled(Step.random(device, shape, dtype, **options), rows(sizes), layout)


def renorm(device, layout, wrap=lambda layer: layer):
    """The first rank's batch is empty if there are three."""
    sizes = [0, 5, 2][-dist.get_world_size() :]
    step = Step.random(device, (sum(sizes), 12, 5, 7), renorm=True, residual=True, activation="silu")
    layer = fusedbn.BatchRenorm2d(12, momentum=0.1, device=device, sync=True)
    state = {"weight": step.weight, "bias": step.bias, "running_mean": step.mean, "running_std": step.spread}
    layer.load_state_dict(state, strict=False)
    assert_pooled(step, rows(sizes), layout, layer=layer, wrap=wrap)


def checkpointed(layer):
    return functools.partial(checkpoint, layer, use_reentrant=False)


def large_mean(device):
    step = Step.random(device, (3 * dist.get_world_size(), 4, 8, 8))
    step.x.normal_(10_000, 0.1)
    assert_pooled(step, rows([3, 3, 3]))


def different_image_sizes(device):
    sides = [300, 500, 2][: dist.get_world_size()]
    side, sizes = sides[dist.get_rank()], [side * side for side in sides]
    step = Step.random(device, (1, 2, sum(sizes)))
    step.x[..., : sizes[0]] += 5
    assert_pooled(step, lambda t: t.split(sizes, dim=2)[dist.get_rank()].reshape(1, 2, side, side).clone())


def one_value_each(device):
    x = torch.tensor([[0.0], [4.0]], device=device)[dist.get_rank() : dist.get_rank() + 1]
    y = fusedbn.SyncBatchNorm(1, device=device)(x)
    assert y.flatten().tolist() == pytest.approx([[-1], [1], []][dist.get_rank()], abs=1e-5)


def too_few_values(device, first_rank_has):
    layer = fusedbn.SyncBatchNorm(3, device=device)
    x = torch.ones(first_rank_has if dist.get_rank() == 0 else 0, 3, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert layer.running_mean.tolist() == [0] * 3 and layer.running_var.tolist() == [1] * 3
    assert not layer.weight.grad.any() and not x.grad.any()


def sub_group(device):
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        step = Step.random(device, (7, 4, 3))
        assert_pooled(step, lambda t: t.split([3, 4])[dist.get_rank()].clone(), group=group)
    else:
        with pytest.raises(ValueError, match="not a member"):
            fusedbn.SyncBatchNorm(4, process_group=group, device=device)(torch.ones(2, 4, device=device))


def apex_groups(device):
    assert fusedbn.apex.create_syncbn_process_group(0) is None
    with pytest.raises(ValueError, match="divide"):
        fusedbn.apex.create_syncbn_process_group(5)
    assert dist.get_process_group_ranks(fusedbn.apex.create_syncbn_process_group(1)) == [dist.get_rank()]
    step = Step.random(device, (2 * dist.get_world_size(), 3, 4))
    layer = fusedbn.apex.SyncBatchNorm(3, channel_last=True, fuse_relu=True).to(device)
    expected = nn.functional.batch_norm(step.x.double(), None, None, training=True).relu()
    assert_near(layer(rows([2] * 3)(step.x).mT).mT, rows([2] * 3)(expected), scale=1)


def collectives(device):
    """One each way in training, none in eval, and on a GPU no wait for the device."""
    layer, x = (
        fusedbn.SyncBatchNorm(4, momentum=None, device=device),
        torch.randn(3, 4, device=device, requires_grad=True),
    )
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    for training, batch in ((True, 3), (True, 3 * dist.get_rank()), (False, 3)):
        with (
            mock.patch.object(dist, gather, wraps=getattr(dist, gather)) as gathers,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
        ):
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            layer.train(training)(x[:batch], x[:batch], "relu").sum().backward()
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        assert gathers.call_count == reduces.call_count == training


def refuses_double_backward(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(fusedbn.SyncBatchNorm(4, device=device)(x).sum(), x, create_graph=True)


def wrapped(device, wrapper):
    """The layer is called twice before each backward."""
    stock = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=None), nn.Linear(4, 2)).to(
        device, torch.float64
    )
    model = copy.deepcopy(stock)
    model[1] = fusedbn.SyncBatchNorm(4, momentum=None, device=device, dtype=torch.float64)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        run = fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
    else:
        run = nn.parallel.DistributedDataParallel(model)
        run = torch.compile(run, backend="aot_eager") if wrapper == "compiled" else run
    size, part = dist.get_world_size(), rows([4] * 3)
    for _ in range(2):
        x, dy = (torch.randn(4 * size, n, device=device, dtype=torch.float64) for n in (3, 2))
        ((stock(x) + stock(x * x)) * dy).sum().div(size).backward()
        ((run(part(x)) + run(part(x * x))) * part(dy)).sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(
            ours.grad.full_tensor() if wrapper == "fsdp" else ours.grad, theirs.grad, roundings=100, scale=1
        )
    assert_near(model[1].running_var, stock[1].running_var)


def benchmark_with_an_empty_rank(device):
    task = TASKS["sync_batch_norm"]
    case = Case(task, task.name, (2, 8, 3, 3), task.dtype, torch.empty(0, device=device).device, True)
    failures = run_case(case, Options())["failures"]
    assert not failures, failures


_FUSED = {"residual": True, "activation": "relu"}
SCENARIOS = {
    "even": functools.partial(batches, sizes=[4, 4, 4], dtype=torch.float32, layout="nchw"),
    "uneven-fused": functools.partial(batches, sizes=[1, 6, 3], dtype=torch.float32, layout="nchw", **_FUSED),
    "channels-last": functools.partial(
        batches, sizes=[5, 2, 3], dtype=torch.bfloat16, layout="nhwc", **_FUSED
    ),
    "silu": functools.partial(
        batches, sizes=[2, 3, 4], dtype=torch.float64, layout="nhwc", activation="silu"
    ),
    "add-gelu": functools.partial(
        batches, sizes=[2, 3, 4], dtype=torch.float32, layout="nhwc", residual=True, activation="gelu"
    ),
    "add": functools.partial(batches, sizes=[2, 3, 4], dtype=torch.float32, layout="nchw", residual=True),
    "empty-rank": functools.partial(batches, sizes=[0, 5, 2], dtype=torch.float32, layout="nchw", **_FUSED),
    "empty-rank-16-bit": functools.partial(
        batches, sizes=[4, 0, 0], dtype=torch.float16, layout="nhwc", **_FUSED
    ),
    "renorm": functools.partial(renorm, layout="nchw"),
    "renorm-checkpointed": functools.partial(renorm, layout="nhwc", wrap=checkpointed),
    "renorm-compiled": functools.partial(
        renorm, layout="nhwc", wrap=functools.partial(torch.compile, backend="eager")
    ),
    "all-empty": functools.partial(too_few_values, first_rank_has=0),
    "one-value-in-all": functools.partial(too_few_values, first_rank_has=1),
    **{name: functools.partial(wrapped, wrapper=name) for name in ("ddp", "fsdp", "compiled")},
    **{
        scenario.__name__: scenario
        for scenario in (
            large_mean,
            different_image_sizes,
            one_value_each,
            sub_group,
            apex_groups,
            collectives,
            refuses_double_backward,
            benchmark_with_an_empty_rank,
        )
    },
}
