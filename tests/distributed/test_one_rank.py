"""Synchronised layers under the backend, in a group of this one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import fusedbn
from fusedbn import _sync
from fusedbn._norm.exchange import GroupExchange
from tests import backends
from tests.graph.support import Block, C, Compiled, assert_same_step, rows, twins, widest
from tests.graph.test_consumers import everything


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["alone", "inductor"])
def test_a_step_with_nccl_collectives_is_replayed(form, kernels, process_group, without_tf32, monkeypatch):
    monkeypatch.setattr(_sync, "exchange_within", lambda _: GroupExchange(dist.group.WORLD, 1))
    stock, model = twins(Block(everything), kernels, widest(kernels))
    compiled = Compiled(fusedbn.convert(model, sync=True), form, {"cuda_graphs": True}, fullgraph=True)
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        launches = backends.launches()
        assert_same_step(stock, compiled, rows(kernels))
    assert backends.launches() == launches, "the last step was not replayed"
    assert [site.norm for site in compiled.sites] == ["SyncBatchNorm"] * 4
    torch.compiler.reset()  # NCCL waits for its graphs to be freed before it shuts down.


def test_the_compiler_merges_no_collectives(process_group, monkeypatch):
    """Another rank's graph may differ so that it could not."""
    monkeypatch.setattr(_sync, "exchange_within", lambda _: GroupExchange(dist.group.WORLD, 1))
    block = Block(lambda m, x: m.bn(x) * m.other(x), fusedbn.SyncBatchNorm)
    compiled, x = torch.compile(block, backend="aot_eager", fullgraph=True), torch.randn(2, C, 3, 3)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert [event.name for event in profile.events()].count("gloo:all_gather") == 2


def test_a_group_that_is_made_later_is_noticed(request):
    graphs = []
    layer = torch.compile(
        fusedbn.SyncBatchNorm(2), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    layer(torch.randn(3, 2))
    request.getfixturevalue("process_group")
    layer(torch.randn(3, 2))
    assert len(graphs) == 2


def test_the_user_is_told_how_to_cure_pytorchs_graph_break(monkeypatch):
    """On a CPU, where PyTorch's SyncBatchNorm does not run, `momentum=None` makes the same break."""
    monkeypatch.setattr(
        dist, "all_gather_into_tensor", lambda *_, **__: None
    )  # An older fake refuses its shapes.
    norm = nn.SyncBatchNorm if backends.HAS_GPU else functools.partial(nn.BatchNorm2d, momentum=None)
    compiled = Compiled(Block(lambda m, x: m.bn(m.conv(x)), norm).to(backends.KERNEL_DEVICE))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.warns(UserWarning, match=r"Cure: call fusedbn.convert\(model\)"):
            compiled(torch.randn(2, C, 3, 3, device=backends.KERNEL_DEVICE))
    finally:
        dist.destroy_process_group()
    assert "graph breaks inside PyTorch's layer" in compiled.reasons
