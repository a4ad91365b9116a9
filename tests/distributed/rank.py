"""One rank's process. It runs every scenario, and leaves its verdicts in a folder."""

import contextlib
import datetime
import json
import os
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import fusedbn
from tests import backends
from tests.distributed import compiled, scenarios


def outlives_a_dead_rank(device):
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    try:
        fusedbn.SyncBatchNorm(2)(torch.ones(2, 2, device=device))
    except RuntimeError as error:
        assert "Timed out" not in str(error)
    else:
        raise AssertionError("no error")


SCENARIOS = scenarios.SCENARIOS | compiled.SCENARIOS | {"dead-rank": outlives_a_dead_rank}


def run_rank(folder, rank, size, backend, names):
    on_gpu = backend == "kernels" and backends.HAS_GPU
    # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1"
    )
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{folder}/store", timeout, size, rank)
    if backend == "kernels":
        backends.load_kernels()
    verdicts = {}
    with backends.on_kernels() if backend == "kernels" else contextlib.nullcontext("cpu") as device:
        for name in names:
            torch.manual_seed(0)
            try:
                SCENARIOS[name](device)
                verdicts[name] = "ok"
            except BaseException:
                verdicts[name] = traceback.format_exc()
            verdicts["launches"] = backends.launches() if backend == "kernels" else 0
            Path(folder, f"{rank}.json").write_text(json.dumps(verdicts))
    os._exit(0)  # the group may have lost a rank, and cannot shut down in order
