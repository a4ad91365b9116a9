import pytest
import torch
from torch.nn import functional as F

from fusedbn._fusions import sliding_max
from tests.graph.support import Block, Compiled, assert_same_step, batch, spy_on, twins


@pytest.mark.parametrize("window", [(5, 5), (6, 7), (13, 13)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_ties_and_nan_go_where_pytorch_sends_them(window, memory_format):
    x = torch.randint(3, (4, 3, 9, 6)).double()
    x[1][torch.rand(x.shape[1:]) < 0.1] = torch.nan
    x[2][torch.rand(x.shape[1:]) < 0.95] = -torch.inf
    x[3, 0], x[3, 1, 4] = -torch.inf, torch.inf
    x, padding = x.contiguous(memory_format=memory_format).requires_grad_(), [size // 2 for size in window]
    outputs = sliding_max.sliding_max(x, window, padding), F.max_pool2d(x, window, 1, padding)
    dy = torch.randn_like(outputs[1])
    dy[0, 0, 4, 3], dy[0, 1, 0, 0] = torch.nan, torch.inf
    torch.testing.assert_close(*outputs, rtol=0, atol=0, equal_nan=True, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in outputs), equal_nan=True)


@pytest.mark.parametrize(
    ("settings", "is_replaced"),
    [((5, 1, 2), True), ((5, 1, 1), True), ((5, 2, 2), False), ((3, 1, 1), False), ((5, 1, 2, 2), False)],
)
def test_only_a_large_window_with_a_stride_of_1_is_replaced(settings, is_replaced, monkeypatch):
    calls = spy_on(monkeypatch, sliding_max, "sliding_max")
    stock, model = twins(Block(lambda m, x: F.max_pool2d(x, *settings)), "cpu")
    assert_same_step(stock, Compiled(model, "traced"), batch("cpu"))
    assert bool(calls) == is_replaced
