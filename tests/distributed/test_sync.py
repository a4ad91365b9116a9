"""SyncBatchNorm in real processes on loopback: gloo, or on a GPU two NCCL ranks that share it."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedbn
from fusedbn._norm.source import Exchange
from fusedbn._sync import run_synced
from tests.backends import HAS_GPU
from tests.distributed import compiled
from tests.distributed.rank import run_rank
from tests.distributed.scenarios import SCENARIOS, layer_for
from tests.oracle import Step, assert_near

ROOT = Path(__file__).resolve().parents[2]
WORLDS = [
    (2, "portable"),
    (3, "portable"),
    *(pytest.param((size, "kernels"), marks=pytest.mark.kernel) for size in ([2] if HAS_GPU else [2, 3])),
]


def run_ranks(size, backend, names, processes, folder):
    """A collective that some rank never makes ends in the group's timeout."""
    arguments = [(folder, rank, size, backend, names) for rank in range(size)]
    ranks = [processes.Process(target=run_rank, args=own) for own in arguments]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(timeout=400)
        codes = [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(size):
        verdicts = json.loads((folder / f"{rank}.json").read_text())
        has_no_data = rank == 0 and all(name.startswith("checkpointed") for name in names)
        assert (verdicts.pop("launches") > 0) == (backend == "kernels" and not has_no_data)
        failures = [
            f"rank {rank}, {name}: {verdict}" for name, verdict in verdicts.items() if verdict != "ok"
        ]
        assert not failures, "\n".join(failures)
        assert set(verdicts) == set(names) - ({"dead-rank"} if rank == 1 else set())
    assert codes == [0] * size


@pytest.mark.parametrize("world", WORLDS, ids=str)
def test_scenarios(world, processes, tmp_path, request):
    size, backend = world
    if backend == "kernels":
        request.getfixturevalue("built")
    last = [] if backend == "kernels" and HAS_GPU else ["dead-rank"]
    run_ranks(size, backend, [*SCENARIOS, *last], processes, tmp_path)


QUICK = ["ddp, one graph, alone", "checkpointed, traced"]


@pytest.mark.kernel
def test_ranks_under_the_backend(built, processes, tmp_path):
    run_ranks(2, "kernels", QUICK, processes, tmp_path)


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize("name", compiled.SCENARIOS)
def test_more_under_the_backend(name, built, processes, tmp_path):
    run_ranks(2 if HAS_GPU or "fsdp" in name else 3, "kernels", [name], processes, tmp_path)


class Given(Exchange):
    """Stands for more ranks than can be started: their moments are fixed."""

    def __init__(self, others):
        self.others = others

    def gather(self, moments):
        return torch.cat([moments[None], self.others.to(moments)])


@pytest.mark.parametrize(("ranks", "count"), [(150, 500), (3, 2**24 + 1)])
def test_counts_stay_exact_with_float16_buffers(device, ranks, count):
    layer = fusedbn.SyncBatchNorm(1, momentum=1.0, device=device, dtype=torch.float16)
    others = torch.tensor([[2.0, 0, count, count]], dtype=torch.float64).repeat(ranks - 1, 1)
    run_synced(layer, torch.full((500, 1), -70.0).to(layer.weight), None, None, Given(others))
    total = (ranks - 1) * count + 500
    assert_near(layer.running_mean, torch.tensor([(2 * (total - 500) - 70 * 500) / total]), roundings=0.5)


def test_without_a_group_it_is_the_local_layer(device):
    step = Step.random(device, (4, 3, 5), residual=True, activation="relu")
    assert torch.equal(layer_for(step)(step.x, step.residual, "relu"), step.actual()["y"])


def test_the_example_trains_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, "examples/train_ddp.py"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 3
