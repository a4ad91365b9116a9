"""With sync=True, subclasses of BatchNorm pool their statistics as the plain layers do."""

import datetime

import torch
import torch.distributed as dist
from torch import nn

from tests.convert import blocks
from tests.convert.helpers import example, pair


def compare_with_the_whole_batch(rank, store):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    torch.manual_seed(0)
    layers = blocks.Residual(project=True), blocks.NormAct(nn.SiLU()), blocks.NormThenRelu(blocks.C)
    stock, converted = pair(nn.Sequential(*layers), sync=True)
    x, dy, rows = example().requires_grad_(), example(), (slice(1), slice(1, 3))[rank]
    expected = stock(x)
    actual = converted(x[rows])
    torch.testing.assert_close(actual, expected[rows])
    (dx,), (expected_dx,) = torch.autograd.grad(actual, x, dy[rows]), torch.autograd.grad(expected, x, dy)
    torch.testing.assert_close(dx[rows], expected_dx[rows])
    torch.testing.assert_close(converted.state_dict(), stock.state_dict())
    torch.testing.assert_close(torch.compile(converted[1], backend="eager")(x[rows]), stock[1](x)[rows])
    dist.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_with_the_whole_batch, ((tmp_path / "store").as_uri(),), nprocs=2)
