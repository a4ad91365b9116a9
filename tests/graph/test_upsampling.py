import itertools

import pytest
import torch
from torch.nn import functional as F

from fusedbn._fusions import upsampling
from tests.backends import KERNEL_DEVICE
from tests.graph.support import Block, Compiled, assert_same_step, batch, spy_on, twins, widest


@pytest.mark.parametrize(
    ("settings", "memory_format", "expected"),
    [
        ({"size": (10, 20)}, torch.channels_last, ["repeated"]),
        ({"scale_factor": 2.0}, torch.contiguous_format, ["repeated"]),
        ({"scale_factor": 3}, torch.channels_last, []),
        ({"size": (10, 11), "mode": "bilinear"}, torch.channels_last, ["upsampled"]),
        ({"size": (10, 3), "mode": "bilinear"}, torch.channels_last, []),
        ({"scale_factor": 2, "mode": "bicubic"}, torch.contiguous_format, []),
    ],
)
def test_what_is_replaced(settings, memory_format, expected, monkeypatch):
    calls = spy_on(monkeypatch, upsampling, "repeated", "upsampled")
    stock, model = twins(Block(lambda m, x: F.interpolate(x, **settings)), "cpu")
    assert_same_step(stock, Compiled(model, "traced"), batch("cpu").contiguous(memory_format=memory_format))
    assert sorted(set(calls)) == expected


def gradients(x, settings, change=lambda dy: dy):
    outputs = upsampling.upsampled(x, **settings), F.interpolate(x, **settings)
    torch.testing.assert_close(*outputs, check_stride=True)
    dy = change(torch.randn_like(outputs[1]))
    return [torch.autograd.grad(y, x, dy)[0] for y in outputs]


def test_a_broadcast_serves_any_size(monkeypatch):
    calls = spy_on(monkeypatch, upsampling, "repeated")
    stock, model = twins(Block(lambda m, x: F.interpolate(x, scale_factor=2)), "cpu")
    compiled = Compiled(model, "traced", dynamic=True)
    for plane in (5, 6), (7, 4):
        x = batch("cpu", shape=(3, 8, *plane)).contiguous(memory_format=torch.channels_last)
        assert_same_step(stock, compiled, x)
    assert calls


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("align_corners", [False, True])
def test_one_graph_gathers_for_any_sizes(align_corners, form, monkeypatch):
    def resized(x, like):
        return F.interpolate(x, like.shape[2:], mode="bilinear", align_corners=align_corners)

    calls = spy_on(monkeypatch, upsampling, "_gathered")
    compiled, device = Compiled(resized, form, dynamic=True), KERNEL_DEVICE
    bound = 1e-9 if device == "cpu" else 1e-4
    # Long sums of any length, and short ones that are no longer than at first.
    for place, planes in enumerate([((5, 6), (31, 13)), ((3, 7), (25, 9)), ((9, 4), (5, 8))]):
        x, dy = (
            batch(device, widest(device), (2, 8, *it)).to(memory_format=torch.channels_last) for it in planes
        )
        x.requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            found = [torch.autograd.grad(function(x, dy), x, dy) for function in (compiled, resized)]
        torch.testing.assert_close(*found, rtol=bound, atol=bound)
    assert calls or form == "inductor"  # whose cache may hold the graph


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("align_corners", [False, True])
def test_every_output_is_gathered(align_corners, memory_format):
    mode = {"mode": "bilinear", "align_corners": align_corners}
    targets = [{"size": (size, 2 * size + 1)} for size in (7, 8, 13, 14, 21, 57)]
    for factor, recomputes in itertools.product((1.0, 1.1, 1.5, 2.0, 2.7, 8.0), (None, True)):
        targets.append({"scale_factor": factor, "recompute_scale_factor": recomputes})
    for plane, target in itertools.product([(1, 1), (1, 4), (2, 3), (7, 5), (6, 15)], targets):
        x = torch.randn(2, 2, *plane, dtype=torch.float64).to(memory_format=memory_format).requires_grad_()
        torch.testing.assert_close(*gradients(x, mode | target), msg=f"{plane} {target}")


@pytest.mark.parametrize(("mode", "plane"), [("linear", [5]), ("trilinear", [2, 3, 4])])
def test_other_ranks(mode, plane):
    x = torch.randn(2, 3, *plane, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(*gradients(x, {"mode": mode, "scale_factor": 2.5}))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_reaches_only_its_sources(value):
    def spoil(dy):
        dy[0, 0, 9, 14] = value
        return dy

    x = torch.randn(1, 2, 6, 7, dtype=torch.float64, requires_grad=True)
    actual, expected = gradients(x, {"mode": "bilinear", "scale_factor": 4}, spoil)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert (~actual.isfinite()).sum() == 4
