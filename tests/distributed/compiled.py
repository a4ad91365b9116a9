"""Scenarios for the backend. The ranks have different sizes, fuse differently, and recompile at other steps.

Most layers have the same number of channels, so collectives in another order would give wrong numbers.
"""

import contextlib
import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedbn
from fusedbn._fusions import cat, conv1d, conv1x1, depthwise, inductor, product, shortcut, stored1x1, widening
from tests.convert.helpers import randomise
from tests.graph.support import Compiled, widest

C = 16


def unit(size=1, groups=1, activation=nn.Identity, bias=False):
    convolution = nn.Conv2d(C, C, size, padding=size // 2, groups=groups, bias=bias)
    return nn.Sequential(convolution, nn.BatchNorm2d(C), activation())


class Classifier(nn.Module):
    """With `Detector`, it holds every fusion. The second patterns need 16 bits, and a rank that fuses."""

    NORMS, PATTERNS = 10, ("max-pool", "the BatchNorm that adds it", "mean + gate", "average pool")
    PATTERNS_IN_16_BITS = ("never stored", "the depthwise", "gate + the 1x1", "silu + the 1x1")

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*unit(3, activation=nn.ELU, bias=True), nn.MaxPool2d(3, 1, 1))
        self.body, self.shortcut = unit(3), unit()
        self.first = nn.Sequential(unit(), unit(3, activation=nn.SiLU))
        self.depthwise = unit(3, C, nn.SiLU)
        self.excite, self.narrow = nn.Conv2d(C, C, 1), unit()
        self.transition = nn.Sequential(nn.SyncBatchNorm(C), nn.SiLU(), nn.AvgPool2d(2))
        self.widen = nn.Sequential(
            unit(3, activation=nn.SiLU), nn.Conv2d(C, 2 * C, 1, bias=False), nn.BatchNorm2d(2 * C)
        )

    def forward(self, x):
        x = self.stem(x)
        x = (self.body(x) + self.shortcut(x)).relu()
        y = self.depthwise(self.first(x))
        y = y * self.excite(y.mean((2, 3), keepdim=True)).sigmoid()
        return self.widen(self.transition(self.narrow(y) + x))


class Detector(nn.Module):
    """A bottleneck, YOLO's block, a dense layer, and then a sequence."""

    NORMS, PATTERNS = 9, ()
    PATTERNS_IN_16_BITS = ("add + relu + two gradients", "cat (never stored)", "the depthwise")

    def __init__(self):
        super().__init__()
        self.stem, self.reduce = unit(3, activation=nn.ReLU), unit(activation=nn.SiLU)
        self.body, self.inner = unit(3), unit(3, activation=nn.SiLU)
        self.dense = nn.Sequential(
            nn.BatchNorm2d(2 * C), nn.SiLU(), nn.Conv2d(2 * C, C, 1), nn.BatchNorm2d(C)
        )
        self.sequence = nn.Sequential(
            *(nn.BatchNorm1d(C), nn.SiLU(), nn.Conv1d(C, C, 9, padding=4, groups=C)),
            *(nn.BatchNorm1d(C), nn.SiLU(), nn.Conv1d(C, C, 1), nn.BatchNorm1d(C)),
        )

    def forward(self, x):
        x = self.stem(x)
        x = (self.body(x) + x).relu()
        y = x + self.inner(self.reduce(x))
        y = self.dense(torch.cat([*y.chunk(2, 1), x], 1))
        return self.sequence(y.flatten(2).contiguous())


class Branches(nn.Module):
    """Its calls interleave, two layers have the same input and gradient, and one keeps no statistics."""

    def __init__(self, wrap=lambda function, x: function(x)):
        super().__init__()
        self.wrap, self.depthwise = wrap, unit(3, C)
        self.first, self.second, self.third = (nn.BatchNorm2d(C) for _ in range(3))
        self.last = nn.BatchNorm2d(C, track_running_stats=False)

    def branches(self, x):
        early = self.first(x).relu()
        late = self.second(x) + self.third(x)
        return self.depthwise(early) * late

    def forward(self, x):
        return self.last(self.wrap(self.branches, x))


class WithActivation(nn.BatchNorm2d):
    """As timm's layer is."""

    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        return nn.functional.batch_norm(x, *state, self.training, self.momentum, self.eps).relu()


@contextlib.contextmanager
def choosing(fuses):
    """Whether this rank takes the kernels whose use depends on its sizes."""
    with contextlib.ExitStack() as stack:
        for fusion in (cat, conv1x1, depthwise, shortcut, stored1x1, widening):
            stack.enter_context(mock.patch.object(fusion, "is_faster", lambda *_: fuses))
        stack.enter_context(mock.patch.object(stored1x1, "measuring_pays", lambda *_: fuses))
        for rule in ("depthwise_is_faster", "one_by_one_is_faster"):
            stack.enter_context(mock.patch.object(conv1d, rule, lambda *_: fuses))
        stack.enter_context(mock.patch.object(product, "FEWEST_ELEMENTS_UNTRACED", 0))
        stack.enter_context(mock.patch.object(inductor, "FEWEST_ELEMENTS", 0))
        yield


def results_of(model, run, x, dy, dtype):
    model.zero_grad()
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        y = run(x)
    y.backward(dy.to(y))
    gradients = {name: getattr(p.grad, "full_tensor", p.grad.clone)() for name, p in model.named_parameters()}
    return {"y": y.detach(), "dx": x.grad} | gradients | dict(model.named_buffers())


def under_ddp(model):
    """With a bucket for every few parameters, whose collectives come between the layers'."""
    torch._dynamo.config.optimize_ddp, dist._DEFAULT_FIRST_BUCKET_BYTES = True, 2**12
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2**-8)


def under_ddp_uncut(model):
    """Each gradient has a collective of its own, and the graph is not cut for it."""
    torch._dynamo.config.optimize_ddp = False
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2**-20)


def under_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    device = next(model.parameters()).device.type
    return fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))


def pooled_steps(device, stock, form, batches, wrap=None, dtype=None, buffers=True):
    """`batches` holds every rank's size for each step. Gives the compiled model."""
    torch.compiler.reset()
    ranks, rank = dist.get_world_size(), dist.get_rank()
    wide = (
        torch.float32 if dtype or isinstance(stock, Branches) else widest(device)
    )  # as a depthwise kernel needs
    stock = randomise(stock).to(device, wide, memory_format=torch.channels_last)
    model = fusedbn.convert(copy.deepcopy(stock), sync=True)
    stock = stock.apply(_make_local)
    exact = copy.deepcopy(stock).double()
    if wrap is under_fsdp:  # It shards only contiguous parameters, and its hooks lie outside the graph.
        model = model.to(memory_format=torch.contiguous_format)
        compiled = Compiled(model.forward, form, fullgraph=True)
        model.forward, run = compiled.call, wrap(model)
    else:
        run = compiled = Compiled(wrap(model) if wrap else model, form, fullgraph=wrap is None)
    for sizes in batches:
        sizes = sizes[:ranks]
        x = torch.randn(sum(sizes), 6, 4, C).to(device, wide).movedim(-1, 1)
        dy = torch.randn_like(copy.deepcopy(stock)(x))
        expected = results_of(exact, exact, x.double(), dy, None)
        rounded = results_of(stock, stock, x, dy, dtype)
        with choosing(fuses=rank != 0):
            part = [whole.split(sizes)[rank].clone() for whole in (x, dy)]
            actual = results_of(model, run, *part, dtype)
        for name, _ in model.named_parameters():  # A wrapper has averaged them.
            actual[name].mul_(ranks) if wrap else dist.all_reduce(actual[name])
        for name in expected.keys() - (() if buffers else dict(model.named_buffers())):
            value, size = expected[name], expected[name].double().norm()
            allowed = 3 * (rounded[name] - value).double().norm()
            allowed += (size + 1) * (torch.finfo(dtype).eps if dtype else 1000 * torch.finfo(wide).eps)
            value = value.split(sizes)[rank] if name in ("y", "dx") else value
            error = (actual[name] - value).double().norm()
            assert actual[name].dtype == rounded[name].dtype and error <= allowed, (name, error, allowed)
    return compiled


def _make_local(layer):
    if type(layer) is nn.SyncBatchNorm:
        layer.__class__ = nn.BatchNorm2d


def every_fusion(device, form, wrap, dtype=None, kind=Classifier):
    compiled = pooled_steps(device, kind(), form, [[3, 2, 5]] * 2, wrap, dtype)
    found = [site.pattern for site in compiled.sites]
    assert len(found) == kind.NORMS and all("SyncBatchNorm" in pattern for pattern in found), found
    wanted = kind.PATTERNS + kind.PATTERNS_IN_16_BITS * (dtype is not None and dist.get_rank() != 0)
    assert wrap is under_ddp or all(pattern in " ".join(found) for pattern in wanted), found


def changing_sizes(device, form):
    """A rank is empty at first, and then each compiles again at another step."""
    pooled_steps(device, Branches(), form, [[0, 3, 2], [0, 3, 4], [2, 0, 4]], under_ddp, None)


def checkpointed(device, form):
    """Only a real checkpoint moves the buffers again, as it does in PyTorch."""
    model = Branches(functools.partial(checkpoint, use_reentrant=False))
    pooled_steps(device, model, form, [[0, 2, 3]], buffers=form == "alone")


def subclass_and_subgroup(device):
    compiled = pooled_steps(device, nn.Sequential(WithActivation(C)), "alone", [[2, 0, 3]])
    assert all(site.pattern == "SyncBatchNorm + relu" for site in compiled.sites if site.fused)
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        layer = fusedbn.BatchRenorm1d(1, momentum=1.0, process_group=group, device=device)
        Compiled(layer, "traced", fullgraph=True)(torch.full((2, 1), 4.0 * dist.get_rank(), device=device))
        assert layer.running_mean.item() == 2


def scenarios_in(form):
    in_32_bits = functools.partial(every_fusion, form=form)
    in_16_bits = functools.partial(in_32_bits, dtype=torch.bfloat16)
    return {
        f"ddp, {form}": functools.partial(in_32_bits, wrap=under_ddp),
        f"ddp, 16 bits, {form}": functools.partial(in_16_bits, wrap=under_ddp),
        f"ddp, one graph, {form}": functools.partial(in_16_bits, wrap=under_ddp_uncut),
        f"ddp, detector, {form}": functools.partial(in_16_bits, wrap=under_ddp_uncut, kind=Detector),
        f"fsdp, {form}": functools.partial(in_32_bits, wrap=under_fsdp),
        f"fsdp, 16 bits, {form}": functools.partial(in_16_bits, wrap=under_fsdp),
        f"fsdp, detector, {form}": functools.partial(in_16_bits, wrap=under_fsdp, kind=Detector),
        f"changing sizes, {form}": functools.partial(changing_sizes, form=form),
        f"checkpointed, {form}": functools.partial(checkpointed, form=form),
    }


SCENARIOS = scenarios_in("alone") | scenarios_in("traced") | scenarios_in("inductor")
SCENARIOS["subclass and subgroup"] = subclass_and_subgroup
