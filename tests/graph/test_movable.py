"""The backend moves an operation to channels-last only where PyTorch computes the same in both layouts."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedbn._graph import layout_choice, movable
from fusedbn._graph.nodes import operation
from fusedbn._graph.operations import FOR_ANY_FORMAT
from tests.graph.moved_operations import SHAPES, cases, disagreement
from tests.graph.support import C, Compiled, assert_as_accurate, batch, twins
from tests.source.support import Written, assert_same_in_both_modes

# Rounding in another order stays far below these. The faults that are known are off by 50% and more.
BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def result_nodes(function, x):
    """For each tensor that the function returns, the node of Dynamo's graph that gives it."""
    found = []

    def backend(module, _):
        found.extend(module.graph.output_node().args[0])
        return lambda *inputs: [None] * len(found)

    torch.compile(function, backend=backend, fullgraph=True)(x)
    return found


@functools.cache
def moved_cases(rank):
    """Each case whose operation the backend would move, with that operation's name."""
    every = cases(rank)
    nodes = result_nodes(lambda x: [case(x) for case in every], torch.empty(SHAPES[rank][1]))
    return [
        (case, operation(node)) for case, node in zip(every, nodes, strict=True) if movable.is_movable(node)
    ]


def test_every_operation_that_may_move_has_cases():
    covered = {name for rank in SHAPES for _, name in moved_cases(rank)}
    never_moved = {name for name in FOR_ANY_FORMAT if name.endswith("1d")} | {"adaptive_max_pool3d"}
    assert covered == FOR_ANY_FORMAT - never_moved


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("rank", SHAPES)
def test_both_layouts_agree_over_the_settings(rank, dtype, without_tf32):
    faults = []
    for shape in SHAPES[rank]:
        x = batch("cuda", dtype, shape)
        found = [(case, disagreement(case, x)) for case, _ in moved_cases(rank)]
        faults += [(shape, case, error) for case, error in found if not error <= BOUNDS[dtype]]
    assert faults == []


@pytest.mark.parametrize(
    ("function", "shape", "moves"),
    [
        (lambda x: F.avg_pool2d(x, 3, 1), (2, C, 6, 6), True),
        (lambda x: F.avg_pool2d(x, 3, 1, 1), (2, C, 6, 6), False),
        (lambda x: F.avg_pool2d(x, kernel_size=3, padding=(0, 1)), (2, C, 6, 6), False),
        (lambda x: F.avg_pool3d(x, 2), (2, C, 6, 6), False),  # no batch
        (lambda x: F.avg_pool1d(x, 3, 1, 1), (2, C, 6), False),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (2, 16, 2**11, 2**12), True),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (2, 16, 2**12, 2**12), False),
    ],
)
def test_what_no_case_covers_stays_contiguous(function, shape, moves):
    (node,) = result_nodes(lambda x: [function(x)], torch.empty(shape, device="meta"))
    assert movable.is_movable(node) == moves


POOLS = {
    "3x3": lambda: nn.AvgPool2d(3, 1, 1),
    "7x7": lambda: nn.AvgPool2d(7, 1, 3),
    "strided": lambda: nn.AvgPool2d(3, 2, (0, 1), ceil_mode=True, count_include_pad=False),
}


def around(pool, conv=nn.Conv2d, norm=nn.BatchNorm2d):
    return nn.Sequential(conv(C, 16, 3, padding=1), norm(16), nn.SiLU(), pool, conv(16, C, 3, padding=1))


@pytest.mark.kernel
@pytest.mark.parametrize("form", ["alone", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("pool", POOLS)
def test_a_padded_average_pool_has_its_gradient(pool, form, kernels, any_size):
    stock, model = twins(around(POOLS[pool]()), kernels, torch.float32)
    x = batch(kernels, torch.bfloat16, (4, C, 12, 12)).float()
    assert_as_accurate(stock, Compiled(model, form), x)
    if form == "alone":  # A CPU's kernel is right in both layouts, so see which one the pool has saved.
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
        with hooks, torch.autocast(kernels, torch.bfloat16):
            Compiled(model)(x)
        assert {t.is_contiguous() for t in saved if t.shape == (4, 16, 12, 12)} == {False, True}


@pytest.mark.gpu
@pytest.mark.kernel
@pytest.mark.parametrize("form", ["alone", "inductor"])
def test_an_adaptive_max_pool_of_volumes_has_its_gradient(form, kernels, any_size):
    layers = [*around(nn.Identity(), nn.Conv3d, nn.BatchNorm3d), nn.BatchNorm3d(C), nn.AdaptiveMaxPool3d(3)]
    stock, model = twins(nn.Sequential(*layers), kernels, torch.float32)
    x = batch(kernels, torch.float16, (4, C, 6, 6, 6)).float()
    assert_as_accurate(stock, Compiled(model, form), x, torch.float16)


@pytest.mark.parametrize(("pool", "moves"), [("3x3", True), ("7x7", False)])
def test_inductor_is_given_no_moved_graph_in_which_it_calls_a_faulty_kernel(pool, moves):
    model = around(POOLS[pool]()).bfloat16()
    (node,) = result_nodes(lambda x: [model(x)], batch("cpu", torch.bfloat16, (2, C, 8, 8)))
    assert layout_choice.gains_from_channels_last(node.graph, True, []) == moves


def written_around(folder, pool):
    """Four convolutions in a row make a float32 model move."""
    layers = (
        "*[part for _ in range(4) for part in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU())]"
    )
    constructor = f"self.body = nn.Sequential({layers}, {pool}, {layers})"
    return Written(folder, "return self.body(self.bn(self.conv(x)))", constructor)


def test_a_written_file_keeps_a_padded_pool_contiguous(device, tmp_path, monkeypatch):
    written = written_around(tmp_path, "nn.AvgPool2d(3, 1, 1)")
    assert "channels_last" in written.forward
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    reference, ours = written.pair(device=device)
    assert_same_in_both_modes(reference, ours)
    given, pool = [], F.avg_pool2d
    monkeypatch.setattr(F, "avg_pool2d", lambda x, *rest: given.append(x.is_contiguous()) or pool(x, *rest))
    ours(torch.randn(3, 4, 6, 6, device=device))
    assert given == [True]


def test_a_written_file_that_moves_a_pool_refuses_a_padding(tmp_path):
    written = written_around(tmp_path, "nn.AvgPool2d(3, 1, option or 0)")
    written.pair(4, 0)
    with pytest.raises(RuntimeError, match=r"padding=0, not 1"):
        written.pair(4, 1)
