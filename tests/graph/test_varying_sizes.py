"""Which changes of size compile a graph again."""

import pytest
import torch
from torch import nn

from fusedbn._fusions import conv1x1, depthwise, stem, stored1x1
from tests.graph.support import C, Compiled, assert_as_accurate, batch, twins

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "without_tf32")]


@pytest.mark.parametrize("form", ["alone", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_rule_of_speed_guards_the_batch_and_not_the_plane(form, kernels, monkeypatch):
    monkeypatch.setattr(stem, "FEWEST_ROWS", 100)
    monkeypatch.setattr(conv1x1, "is_faster", lambda rows, *_: rows >= 100)
    monkeypatch.setattr(stored1x1, "is_faster", lambda rows, *_: rows < 100)
    for fusion, rule in (depthwise, "is_faster"), (stored1x1, "measuring_pays"):
        monkeypatch.setattr(fusion, rule, lambda elements, *_: elements >= 100 * C)
    convolutions = nn.Conv2d(3, C, 3, padding=1), nn.Conv2d(C, C, 3, padding=1, groups=C), nn.Conv2d(C, C, 1)
    layers = [layer for it in convolutions for layer in (it, nn.BatchNorm2d(C), nn.SiLU(), nn.Tanh())]
    stock, model = twins(nn.Sequential(*layers), kernels, torch.float32)
    compiled, graphs = Compiled(model, form, dynamic=True), []
    for shape in (2, 3, 5, 6), (2, 3, 9, 11), (4, 3, 5, 6):
        x = batch(kernels, torch.float32, shape).contiguous(memory_format=torch.channels_last)
        assert_as_accurate(stock, compiled, x)
        graphs.append(len(compiled.sites) // 3)
    assert graphs == [1, 1, 2]
