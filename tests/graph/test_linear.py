"""A float32 Linear before a BatchNorm gets the product of docs/gemm.md, whatever comes around the layer."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedbn._ops import linear
from fusedbn.extensions.loader import OPS
from fusedbn.extensions.sources import NAMESPACE
from tests.graph.support import Compiled, assert_same_step, batch, twins


class Dense(nn.Module):
    def __init__(self, function, width):
        super().__init__()
        self.function, self.linear, self.bn = function, nn.Linear(width, width), nn.BatchNorm1d(width)
        self.scale, self.single = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(1))
        self.divisor = 1.5

    def forward(self, x):
        return self.function(self, self.linear(x))


def shifted_swish(m, y):
    y = (m.bn(y) + m.single) / m.divisor
    return y * torch.sigmoid(y)


CASES = [
    (lambda m, y: m.bn(y * m.scale), "linear + scale + bn"),
    (lambda m, y: torch.relu(F.gelu(m.bn(y))), "linear + bn + gelu + relu"),
    (lambda m, y: (m.single * m.bn(y)).softmax(1), "linear + bn + scale"),
    (shifted_swish, "linear + bn + shift + scale + silu"),
    (lambda m, y: m.bn(y + m.scale).exp(), "linear + shift + bn"),
]


@pytest.fixture
def stand_in():
    """An operator with a name like the product's, which needs no GPU."""
    library = torch.library.Library(NAMESPACE, "FRAGMENT")
    library.define("split_linear_stand_in(Tensor x, Tensor weight, str? route, Tensor? bias) -> Tensor")
    library.impl("split_linear_stand_in", lambda x, w, _, b: F.linear(x, w, b), "CompositeImplicitAutograd")
    yield OPS.split_linear_stand_in
    library._destroy()


@pytest.mark.kernel
@pytest.mark.parametrize(("function", "expected"), CASES)
def test_inductor_is_not_left_a_product_that_would_be_split(
    function, expected, kernels, any_size, stand_in, monkeypatch
):
    """In eval it would otherwise take every one of these sites."""
    monkeypatch.setattr(linear, "_may_split", lambda *_: True)
    monkeypatch.setattr(linear, "OPS", SimpleNamespace(split_linear=stand_in))
    stock, model = twins(Dense(function, 8).eval(), kernels)
    compiled = Compiled(model, "traced")
    assert_same_step(stock, compiled, batch(kernels, shape=(6, 8)))
    assert compiled.patterns == [expected]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["alone", "traced"])
@pytest.mark.parametrize(("function", "expected"), CASES)
def test_a_large_product_is_split(function, expected, form):
    stock, model = twins(Dense(function, 2048), "cuda", torch.float32)
    x, compiled = batch("cuda", torch.float32, (2048, 2048)), Compiled(model, form)
    with torch.no_grad():
        exact = copy.deepcopy(stock).double()(x.double())
        assert (compiled(x) - exact).norm() < 1e-5 * exact.norm()
    assert [pattern.removesuffix(" + what Inductor fuses") for pattern in compiled.patterns] == [expected]
    assert "fusedbn::split_linear" in compiled.sites[0].operators
