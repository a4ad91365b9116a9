"""The split product against float64: on its own, and inside gemm_scale_bn."""

import pytest
import torch
import torch.nn.functional as F

from fusedbn.models.gemm_scale_bn import ModelNew
from fusedbn.reference.gemm_scale_bn import Model
from tests.backends import ARCHITECTURE
from tests.gemm.operands import KINDS, MISLEADING, operands

pytestmark = pytest.mark.gpu


def assert_within_twice_eager(name, actual, eager, exact):
    finite = exact.isfinite()
    assert torch.equal(actual.isfinite(), finite), name
    error, eager_error = ((value - exact)[finite].norm().item() for value in (actual, eager))
    assert error <= 2 * eager_error, f"{name}: {error:.2e}, and {eager_error:.2e} in eager float32"


def assert_each_output_close(actual, x, weight):
    """Each output against the size of its own terms, which a norm would hide behind larger outputs."""
    exact = F.linear(x.double(), weight.double())
    terms = F.linear(x.double().abs(), weight.double().abs())
    subnormal_rounding = x.shape[1] * 2.0**-150
    finite = exact.isfinite()
    assert ((actual - exact).abs() <= 2e-6 * terms + subnormal_rounding)[finite].all()
    torch.testing.assert_close(actual[~finite], exact[~finite].float(), equal_nan=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", KINDS | MISLEADING)
def test_product(split_linear, route, kind, transposed):
    x, weight = operands(kind, 1100, 8192, 2100)
    if transposed:
        x, weight = (matrix.T.contiguous().T for matrix in (x, weight))
    assert_each_output_close(split_linear(x, weight, route), x, weight)


LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "offset": lambda t: F.pad(t, (1, 3), value=torch.nan)[:, 1:-3],
    "beside NaN": lambda t: F.pad(t, (0, 4, 0, 1), value=torch.nan)[:-1, :-4],
    "strided": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "one row": lambda t: t[:1].expand_as(t),
    "one value": lambda t: t[:1, :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (3, 700, 1), (128, 64, 128), (129, 33, 385), (387, 260, 130), (2500, 97, 1300)],
    ids=str,
)
def test_any_size_and_layout(split_linear, route, sizes, layout):
    x, weight = (LAYOUTS[layout](matrix).requires_grad_() for matrix in operands("normal", *sizes))
    y = split_linear(x, weight, route)
    dy = LAYOUTS[layout](torch.randn_like(y))
    dx, dweight = torch.autograd.grad(y, (x, weight), dy)
    assert_each_output_close(y, x, weight)
    assert_each_output_close(dx, dy, weight.T)
    assert_each_output_close(dweight, dy.T, x.T)


@pytest.mark.parametrize("span", [20, 60])
def test_units_that_are_powers_of_two_change_no_bit(split_linear, route, span):
    """So the features were balanced: the guard's own product would round otherwise."""
    x, weight = (2 * torch.rand(300, 1000, device="cuda") + 2 for _ in range(2))
    units = (2.0 ** torch.randint(-span // 2, span // 2, (1000,))).cuda()
    assert torch.equal(split_linear(x * units, weight / units, route), split_linear(x, weight, route))


def test_small_integers_are_exact(split_linear, route):
    x, weight = (torch.randint(-30, 30, (300, 4096), device="cuda").float() for _ in range(2))
    assert torch.equal(split_linear(x, weight, route).double(), F.linear(x.double(), weight.double()))


def test_more_than_2_to_the_31_outputs(split_linear, route):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    x, weight = operands("default", 70_000, 64, 32_000)
    x[-1, 0] = torch.inf
    assert_each_output_close(split_linear(x, weight, route)[-200:], x[-200:], weight)


def train_then_eval(model, x, dy):
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(dy)
    results = {"output": y.detach(), "x.grad": x.grad}
    results |= {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    results |= {name: getattr(model.bn, name) for name in ("running_mean", "running_var")}
    with torch.no_grad():
        return results | {"eval output": model.eval()(x)}


def task_results(kind, batch, in_features, out_features):
    """Results by name, of ModelNew, of the reference, and of the reference in float64."""
    x, weight = operands(kind, batch, in_features, out_features)
    dy = torch.randn(batch, out_features, device="cuda")
    with torch.device("cuda"):
        models = [cls(in_features, out_features, (out_features,)) for cls in (ModelNew, Model, Model)]
    state = models[1].state_dict() | {
        "gemm.weight": weight,
        "bn.weight": torch.randn_like(dy[0]),
        "bn.bias": torch.randn_like(dy[0]),
    }
    for model in models:
        model.load_state_dict(state)
    dtypes = (torch.float32, torch.float32, torch.float64)
    return [train_then_eval(m.to(t), x.to(t), dy.to(t)) for m, t in zip(models, dtypes, strict=True)]


@pytest.mark.parametrize("sizes", [(1024, 8192, 8192), (16384, 4096, 4096), (2049, 3001, 2051)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_task_is_within_twice_eager(kind, sizes):
    if ARCHITECTURE != 90:
        pytest.skip("the bar holds for the Hopper kernel")
    actual, eager, exact = task_results(kind, *sizes)
    for name in exact:
        assert_within_twice_eager(name, actual[name], eager[name], exact[name])


@pytest.mark.parametrize("layout", ["dense", "transposed", "offset", "beside NaN"])
@pytest.mark.parametrize("sizes", [(128, 16, 128), (130, 263, 259)], ids=str)
def test_tiles_that_are_redone(split_linear, route, sizes, layout):
    x, weight = map(LAYOUTS[layout], operands("two sets of units", *sizes))
    assert_each_output_close(split_linear(x, weight, route), x, weight)
