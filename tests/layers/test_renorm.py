import pytest
import torch
from torch import nn

import fusedbn
from tests.oracle import DTYPES, Step, assert_near, renorm_oracle


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_the_paper(device, dtype, layout, training):
    step = Step.random(device, (6, 24, 5, 4), dtype, layout, renorm=True, training=training)
    step.spread[:2], step.mean[2:4] = (
        torch.tensor([1e-2, 1e2]),
        torch.tensor([-300.0, 300.0]),
    )  # clipped both ways
    step.check()


@pytest.mark.parametrize(
    ("count", "rmax", "dmax"),
    [(0, 1, 0), (10, 1, 0), (20, 1.5, 2.5), (40, 2.5, 5), (50, 3, 5), (10**9, 3, 5)],
)
def test_schedule(device, count, rmax, dmax):
    assert_limits(device, fusedbn.RenormSchedule(10, 50, 30), count, rmax, dmax)


def assert_limits(device, schedule, count, rmax, dmax):
    layer = fusedbn.BatchRenorm1d(4, momentum=0.1, schedule=schedule).to(device)
    layer.num_batches_tracked.fill_(count)
    x = (torch.randn(32, 4) * torch.tensor([0.01, 100, 1, 1]) + torch.tensor([0, 0, 50, -50])).to(device)
    mean, std = layer.running_mean.double(), layer.running_std.double()
    expected = renorm_oracle(x.double(), mean, std, layer.weight, layer.bias, True, rmax=rmax, dmax=dmax)
    assert_near(layer(x), expected)
    assert_near(layer.running_std, std)
    assert layer.num_batches_tracked == count + 1


@pytest.mark.parametrize(("count", "rmax", "dmax"), [(50_000, 1, 0), (99_999, 1, 0), (100_000, 3, 5)])
def test_a_long_warmup_switches_to_the_full_limits(device, count, rmax, dmax):
    assert_limits(device, fusedbn.RenormSchedule(warmup=100_000), count, rmax, dmax)


def test_a_short_warmup_keeps_the_papers_steps():
    assert fusedbn.RenormSchedule() == (5_000, 40_000, 25_000)
    assert fusedbn.RenormSchedule(warmup=30_000) == (30_000, 40_000, 30_000)


def test_from_batch_norm_keeps_the_function(device):
    trained = nn.BatchNorm2d(4, eps=0.01).to(device)
    trained.weight.data.normal_()
    x = torch.randn(5, 4, 3, 3, device=device)
    trained(3 * x + 1)
    layer = fusedbn.BatchRenorm2d.from_batch_norm(trained.eval())
    assert list(layer.state_dict()) == [
        "weight",
        "bias",
        "running_mean",
        "running_std",
        "num_batches_tracked",
    ]
    assert not layer.training and layer.num_batches_tracked == 1
    assert_near(layer(x), trained.double()(x.double()))


@pytest.mark.parametrize("name", ["BatchRenorm1d", "BatchRenorm2d", "BatchRenorm3d"])
def test_dimensions_are_checked(name):
    with pytest.raises(ValueError, match="got 6D input"):
        getattr(fusedbn, name)(2)(torch.zeros([2] * 6))


def test_from_batch_norm_refuses_a_subclass_that_computes_more():
    class NormAct(torch.nn.BatchNorm2d):
        def forward(self, input):
            return super().forward(input).relu()

    with pytest.raises(TypeError, match="NormAct has a forward of its own"):
        fusedbn.BatchRenorm2d.from_batch_norm(NormAct(4))
