"""What runs in other processes: candidates and ranks. See also test_isolation.py."""

import inspect
import json
import os
import subprocess
import sys

import pytest
import torch

from fusedbn._bench.checking.check import check
from fusedbn._bench.reporting.results import Failure
from fusedbn._bench.running.children import Children
from fusedbn._bench.running.runner import Options, run_case
from fusedbn._bench.suites.user_files import load_file
from tests.harness.support import ROOT, WRONG_MODELS, bench, case_of, problem_case, write

pytestmark = pytest.mark.usefixtures("forked_children")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

PROBLEM = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(channels, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.{last})

        def forward(self, x, factor):
            return self.layers(x) * factor

    ModelNew = Model

    def get_inputs():
        return [torch.rand(32, 4), 0.5]

    def get_init_inputs():
        return [4]
"""


def test_candidate_for_a_problem_file_is_checked_and_timed(tmp_path, capsys):
    path = write(tmp_path, "problem.py", PROBLEM.format(last="Linear(8, 3)"))
    status, document = bench(
        tmp_path, "--reference", path, "--candidate", path, "--peers", "eager", device=DEVICE
    )
    assert status == 0, document["results"][0]["failures"]
    assert set(document["results"][0]["timing"]["forward_backward"]["contenders"]) == {"eager", "ours"}
    assert "no sandbox" in capsys.readouterr().err


def test_random_reference_is_not_passed(tmp_path):
    path = write(tmp_path, "problem.py", PROBLEM.format(last="Dropout()"))
    assert "cannot be judged" in check(problem_case(path, candidate=path), 0).failures[0]


def test_forward_only_accepts_a_model_without_backward():
    case = case_of("batch_norm", candidate=WRONG_MODELS / "no_backward.py", gradients=False)
    result = run_case(case, Options())
    assert (result["status"], list(result["timing"])) == ("correct", ["forward"])


def test_crash_is_a_verdict(tmp_path, capsys):
    path = write(tmp_path, "crash.py", "import os\nprint('last words', flush=True)\nos.kill(os.getpid(), 9)")
    status, document = bench(tmp_path, "--task", "batch_norm", "--candidate", path)
    assert (status, document["results"][0]["status"]) == (1, "error")
    printed = capsys.readouterr().out
    assert "the process of crash.py is killed by SIGKILL" in printed
    assert "last words" in printed


def test_hang_is_a_verdict(tmp_path):
    path = write(tmp_path, "hang.py", "import threading\nthreading.Event().wait()")
    status, document = bench(tmp_path, "--task", "batch_norm", "--candidate", path, "--timeout", 1)
    assert status == 1
    assert document["results"][0]["failures"][0].startswith("hangs: no result within 1 s")


def test_death_of_one_child_ends_the_wait_for_the_other():
    children = Children(2)
    try:
        with pytest.raises(Failure, match="exits with code 3"):
            children.call(exec, [("import time; time.sleep(600)",), ("raise SystemExit(3)",)], 600)
    finally:
        children.close()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("class ModelNew(:", "SyntaxError"),
        ("import sys; sys.exit(0)", "broken.py calls sys.exit(0)"),
        ("class Model: ...", "does not define ModelNew"),
        ("raise RuntimeError('Error building\\n[1/2] nvcc\\nk.cu(3): error: no x')", "k.cu(3): error: no x"),
    ],
)
def test_file_that_does_not_load_is_a_verdict(text, cause, tmp_path):
    result = run_case(case_of("batch_norm", candidate=write(tmp_path, "broken.py", text)), Options())
    assert result["status"] == "error"
    assert cause in result["failures"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_file_saved_on_windows_loads(encoding, tmp_path):
    path = tmp_path / "windows.py"
    path.write_bytes("def unit():\r\n    return 'µs'\r\n".encode(encoding))
    unit = load_file(path, "unit").unit
    assert unit() == "µs"
    assert inspect.getsource(unit) == "def unit():\n    return 'µs'\n"  # as Triton reads it


def test_sync_task_starts_two_ranks(tmp_path, capsys):
    status, document = bench(
        tmp_path, "--task", "sync_batch_norm", "--size", "tiny", "2x8x3x3", device=DEVICE
    )
    assert status == 0, [result["failures"] for result in document["results"]]
    if torch.cuda.device_count() < 2:
        assert "prove correctness only" in capsys.readouterr().out
        assert document["results"][0]["timing"] == {}


def test_candidates_of_two_ranks_form_a_group(tmp_path):
    path = ROOT / "models" / "sync_batch_norm.py"
    arguments = "--task", "sync_batch_norm", "--size", "tiny", "--candidate", path
    status, document = bench(tmp_path, *arguments, device=DEVICE)
    assert status == 0, document["results"][0]["failures"]


def test_ranks_that_do_not_exchange_statistics_are_rejected_under_torchrun(tmp_path):
    local = write(tmp_path, "local.py", "from fusedbn.reference.bn_add_relu import Model as ModelNew")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = f"--local-addr 127.0.0.1 {ROOT / 'bench.py'} --task sync_batch_norm --device cpu"
    command = [
        sys.executable,
        *launch.split(),
        *arguments.split(),
        "--candidate",
        local,
        "--json",
        "out.json",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["failures"][0].startswith("rank 0: training: output is off"), done.stderr
    assert done.stdout.count("prove correctness only") == 1
