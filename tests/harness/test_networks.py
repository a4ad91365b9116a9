import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn._bench.checking import training_step
from fusedbn._bench.cli import main
from fusedbn._bench.reporting import results
from fusedbn._bench.suites import networks
from fusedbn._bench.suites.case import UsageError
from fusedbn._bench.timing.steps import Form
from fusedbn._fusions.conv1x1 import conv1x1_kernels
from fusedbn.extensions.loader import OPS
from tests.backends import KERNEL_DEVICE
from tests.harness.support import ROOT, bench, write

pytestmark = pytest.mark.usefixtures("forked_children")

FILE = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout())

        def forward(self, x, gain):
            y = self.body(x)
            return {"map": y * gain, "means": [y.mean((2, 3))]}

    def get_inputs():
        return [torch.randn(4, 3, 8, 8), 2]

    def get_init_inputs():
        return [8]
"""


def small(_):
    first = nn.Conv2d(3, 8, 8, 8, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU())


RECIPE = networks.Recipe("torch", small, "", (4, 3, 64, 64))
NETWORK = networks.Network("small", RECIPE, torch.device(KERNEL_DEVICE))


@pytest.fixture(autouse=True)
def _small_network_in_this_process(monkeypatch):
    """It stands in for the listed ones, whose packages are optional."""
    monkeypatch.setitem(networks.NETWORKS, "small", RECIPE)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr("fusedbn._bench.running.jobs._needs_own_process", lambda job: False)


def run(folder, *arguments, device="cpu"):
    status, document = bench(folder, "--network", *arguments, device=device)
    (result,) = document["results"]
    return status, result


def test_no_unit_of_a_gate_is_checked_at_its_kink():
    """Rounding would flip it for many samples at once, and a right network would be called wrong."""

    def gated(_):
        return nn.Sequential(*small(_), nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 200, 1))

    network = dataclasses.replace(NETWORK, recipe=dataclasses.replace(RECIPE, build=gated))
    stock = network.stock(0)
    for draw in training_step.draw_steps(network, stock, Form("eager", network, stock), 0, 1.0):
        y = draw.exact["output 0"]
        assert y.abs().min() > 0.05 * y.abs().mean() and y.min() < 0 < y.max()


@pytest.mark.kernel
def test_every_form_is_checked_in_16_bits_and_timed(kernels, in_this_process, tmp_path, capsys):
    arguments = "--dtype", "bfloat16", "--peers", "eager", "--plot", tmp_path / "steps.svg"
    status, result = run(tmp_path, "small", *arguments, device=kernels)
    assert status == 0, result["failures"]
    assert result["fullgraph"] and result["gradient_limit"] < 0.2
    stages = {check["stage"] for check in result["checks"] if check["quantity"].startswith("gradient")}
    assert {"training", "backend without Inductor, training", "backend without Inductor, float64"} < stages
    contenders = result["timing"]["training_step"]["contenders"]
    assert set(contenders) == {"eager", "ours", "backend_alone"}
    on_gpu = {"device_us", "peak_bytes"} if kernels == "cuda" else set()
    assert all(set(entry) == {"wall_us", "first_step_seconds", *on_gpu} for entry in contenders.values())
    printed = capsys.readouterr().out
    assert "backend, without Inductor" in printed and "first step" in printed
    assert f"{contenders['eager']['wall_us']['median'] / 1e3:,.1f} ms" in (tmp_path / "steps.svg").read_text()


@pytest.mark.kernel
def test_a_wrong_gradient_in_a_16_bit_kernel_fails(kernels, in_this_process, tmp_path):
    """No wider type reaches the 1x1 convolution's kernels, and the fault shows in no output."""
    assert conv1x1_kernels()
    operator = OPS._conv1x1_backward.default
    key = "CUDA" if kernels == "cuda" else "CPU"
    kernel = torch.library.get_kernel(operator, key)

    def too_large(keys, *arguments):
        return [gradient * 1.25 for gradient in kernel.call_boxed(keys, *arguments)]

    with torch.library._scoped_library(operator.namespace, "IMPL") as library:
        library.impl(operator, too_large, key, with_keyset=True)
        status, result = run(tmp_path, "small", "--dtype", "bfloat16", "--peers", "eager", device=kernels)
    assert status == 1 and result["timing"] == {}
    assert re.match(r"backend without Inductor, nearly linear: gradient of \d is off", result["failures"][0])


def test_conversion_that_changes_the_function_slightly_is_rejected(monkeypatch, tmp_path):
    def convert(model):
        model[1].eps = 1.1e-5
        return model

    monkeypatch.setattr(fusedbn, "convert", convert)
    status, result = run(tmp_path, "small")
    assert status == 1 and result["failures"][0].startswith("float64: outputs")


def test_a_file_with_dropout_and_several_outputs(tmp_path):
    status, result = run(tmp_path, write(tmp_path, "mine.py", FILE), "--peers", "none")
    assert status == 0, result["failures"]
    assert result["checks"] and result["timing"] == {}


@pytest.mark.parametrize("pools", [True, False])
def test_one_process_stands_for_eight_ranks(pools, monkeypatch, in_this_process, tmp_path):
    monkeypatch.setitem(networks.NETWORKS, "small", dataclasses.replace(RECIPE, synchronised=True))
    if not pools:  # Equal batches differ from one only in the running variance's correction.
        monkeypatch.setattr(fusedbn, "convert", lambda model, sync: model)
    status, result = run(tmp_path, "small", "--size", "2x3x16x16")
    assert (status == 0) == pools, result["failures"]
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_a_synchronised_step_is_checked_and_timed_under_torchrun(tmp_path):
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = f"--local-addr 127.0.0.1 {ROOT / 'bench.py'} --network mine.py --device cpu --json out.json"
    write(tmp_path, "mine.py", FILE)
    command = [sys.executable, *launch.split(), *arguments.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert set(result["timing"]["training_step"]["contenders"]) == {"ours", "backend_alone"}
    assert done.stdout.count("A step of 2 ranks under DDP") == 1


@pytest.mark.parametrize(
    ("name", "library", "shape"),
    [
        ("torchvision:efficientnet_b0", "torchvision", (64, 3, 224, 224)),
        ("lraspp_mobilenet_v3_large", "torchvision", (8, 3, 520, 520)),
        ("timm:resnet50", "timm", (64, 3, 224, 224)),
        ("cs3darknet_s", "timm", (64, 3, 256, 256)),
    ],
)
def test_a_name_is_found_in_its_library(name, library, shape):
    pytest.importorskip(library)
    recipe = networks.recipe_for(name)
    assert (recipe.library, recipe.shape) == (library, shape)


@pytest.mark.parametrize(
    "name", ["resnet5", "timm:hf-hub:some/model", "fasterrcnn_resnet50_fpn", "absent.py"]
)
def test_other_names_are_refused(name):
    with pytest.raises(UsageError, match=r"unknown network|no such file"):
        networks.recipe_for(name)


def test_a_step_stored_by_the_first_release_is_shown(tmp_path, capsys):
    entries = {
        name: {"wall_us": {"median": time, "q1": time, "q3": time, "samples": 5}, "peak_bytes": 11 << 30}
        for name, time in {"eager": 63e3, "compile": 45e3, "ours": 30e3}.items()
    }
    timing = {"training_step": {"method": "wall", "contenders": entries, "ratios": results.ratios(entries)}}
    document = results.new_document(NETWORK.device, 0)
    document["hardware"]["device"] = "cuda"
    results.add(document, results.new_result(NETWORK.describe()) | {"timing": timing})
    results.save(document, tmp_path / "steps.json")
    assert main(["--from-json", str(tmp_path / "steps.json")]) == 0
    assert re.search(r"fusedbn.convert +30.0 ±0% +1.50x +11.00", capsys.readouterr().out)


@pytest.mark.parametrize(("mode", "graphs"), [("max-autotune", True), ("max-autotune-no-cudagraphs", False)])
def test_the_peer_and_the_backend_get_the_same_compile_mode(mode, graphs, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda model, **arguments: calls.append(arguments) or model)
    for name in ("compile", "backend", "backend_alone"):
        Form(name, NETWORK, NETWORK.stock(0), mode)
    assert [(call.get("backend"), call.get("mode"), call.get("options")) for call in calls] == [
        (None, mode, None),
        ("fusedbn", mode, None),
        ("fusedbn", None, {"cuda_graphs": graphs, "inductor": False}),
    ]
