"""`sync=True`: a layer gets the statistics of all ranks, whatever its subclass adds, or is refused."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fusedbn
from tests import backends
from tests.convert import blocks
from tests.convert.blocks import C, norm
from tests.convert.helpers import example, pair, patterns


def test_sync_and_revert():
    group = object()
    model = fusedbn.convert(fusedbn.convert(blocks.network()), sync=True, process_group=group)
    layers = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    fusedbn.convert(model)
    assert all(isinstance(layer, fusedbn.SyncBatchNorm) and layer.process_group is group for layer in layers)
    assert patterns(model) == patterns(fusedbn.convert(blocks.network()))
    with pytest.warns(UserWarning, match="no longer synchronised"):
        fusedbn.revert(model)
    assert (type(model[1]), model[1].process_group) == (nn.SyncBatchNorm, group)
    assert type(model[6]) is blocks.NormAct and not isinstance(model[6], fusedbn.SyncBatchNorm)


def standardised(x):
    return (x - torch.einsum("nchw->c", x)[:, None, None]) * 0.1


class OwnTraining(nn.BatchNorm2d):
    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return standardised(x)


class OwnTrainingInAnExpression(nn.BatchNorm2d):
    def forward(self, x):
        return standardised(x) if self.training else F.batch_norm(x, self.running_mean, self.running_var)


class Corrects(nn.BatchNorm2d):
    def correction(self, x):
        return x.mean((0, 2, 3), keepdim=True)

    def forward(self, x):
        return super().forward(x) + self.correction(x)


class ExtendsAnUnfitClass(OwnTraining):
    def forward(self, x):
        return super().forward(x).relu()


class ExtendsOurs(fusedbn.BatchNorm2d):
    pass


class OwnRenorm(fusedbn.BatchRenorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


def with_own_forward():
    layer = norm()
    layer.forward = torch.tanh
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: blocks.HandMadeNorm(C), "neither"),
        (lambda: OwnTraining(C), r"neither.*test_sync.py:\d+"),
        (lambda: OwnTrainingInAnExpression(C), "neither"),
        (lambda: ExtendsAnUnfitClass(C), "neither"),
        (lambda: Corrects(C), r"x.mean.* takes statistics of this rank alone .*test_sync.py:\d+"),
        (lambda: ExtendsOurs(C), "extends a fusedbn layer"),
        (nn.LazyBatchNorm2d, "lazy"),
        (with_own_forward, "replaced on the instance"),
        (lambda: OwnRenorm(C), "neither"),
    ],
)
def test_sync_is_all_or_nothing(build, reason):
    model = nn.Sequential(norm(), build())
    before = [list(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=f"cannot synchronise 1: .*{reason}"):
        fusedbn.convert(model, sync=True)
    assert [list(vars(module)) for module in model.modules()] == before


class NamesItsParent(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x) * x.mean((2, 3), keepdim=True)


class InAComprehension(nn.BatchNorm2d):
    def forward(self, x):
        return sum(super(InAComprehension, self).forward(x * k) for k in (1, 2))


class OwnEval(nn.BatchNorm2d):
    def forward(self, x):
        if self.training:
            return super().forward(input=x)
        return standardised(x)


def subclasses():
    kinds = (
        fusedbn.BatchRenorm2d,
        blocks.NormThenRelu,
        blocks.SyncThenRelu,
        NamesItsParent,
        InAComprehension,
        OwnEval,
    )
    return nn.Sequential(
        blocks.Residual(project=True), blocks.NormAct(nn.SiLU()), *(kind(C) for kind in kinds)
    )


def assert_pooled(converted, expected, rank, device):
    x, dy, y, dx, state = expected
    rows = (slice(1), slice(1, 3))[rank]
    part = x[rows].detach().to(device).requires_grad_()
    actual = converted.to(device)(part)
    actual.backward(dy[rows].to(device))
    found = actual, part.grad, list(converted.state_dict().values())
    torch.testing.assert_close(found, (y[rows], dx[rows], state), check_device=False)


def whole_batch(stock):
    x, dy = example().requires_grad_(), example()
    y = stock(x)
    return x, dy, y, torch.autograd.grad(y, x, dy)[0], list(stock.state_dict().values())


def compare_with_the_whole_batch(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(0)
    stock, converted = pair(subclasses(), sync=True)
    expected = whole_batch(stock)
    small, small_converted = pair(blocks.NormAct(nn.SiLU()), sync=True)
    small_expected = whole_batch(small)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)

    assert_pooled(copy.deepcopy(converted), expected, rank, "cpu")
    if not backends.HAS_GPU:  # With one, tests/distributed runs the kernels across ranks.
        backends.load_kernels()
        with backends.on_kernels() as device:
            assert_pooled(copy.deepcopy(converted), expected, rank, device)
        assert backends.launches() > 0
    assert_pooled(torch.compile(small_converted, backend="eager"), small_expected, rank, "cpu")

    observed = copy.deepcopy(converted)  # What only one rank does must not change what it sends.
    for module in observed.modules() if rank == 0 else ():
        module.register_forward_hook(lambda *_: None)
    assert_pooled(observed, expected, rank, "cpu")
    nn.parallel.DistributedDataParallel(observed[0])(example()).sum().backward()

    replaced = nn.SyncBatchNorm.convert_sync_batchnorm(fusedbn.convert(blocks.Residual()))
    with pytest.warns(UserWarning, match="Lightning"), pytest.raises(ValueError, match="on GPU"):
        replaced(example().float())
    nn.parallel.DistributedDataParallel(fusedbn.convert(replaced))(example().float())

    OwnEval.forward = lambda self, x: standardised(x)
    with pytest.raises(RuntimeError, match="OwnEval cannot be synchronised"):
        converted[-1](example())
    dist.destroy_process_group()


def test_two_ranks(built, processes, tmp_path):
    store, method = (tmp_path / "store").as_uri(), processes.get_start_method()
    torch.multiprocessing.start_processes(compare_with_the_whole_batch, (store,), 2, start_method=method)
