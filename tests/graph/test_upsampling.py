import pytest
import torch
from torch.nn import functional as F

from fusedbn._fusions import upsampling
from tests.graph.support import Block, Compiled, assert_same_step, batch, twins


@pytest.mark.parametrize(
    ("settings", "memory_format", "is_replaced"),
    [
        ({"size": (10, 20)}, torch.channels_last, True),
        ({"scale_factor": 2.0}, torch.contiguous_format, True),
        ({"scale_factor": 3}, torch.channels_last, False),
        ({"size": (10, 11)}, torch.channels_last, False),
        ({"scale_factor": 2, "mode": "bilinear"}, torch.channels_last, False),
    ],
)
def test_only_a_whole_factor_becomes_a_broadcast(settings, memory_format, is_replaced, monkeypatch):
    calls, repeated = [], upsampling.repeated
    monkeypatch.setattr(upsampling, "repeated", lambda *given: calls.append(1) or repeated(*given))
    stock, model = twins(Block(lambda m, x: F.interpolate(x, **settings)), "cpu")
    assert_same_step(stock, Compiled(model, "traced"), batch("cpu").contiguous(memory_format=memory_format))
    assert bool(calls) == is_replaced
