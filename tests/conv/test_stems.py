"""A first convolution, on patches or on blocks of pixels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusedbn._fusions import inductor, stem, stored1x1
from fusedbn.functional import conv_batch_norm
from tests import backends
from tests.conv.steps import ConvStep, stock
from tests.graph.support import Compiled, assert_as_accurate, batch, twins

pytestmark = pytest.mark.kernel


@pytest.fixture
def convolutions(monkeypatch):
    """The shapes of the weights that fusedbn gives to PyTorch's convolution."""
    monkeypatch.setattr(stem, "FEWEST_ROWS", 0)
    shapes, conv2d = [], F.conv2d

    def noting(input, weight, *rest, **settings):
        shapes.extend([tuple(weight.shape[1:])] * (not settings))  # the reference passes them by name
        return conv2d(input, weight, *rest, **settings)

    monkeypatch.setattr(F, "conv2d", noting)
    return shapes


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding", "frozen", "expected"),
    [
        (3, 3, 2, 1, ("x",), []),
        (3, 3, 1, 0, ("x",), []),
        (2, 4, (3, 1), (0, 3), ("x",), []),
        (3, 3, 2, 1, (), [(3, 3, 3)]),
        (3, 7, 2, 3, ("x",), []),
        (3, 5, 2, 2, ("x",), [(16, 3, 3)]),
        (3, 7, 2, 0, (), [(16, 4, 4)]),
        (4, 6, 2, (2, 5), (), [(16, 3, 3)]),
        (3, 7, 1, 3, ("x",), [(3, 7, 7)]),
    ],
)
def test_stems(channels, kernel, stride, padding, frozen, expected, kernels, convolutions):
    geometry = {"stride": stride, "padding": padding}
    settings = {"kernel": kernel, "geometry": geometry, "frozen": frozen, "conv_bias": True}
    step = ConvStep.random(kernels, (3, channels, 14, 11), 32, activation="silu", **settings)
    assert step.check()["y"].is_contiguous(memory_format=torch.channels_last)
    assert convolutions == expected


@pytest.mark.parametrize("measures", [False, True])
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((2, 2, 19, 35), 72), ((1, 4, 9, 231), 8), pytest.param((16, 3, 224, 224), 64, marks=pytest.mark.gpu)],
)
def test_the_kernels_of_a_7x7(shape, outputs, measures, kernels, convolutions, monkeypatch):
    monkeypatch.setattr(stored1x1, "measuring_pays", lambda *_: measures)
    settings = {"kernel": 7, "geometry": {"stride": 2, "padding": 3}, "frozen": ("x",)}
    with backends.forced_plan(backends.GPUS["sm_86"]._replace(sms=2) if shape[0] < 16 else ()):
        ConvStep.random(kernels, shape, outputs, activation="silu", **settings).check()
    assert convolutions == []


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kernel", [3, 7])
@pytest.mark.parametrize("row", [6, 13], ids=["read", "never read"])
def test_a_nan_spreads_as_in_pytorch(row, kernel, training, kernels, convolutions):
    settings = {"kernel": kernel, "geometry": {"stride": 2}, "frozen": ("x",), "training": training}
    step = ConvStep.random(kernels, (2, 3, 14, 14), 32, **settings)
    step.x[0, 1, row, 5] = torch.nan
    expected = step.run(stock, lambda tensor: tensor.cpu().double())
    assert torch.equal(step.run()["y"].isnan().cpu(), expected["y"].isnan())


@pytest.mark.parametrize("kernel", [3, 7])
@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_under_the_backend_with_sizes_that_vary(kernel, form, kernels, monkeypatch):
    monkeypatch.setattr(stem, "FEWEST_ROWS", 0)
    monkeypatch.setattr(inductor, "FEWEST_ELEMENTS", 0)
    torch.compiler.reset()
    layers = nn.Conv2d(3, 32, kernel, 2, kernel // 2), nn.BatchNorm2d(32), nn.SiLU()
    original, model = twins(Image(*layers), kernels, torch.float32)
    compiled = Compiled(model, form, dynamic=True)
    for shape in [(4, 3, 12, 14), (5, 3, 9, 16)]:
        assert_as_accurate(original, compiled, batch(kernels, torch.float32, shape))
    expected = ("conv (never stored)" if kernel == 3 else "conv") + " + bn + silu"
    assert compiled.patterns[0].startswith(expected), compiled.reasons


class Image(nn.Sequential):
    """Its input takes no part in backward, but for one sum that gives the comparison a gradient."""

    def forward(self, x):
        return super().forward(x.detach()) + 0 * x.sum().to(torch.bfloat16)


@pytest.mark.parametrize("kernel", [3, 7])
def test_the_function_under_torch_compile(kernel, kernels, monkeypatch):
    monkeypatch.setattr(stem, "FEWEST_ROWS", 0)
    torch.compiler.reset()
    step = ConvStep.random(kernels, (3, 3, 14, 11), 32, kernel=kernel, geometry={"stride": 2}, frozen=("x",))
    step.check(torch.compile(conv_batch_norm, backend="aot_eager", fullgraph=True))
