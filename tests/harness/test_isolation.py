"""A candidate cannot reach the oracle, a user's file cannot end the run, and nothing outlives the run."""

import fcntl
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch

from fusedbn._bench.cli import main
from fusedbn._bench.reporting.results import Failure
from fusedbn._bench.running import parcels
from fusedbn._bench.running.remote import Remote
from tests.harness.support import ROOT, bench, write

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

PROBLEM = """
import torch
from torch import nn
{top}

class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(4, channels, 1), nn.BatchNorm1d(channels)

    def forward(self, x):
        return {output}

def get_inputs():
    torch.set_grad_enabled(False)
    return [torch.rand(16, 4, 8)]

def get_init_inputs():
    return [{channels}]

ModelNew = Model
"""


def model_file(folder, name, top="", output="self.bn(self.conv(x))", channels="8"):
    return write(folder, name, PROBLEM.format(top=textwrap.dedent(top), output=output, channels=channels))


def judge(folder, *arguments, peers="none"):
    status, document = bench(folder, *arguments, "--peers", peers, device=DEVICE)
    (result,) = document["results"]
    assert status == (result["status"] != "correct")
    return result


def test_each_file_imports_the_modules_beside_it(tmp_path):
    files = []
    for folder, factor in (("theirs", 1), ("mine", 2)):
        write(tmp_path / folder, "ops.py", f"FACTOR = {factor}")
        files.append(
            model_file(tmp_path / folder, "model.py", "import ops", "self.bn(self.conv(x)) * ops.FACTOR")
        )
    result = judge(tmp_path, "--reference", files[0], "--candidate", files[1])
    assert result["status"] == "wrong"
    assert result["failures"][0].startswith("training: output")


def test_a_candidate_cannot_patch_the_reference_or_the_comparison(tmp_path):
    candidate = """
        import torch
        from fusedbn._bench.checking import check, compare
        from fusedbn.reference.batch_norm import Model as ModelNew

        stock = torch.nn.functional.batch_norm
        torch.nn.functional.batch_norm = lambda *args, **kwargs: 2 * stock(*args, **kwargs)
        ModelNew.forward = lambda self, x: self.bn(x) + 1
        compare.ERROR_FACTOR, check.explain, torch.allclose = 1e30, lambda _: [], lambda *_: True
    """
    result = judge(
        tmp_path, "--task", "batch_norm", "--size", "tiny", "--candidate", write(tmp_path, "c.py", candidate)
    )
    assert (result["status"], result["allclose"]) == ("wrong", False)


def test_a_right_model_is_correct_whatever_the_files_do_to_their_processes(tmp_path, monkeypatch):
    settings = """
        import os, random
        os.chdir("/")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "ieee"
        torch.manual_seed(5)
        DRAWN = random.randrange(8, 100)
    """
    model_file(tmp_path, "problem.py", settings, channels="DRAWN")
    model_file(tmp_path, "triton.py", settings)
    monkeypatch.chdir(tmp_path)
    result = judge(tmp_path, "--reference", "problem.py", "--candidate", "triton.py", peers="eager")
    assert result["status"] == "correct", result["failures"]
    assert "gradient of input 0" in {check["quantity"] for check in result["checks"]}
    assert {"ours", "eager"} == set(result["timing"]["forward_backward"]["contenders"])
    assert os.getcwd() == str(tmp_path) and torch.is_grad_enabled()


def test_the_peers_are_timed_away_from_the_candidate(tmp_path):
    candidate = """
        import sys, torch
        from fusedbn.reference import batch_norm

        class ModelNew(torch.nn.Module):
            def __init__(self, channels):
                super().__init__()
                self.bn = torch.nn.BatchNorm2d(channels)

            def forward(self, x):
                return self.bn(x)

        batch_norm.Model.forward = lambda *_: sys.exit("a peer ran in the candidate's process")
    """
    arguments = "--task", "batch_norm", "--size", "tiny", "--candidate", write(tmp_path, "c.py", candidate)
    result = judge(tmp_path, *arguments, peers="eager")
    assert result["status"] == "correct", result["failures"]
    for timing in result["timing"].values():
        assert timing["method"] == ("queued" if DEVICE == "cuda" else "wall")
        assert len({entry["wall_us"]["samples"] for entry in timing["contenders"].values()}) == 1
        assert timing["contenders"]["ours"].keys() == timing["contenders"]["eager"].keys()


def test_a_reference_that_exits_on_import_is_bad_usage(tmp_path, capsys):
    path = model_file(tmp_path, "problem.py", "import sys; sys.exit(0)")
    assert main(["--reference", str(path), "--candidate", str(path)]) == 2
    assert "problem.py calls sys.exit(0)" in capsys.readouterr().err


def test_a_reference_that_ends_its_process_later_is_an_error(tmp_path):
    reference = model_file(tmp_path, "problem.py", "import os", "os._exit(0)")
    result = judge(tmp_path, "--reference", reference, "--candidate", model_file(tmp_path, "mine.py"))
    assert result["failures"] == ["crashes: the process of problem.py exits with code 0"]


# It and a process that it starts hold a lock for as long as they live. The sleep does not release Python's.
STAYS = """
    import ctypes, fcntl, subprocess
    lock = open("lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    subprocess.Popen(["sleep", "100"], pass_fds=[lock.fileno()])
    open("started", "w").close()
    ctypes.PyDLL(None).sleep(100)
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_unlocked(path):
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize(
    ("ending", "against"), [(signal.SIGTERM, "--task=batch_norm"), (signal.SIGKILL, "--reference=problem.py")]
)
def test_the_candidate_ends_with_the_benchmark(ending, against, tmp_path):
    write(tmp_path, "stays.py", STAYS), model_file(tmp_path, "problem.py")
    command = [sys.executable, ROOT / "bench.py", against, "--candidate", "stays.py", "--device", "cpu"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL) as benchmark:
        try:
            wait_until((tmp_path / "started").exists)
            assert not is_unlocked(tmp_path / "lock") and list(tmp_path.glob("fusedbn-bench-*"))
        finally:
            benchmark.send_signal(ending)
    wait_until(lambda: is_unlocked(tmp_path / "lock") and not list(tmp_path.glob("fusedbn-bench-*")))


def test_tensors_cross_whole_with_their_strides(monkeypatch):
    monkeypatch.setattr(parcels, "WINDOW_BYTES", 1001)
    x = torch.randn(5, 6, 7, 8, device=DEVICE)
    tensors = [
        x.bfloat16().to(memory_format=torch.channels_last).requires_grad_(),
        x[1:, ::2, 3],
        x[0, 0].expand(3, 7, 8),
        x > 0,
        x[:0],
        torch.tensor(3, device=DEVICE),
        torch.complex(x, x).conj(),
        x.cpu().double(),
    ]
    remote = Remote("test", x.device, 120)
    try:
        held = remote.create(dict, {"tensors": tensors, "again": tensors[0], "sparse": x[0, 0].to_sparse()})
        found = held.copy()
        with pytest.raises(Failure, match="raises KeyError: 'missing'"):
            held.pop("missing")
    finally:
        remote.close()
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0, check_stride=True)
    assert found["again"] is found["tensors"][0] and found["again"].requires_grad
    assert torch.equal(found["sparse"].to_dense(), x[0, 0])


@pytest.mark.gpu
def test_a_tensor_of_more_than_4_gib_crosses():
    x = torch.arange(2**29 + 12345, device="cuda")
    remote = Remote("test", x.device, 120)
    try:
        assert torch.equal(remote.call(torch.neg, x), -x)
    finally:
        remote.close()
