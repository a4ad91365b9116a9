"""The command line, as a user meets it."""

import json
import os
import re

import pytest
import torch

from fusedbn._bench import cli
from fusedbn._bench.cli import main
from fusedbn._bench.reporting import results
from fusedbn._bench.suites.grids import GRIDS
from fusedbn._bench.suites.tasks import TASKS
from fusedbn._bench.timing import contenders
from fusedbn._modelnew.export.modules import ExportError
from tests.harness.support import ROOT, bench, write

STORED = ROOT / "tests" / "released" / "results.json"


def test_list_names_everything(capsys):
    assert main(["--list"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in [*TASKS, *GRIDS, "resnet50", "64x64x512x512"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to run"),
        ("--task batchnorm", ", ".join(TASKS)),
        ("--grid layer", ", ".join(GRIDS)),
        ("--task batch_norm --size 7", "has no size '7'"),
        ("--task batch_norm --size 8x8x8", "has no size"),
        ("--task batch_norm --size 8x0x8x8", "has no size"),
        ("--task batch_norm --size 1x8x1x1", "one value per channel"),
        ("--task batch_norm --size 4096x4096x4096x4096", "GiB"),
        ("--task batch_norm --device cuda:99", "cuda:99 is not there"),
        ("--task batch_norm --device tpu", "unknown device"),
        ("--task batch_norm --jobs 0", "must be positive"),
        ("--task batch_norm --json missing/results.json", "cannot write"),
        ("--task batch_norm --plot times.txt", ".png"),
        ("--task gemm_scale_bn --layout channels_last", "no channels-last layout"),
        ("--grid layers --compile-mode max-autotune", "applies to --network"),
        ("--grid layers --size 0", "apply to --task"),
        ("--task batch_norm --candidate missing.py", "no such file"),
        ("--task all --candidate missing.py", "exactly one --task"),
        ("--reference problem.py", "no such file"),
        ("--reference .", "no problem with a BatchNorm"),
        ("--reference . --task batch_norm", "goes with none of"),
        ("--reference . --batch 0", "must be positive"),
        ("--task batch_norm --batch 2", "apply to --reference"),
        ("--task batch_norm --export model.py --short", "apply to --reference"),
        ("--task all --export model.py", "exactly one --task"),
        (
            "--task batch_norm --json out.svg --plot ./out.svg",
            "--plot would overwrite out.svg, the file of --json",
        ),
        ("--from-json out.svg --plot out.svg", "the file of --from-json"),
        ("--from-json missing.json", "not a result file"),
    ],
)
def test_bad_usage_exits_with_2(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_overwritten_through_a_link(link, tmp_path, capsys):
    candidate = write(tmp_path, "mine.py", "mine")
    link(candidate, tmp_path / "out.json")
    assert (
        main(["--task", "batch_norm", "--candidate", str(candidate), "--json", f"{tmp_path}/out.json"]) == 2
    )
    assert "the file of --candidate" in capsys.readouterr().err
    assert candidate.read_text() == "mine"


def test_export_does_not_overwrite_its_own_source(capsys):
    assert main(["--task", "batch_norm", "--export", str(ROOT / "models" / "batch_norm.py")]) == 2
    assert "which the task is made from" in capsys.readouterr().err


def test_task_reports_checks_and_times(tmp_path, capsys):
    status, document = bench(tmp_path, "--task", "gemm_scale_bn", "--size", "tiny", "9x17x5", "--seed", 7)
    assert status == 0
    assert "No CUDA kernel was timed" in capsys.readouterr().out
    assert (document["format_version"], document["seed"]) == (1, 7)
    assert document["versions"]["torch"] == torch.__version__
    assert [result["shape"] for result in document["results"]] == [[64, 192, 96], [9, 17, 5]]
    first, second = document["results"]
    assert {check["stage"] for check in first["checks"]} == {"training", "eval", "large mean"}
    quantities = {check["quantity"] for check in first["checks"]}
    assert quantities >= {"output", "gradient of input 0", "gradient of scale", "bn.running_var"}
    speedups = []
    for result in (first, second):
        times = result["timing"]["forward_backward"]["contenders"]
        speedups.append(times["eager"]["wall_us"]["median"] / times["ours"]["wall_us"]["median"])
    mean = document["summary"]["gemm_scale_bn"]["forward_backward"]["speedup"]["geomean"]
    assert mean == pytest.approx((speedups[0] * speedups[1]) ** 0.5)


def test_speedup_is_over_the_faster_peer_and_never_over_tf32():
    times = {"eager": 30, "compile": 20, "tf32": 1, "ours": 10, "floor": 8}
    entries = {name: {"device_us": {"median": t}, "wall_us": {"median": 50}} for name, t in times.items()}
    ratios = results.ratios(entries)
    assert (ratios["speedup"], ratios["over_floor"], ratios["wall_over_eager"]) == (2, 1.25, 1)


def test_tf32_row_leaves_the_settings_as_they_were():
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32, matmul.fp32_precision
    with contenders.tf32():
        assert matmul.allow_tf32
    assert (matmul.allow_tf32, matmul.fp32_precision) == before


def test_failing_case_loses_no_other_result(tmp_path, monkeypatch):
    on_disk = []

    def fail(case):
        on_disk.extend(json.loads((tmp_path / "results.json").read_text())["results"])
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(TASKS["batch_renorm"], "ours", fail)
    status, document = bench(
        tmp_path, "--task", "batch_norm", "batch_renorm", "bn_backward", "--peers", "none"
    )
    assert status == 1
    assert [result["status"] for result in document["results"]] == ["correct", "error", "correct"]
    assert document["results"][1]["failures"] == ["raises RuntimeError: no such kernel"]
    assert [result["task"] for result in on_disk] == ["batch_norm"]
    assert not any(result["timing"] for result in document["results"])


def test_size_all_skips_what_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(type(TASKS["batch_norm"]), "sizes", {"fits": (4, 4, 4, 4), "huge": (4096,) * 4})
    status, document = bench(tmp_path, "--task", "batch_norm", "--size", "all", "--peers", "none")
    assert status == 0
    assert [result["status"] for result in document["results"]] == ["correct", "skipped"]


def test_grids_and_accuracy_in_one_run(tmp_path, capsys):
    status, document = bench(tmp_path, "--grid", "scaling", "eval", "--accuracy")
    assert status == 0
    assert list(document["summary"]) == ["scaling", "eval", "accuracy"]
    assert list(document["summary"]["eval"]) == ["forward"]
    assert document["results"][1]["shape"][0] == 10 * document["results"][0]["shape"][0]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("ten times the batch", "ulp"))


def test_stored_results_still_print_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "times.svg"
    assert main(["--from-json", str(STORED), "--task", "bn_backward", "--plot", str(picture)]) == 0
    printed = capsys.readouterr().out
    assert "wall time" in printed
    assert "ulp" not in printed
    assert all(label in picture.read_text() for label in ("8x32x14x14", "PyTorch eager", "floor"))


def test_device_time_and_memory_are_printed(tmp_path, capsys):
    document = json.loads(STORED.read_text())
    result = document["results"][0]
    result["tf32"] = {"failures": ["too coarse"], "allclose": False, "checks": result["checks"]}
    timing = result["timing"]["forward"]
    timing["method"] = "graph"
    for entry in timing["contenders"].values():
        entry.update(device_us={"median": 123.4, "q1": 120, "q3": 125}, peak_bytes=77 << 20)
    path = tmp_path / "device.json"
    path.write_text(json.dumps(document))
    assert main(["--from-json", str(path)]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("device time", "123.4 ±2%", "77.0", "eager with TF32", "rejects"))


def test_results_of_a_later_format_are_refused(tmp_path, capsys):
    path = tmp_path / "later.json"
    path.write_text('{"format_version": 2, "results": []}')
    assert main(["--from-json", str(path)]) == 2
    assert "newer fusedbn" in capsys.readouterr().err


def test_export_overwrites_only_when_forced(tmp_path, monkeypatch, capsys):
    def export_task(name):
        if name != "batch_norm":
            raise ExportError(f"{name} cannot be exported")
        return "exported"

    monkeypatch.setattr(cli, "export_task", export_task)
    path = tmp_path / "model.py"
    path.write_text("mine")
    assert main(["--task", "batch_norm", "--export", str(path)]) == 2
    assert main(["--task", "sync_batch_norm", "--export", str(path), "--force"]) == 2
    assert "cannot be exported" in capsys.readouterr().err
    assert path.read_text() == "mine"
    assert main(["--task", "batch_norm", "--export", str(path), "--force"]) == 0
    assert path.read_text() == "exported"


@pytest.mark.gpu
def test_device_times_come_from_graphs(tmp_path):
    arguments = "--task", "gemm_scale_bn", "--size", "small", "--peers", "eager"
    status, document = bench(tmp_path, *arguments, device="cuda")
    assert status == 0
    for timing in document["results"][0]["timing"].values():
        assert timing["method"] == "graph"
        assert set(timing["contenders"]) == {"eager", "tf32", "ours", "floor"}
        assert all(
            entry.keys() == {"device_us", "wall_us", "peak_bytes"} for entry in timing["contenders"].values()
        )


def test_without_a_gpu_it_says_so_first_and_prints_no_speedup(tmp_path, capsys):
    status, document = bench(tmp_path, "--task", "batch_norm")
    printed = capsys.readouterr()
    assert status == 0 and document["results"][0]["timing"]
    assert "none of fusedbn's kernels will be timed" in printed.err.splitlines()[0]
    assert "speedup" not in printed.out and not re.search(r"\d\.\d\dx", printed.out)
