"""`--reference` without a candidate."""

import contextlib
import json
import signal
import threading
import time

import pytest
import torch

from fusedbn._bench.checking.streams import stall
from fusedbn._bench.cli import main
from fusedbn._bench.reporting import scores
from fusedbn._bench.running.children import Children
from fusedbn._bench.running.conditions import judged_case
from fusedbn._bench.running.memory import Allowance
from fusedbn._bench.suites.case import Case, Data
from fusedbn._bench.suites.problems import Problem, find_problems
from fusedbn._bench.timing.contenders import PEERS
from fusedbn._bench.timing.timers import becomes_idle
from tests.backends import HAS_GPU, KERNEL_DEVICE
from tests.harness.support import Miswritten, bench
from tests.source.support import problem_file

PLAIN, UNWRITABLE = "return self.bn(self.conv(x)).relu()", "return self.bn(x) * x.max().item()"


@pytest.fixture
def folder(tmp_path):
    problem_file(
        tmp_path, "return self.drop(self.bn(x))", "self.drop = nn.Dropout()", name="in/level1/2_a.py"
    )
    problem_file(tmp_path, UNWRITABLE, name="in/level2/10_b.py")
    other = problem_file(tmp_path, PLAIN, name="in/level2/11_c.py")
    other.write_text(other.read_text().replace("nn.BatchNorm2d(", "nn.GroupNorm(1, "))
    (tmp_path / "in" / "script.py").write_text("raise SystemExit(nn.BatchNorm2d)")
    return tmp_path / "in"


def test_a_folder_gives_its_problems_with_a_batch_norm(folder):
    assert [problem.name for problem in find_problems(folder, None, None)] == ["2_a.py", "10_b.py"]
    assert [problem.name for problem in find_problems(folder, ["level2/"], None)] == ["10_b.py"]


@pytest.mark.parametrize(("batch", "expected"), [(None, 3), (2, 2), (9, 3)])
def test_the_batch_only_shrinks(batch, expected, tmp_path):
    problem = Problem(problem_file(tmp_path, PLAIN), batch)
    assert len(problem.load().get_inputs()[0]) == problem.footprint().batch == expected


@pytest.mark.parametrize(
    ("forward", "batch", "gradients"),
    [
        (PLAIN, 3, True),
        ("return self.bn(x).relu().add_(1)", 3, False),
        ("return self.bn(x + 1e6)", 16, True),
    ],
)
def test_the_check_departs_from_a_problem_only_where_it_must(forward, batch, gradients, tmp_path):
    own = Case(Problem(problem_file(tmp_path, forward)), "", (), torch.float32, torch.device("cpu"))
    case, notes = judged_case(own, 0, None, False)
    assert (len(case.inputs(Data.UNIFORM)[0]), case.gradients, bool(notes)) == (
        batch,
        gradients,
        forward != PLAIN,
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_lucky_draw_does_not_make_a_problem_seem_steady(seed, tmp_path):
    problem = Problem(problem_file(tmp_path, "return self.bn(x + 1e6 * (x[0, 0, 0, 0] > x[0, 0, 0, 1]))"))
    case, _ = judged_case(Case(problem, "", (), torch.float32, torch.device("cpu")), seed, None, False)
    assert len(case.inputs(Data.UNIFORM)[0]) == 16


@pytest.mark.parametrize(("forward", "eps"), [(PLAIN, 1e-5), ("return self.bn(x / 100 + 0.5)", 0.1)])
def test_in_16_bits_a_larger_eps_steadies_the_reference_and_the_file_alike(forward, eps, tmp_path):
    problem = Problem(problem_file(tmp_path, forward))
    case, notes = judged_case(Case(problem, "", (), torch.bfloat16, torch.device("cpu")), 0, None, False)
    assert case.reference().bn.eps == case.task.adjusted(problem.load().Model(4)).bn.eps == eps
    assert case.gradients == (not notes) == (forward == PLAIN)


@pytest.mark.parametrize(
    ("forward", "moves"), [(PLAIN, True), ("return self.bn(self.conv(x)).view(3, -1)", False)]
)
def test_the_reference_takes_the_files_memory_format_if_it_can(forward, moves, tmp_path):
    own = Case(Problem(problem_file(tmp_path, forward)), "", (), torch.float32, torch.device("cpu"))
    weight = judged_case(own, 0, None, True)[0].reference().conv.weight
    assert weight.is_contiguous(memory_format=torch.channels_last) == moves


def test_export_keeps_what_exists_and_goes_on_after_a_refusal(folder, tmp_path, capsys):
    arguments = ["--reference", str(folder), "--short", "--export"]
    assert main([*arguments, str(tmp_path / "out")]) == 1
    assert "10_b.py:" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "out").rglob("*.py")] == ["2_a.py"]
    assert main([*arguments, str(tmp_path / "out")]) == 2
    assert "add --force" in capsys.readouterr().err
    assert main([*arguments, str(folder), "--force"]) == 2
    assert "the problem itself" in capsys.readouterr().err


@pytest.mark.slow
def test_a_folder_is_written_checked_and_timed(folder, tmp_path, capsys):
    status, document = bench(tmp_path, "--reference", folder, "--jobs", 2, "--export", tmp_path / "out")
    good, bad = sorted(document["results"], key=scores.natural_order)
    assert (status, good["status"], bad["status"]) == (1, "correct", "error")
    assert "reads a tensor's values" in bad["failures"][0]
    assert set(good["timing"]["forward"]["contenders"]) == {"eager", "exported"}
    assert good["allclose"] and good["allclose_of"]["exported_without_tf32"]
    assert any(check["quantity"] == "gradient of bn.weight" for check in good["checks"])
    assert "fast_0 = 50%" in capsys.readouterr().out
    assert "class ModelNew" in (tmp_path / "out" / "level1" / "2_a.py").read_text()


def test_a_numerically_wrong_file_in_a_folder_gets_no_time(forked_children, tmp_path, monkeypatch):
    """The check's inputs all take gradients, so only the comparison of the timed call shows the second."""
    faults = {
        "1_always": "True",
        "2_as_timed": "torch.is_grad_enabled() and not x.requires_grad",
        "3_never": "0",
    }
    paths = {name: problem_file(tmp_path, PLAIN, name=f"in/{name}.py") for name in faults}
    problems = [Miswritten(paths[name], condition) for name, condition in faults.items()]
    monkeypatch.setattr("fusedbn._bench.cli.find_problems", lambda *_: problems)
    status, document = bench(tmp_path, "--reference", tmp_path / "in", "--precision", "bf16")
    always, as_timed, never = found = sorted(document["results"], key=scores.natural_order)
    assert (status, [result["status"] for result in found]) == (1, ["wrong", "wrong", "correct"])
    assert always["failures"][0].startswith("training: output is off")
    assert as_timed["failures"][0].startswith("at the size that is timed, the error of exported")
    assert [bool(scores.wall_time(result, "exported")) for result in found] == [False, False, True]
    assert never["dtype"] == "bfloat16" and never["allclose"]


@pytest.mark.slow
def test_with_a_cuda_graph_the_peers_have_one_too(folder, tmp_path, capsys):
    arguments = "--reference", folder, "--only", "2_a", "--cuda-graph", "--peers", *PEERS
    status, document = bench(tmp_path, *arguments, "--plot", tmp_path / "p.png", device=KERNEL_DEVICE)
    contenders = document["results"][0]["timing"]["forward"]["contenders"]
    assert status == 0 and set(contenders) == {"exported", "eager", "eager_graph", "compile"}
    assert contenders["exported"]["replayed"] == contenders["eager_graph"]["replayed"] == HAS_GPU
    assert main(["--from-json", str(tmp_path / "results.json")]) == 0


@pytest.mark.slow
def test_a_budget_ends_the_run(folder, tmp_path):
    status, document = bench(tmp_path, "--reference", folder, "--budget", 0.01)
    assert (status, [result["status"] for result in document["results"]]) == (2, ["skipped"] * 2)


def stored(name, status, **times):
    entries = {key: {"wall_us": {"median": value, "q1": value, "q3": value}} for key, value in times.items()}
    timing = {"forward": {"method": "wall", "contenders": entries, "ratios": {}}}
    identity = {"kind": "problem", "group": "level2", "name": name}
    return identity | {"status": status, "failures": [], "notes": [], "timing": timing}


def test_the_table_has_the_means_and_fast_p(tmp_path, capsys):
    results = [
        stored("10_b", "correct", eager=90, compile=40, ours=80, backend=10, exported=50),
        stored("9_a", "wrong", eager=30, compile=60, ours=30),
    ]
    about = {"hardware": {"device": "cuda", "name": "GPU"}, "versions": {"fusedbn": "0", "torch": "2"}}
    (tmp_path / "r.json").write_text(json.dumps({"format_version": 1, "seed": 0, "results": results} | about))
    assert main(["--from-json", str(tmp_path / "r.json")]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "level2/9_a wrong 30 60 30 level2/10_b correct 1.80x 0.80x 50 90 40 80 10" in printed
    assert "geometric mean of 1 1.80x 0.80x" in printed
    assert "fast_0 = 50%, fast_1 = 50%, fast_1.5 = 50%, fast_2 = 0%" in printed
    assert "accepts too, and over p times as fast as eager: fast_0 = 0%" in printed


@pytest.mark.slow
def test_a_stopped_process_answers_only_once_it_continues():
    children = Children(1)
    try:
        children.call(time.monotonic, [()], 60)
        children.send_signal(signal.SIGSTOP)
        with pytest.raises(Exception, match="hangs"):
            children.call(time.monotonic, [()], 0.5)
        continued = time.monotonic()
        children.send_signal(signal.SIGCONT)
        assert children.call(time.monotonic, [()], 60)[0] > continued
    finally:
        children.close()


def test_memory_that_a_job_keeps_is_not_shared_until_it_is_given_back():
    memory, started = Allowance(10), threading.Event()

    def second_job():
        with memory.taking(4):
            started.set()

    memory.set_aside(8)
    with memory.taking(4):  # It is more than there is, so it runs alone.
        threading.Thread(target=second_job, daemon=True).start()
        assert not started.wait(0.05)
        memory.set_aside(-8)
        assert started.wait(60)


def queue_work(seconds):
    stall(0.001)
    torch.cuda.synchronize()
    stall(seconds)


def is_done():
    return torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_timing_waits_for_the_kernels_that_another_process_has_queued():
    device = torch.device("cuda")
    torch.zeros(1, device=device).zero_()
    with contextlib.closing(Children(1)) as other:
        other.call(queue_work, [(1.0,)], 120)
        has_waited = becomes_idle(device)
        assert other.call(is_done, [()], 10) == [True]
    if not has_waited:
        pytest.skip("yet another process uses the GPU")
