import re

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn._bench.cli import main
from fusedbn._bench.reporting import results
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites import networks
from fusedbn._bench.timing import steps


class Small(networks.Network):
    """Stands in for the networks, whose packages are optional."""

    shape = (4, 3, 16, 16)

    def __post_init__(self):
        pass

    def stock(self, seed):
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 8, 4, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 1000))
        return model.to(self.device, memory_format=torch.channels_last)


NETWORK = Small("resnet50", torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@pytest.fixture(autouse=True)
def _restore_cudnn_search(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)


def test_converted_network_is_checked_compiled_and_timed(tmp_path, capsys):
    result = networks.check_network(NETWORK, Options())
    assert result["failures"] == []
    assert result["fullgraph"]
    assert "backend, float64" in {check["stage"] for check in result["checks"]}
    steps.time_network(NETWORK, Options(), result)
    contenders = result["timing"]["training_step"]["contenders"]
    assert set(contenders) == {"eager", "ours", "backend_alone"}
    on_gpu = {"device_us", "peak_bytes"} if NETWORK.device.type == "cuda" else set()
    assert all(set(entry) == {"wall_us", "first_step_seconds", *on_gpu} for entry in contenders.values())

    document = results.new_document(NETWORK.device, 0)
    results.add(document, result)
    results.save(document, tmp_path / "steps.json")
    assert main(["--from-json", str(tmp_path / "steps.json"), "--plot", str(tmp_path / "steps.svg")]) == 0
    printed = capsys.readouterr().out
    assert "backend, without Inductor" in printed and "first step" in printed


def test_a_step_stored_by_the_first_release_is_shown(tmp_path, capsys):
    entries = {
        name: {"wall_us": {"median": time, "q1": time, "q3": time, "samples": 5}, "peak_bytes": 11 << 30}
        for name, time in {"eager": 63e3, "compile": 45e3, "ours": 30e3}.items()
    }
    timing = {"training_step": {"method": "wall", "contenders": entries, "ratios": results.ratios(entries)}}
    document = results.new_document(NETWORK.device, 0)
    results.add(document, results.new_result(NETWORK.describe()) | {"timing": timing})
    results.save(document, tmp_path / "steps.json")
    assert main(["--from-json", str(tmp_path / "steps.json")]) == 0
    assert re.search(r"fusedbn.convert +30.0 ±0% +1.50x +11.00", capsys.readouterr().out)


@pytest.mark.parametrize(("mode", "graphs"), [("max-autotune", True), ("max-autotune-no-cudagraphs", False)])
def test_only_the_peer_gets_the_compile_mode_and_all_get_its_cuda_graphs(mode, graphs, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda model, **arguments: calls.append(arguments) or model)
    steps.time_network(NETWORK, Options(peers=("compile",), compile_mode=mode), results.new_result({}))
    assert [(call.get("backend"), call.get("mode"), call.get("options")) for call in calls] == [
        (None, mode, None),
        ("fusedbn", None, {"cuda_graphs": graphs, "inductor": False}),
        ("fusedbn", None, {"cuda_graphs": graphs}),
    ]


def test_conversion_that_changes_the_function_is_rejected(monkeypatch):
    def convert(model):
        model[1].eps = 1.1e-5
        return model

    monkeypatch.setattr(fusedbn, "convert", convert)
    result = networks.check_network(NETWORK, Options())
    assert result["status"] == "wrong"
    assert any(failure.startswith("float64: logits") for failure in result["failures"])
