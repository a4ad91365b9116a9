import torch
from torch import nn

import fusedbn
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites import networks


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


def test_converted_network_is_checked_compiled_and_timed():
    result = networks.check_network(NETWORK, Options())
    assert result["failures"] == []
    assert result["fullgraph"]
    networks.time_network(NETWORK, Options(), result)
    assert set(result["timing"]["training_step"]["contenders"]) == {"eager", "ours"}


def test_conversion_that_changes_the_function_is_rejected(monkeypatch):
    def convert(model):
        model[1].eps = 1.1e-5
        return model

    monkeypatch.setattr(fusedbn, "convert", convert)
    result = networks.check_network(NETWORK, Options())
    assert result["status"] == "wrong"
    assert any(failure.startswith("float64: logits") for failure in result["failures"])
