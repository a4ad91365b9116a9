"""When linear() splits, and how it lives with the rest of PyTorch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from fusedbn._ops import linear as linear_module
from fusedbn.functional import linear
from tests.backends import ARCHITECTURE
from tests.gemm.operands import operands


@pytest.fixture
def large():
    if torch.cuda.get_device_capability() not in [(8, 0), (9, 0), (10, 0), (10, 3)]:
        pytest.skip("this GPU keeps plain cuBLAS")
    return operands("default", 2048, 4096, 4096)


def test_cpu_tensors_build_nothing(monkeypatch):
    monkeypatch.setattr(linear_module, "kernels_serve", lambda *_: pytest.fail("built the extension"))
    x, weight = operands("default", 1024, 1024, 1024, "cpu")
    assert torch.equal(linear(x, weight), F.linear(x, weight))


def step(product, tensors, dy):
    leaves = [tensor.detach().to(dy.dtype).requires_grad_() for tensor in tensors]
    y = product(*leaves)
    return [y, *torch.autograd.grad(y, leaves, dy)]


def assert_matches_float64(product, x, weight, bias=None):
    """The output and every gradient, against a product that is written without F.linear."""
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    dy = torch.randn(*x.shape[:-1], len(weight), device=x.device)
    exact = step(lambda x, weight, bias=0: x @ weight.T + bias, tensors, dy.double())
    for found, wanted in zip(step(product, tensors, dy), exact, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, torch.float32)
        assert (found - wanted).norm() <= 2e-6 * wanted.norm()


class SplitOnCpu:
    """Sends small CPU tensors to the operator, and puts a plain product in the operator's place."""

    def __init__(self, monkeypatch):
        self.calls = 0
        monkeypatch.setattr(linear_module, "_may_split", lambda *_: True)
        monkeypatch.setattr(linear_module, "OPS", SimpleNamespace(split_linear=self))

    def default(self, x, weight, route, bias):
        self.calls += 1
        return torch.mm(x, weight.T) + (0 if bias is None else bias)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("batch", [(), (7,), (3, 7), (2, 3, 7), (0,)], ids=str)
def test_any_batch_dimensions(batch, biased):
    assert_matches_float64(
        linear, torch.randn(*batch, 6), torch.randn(5, 6), torch.randn(5) if biased else None
    )


@pytest.mark.parametrize("batch", [(7,), (3, 7), (2, 3, 7)], ids=str)
def test_batch_dimensions_reach_the_operator_as_rows(batch, monkeypatch):
    operator = SplitOnCpu(monkeypatch)
    x = torch.randn(6, *batch).movedim(0, -1)
    assert_matches_float64(linear, x, torch.randn(5, 6), torch.randn(5))
    assert operator.calls == 1


BAD_INPUT = {
    "shapes cannot be multiplied": lambda x, weight: (x, weight[:, 1:]),
    "dtype": lambda x, weight: (x, weight.double()),
    "size": lambda x, weight: (x, weight, x.new_ones(len(weight) + 1)),
}


@pytest.mark.parametrize("cause", BAD_INPUT)
def test_bad_input_names_its_cause(cause):
    with pytest.raises(RuntimeError, match=cause):
        linear(*BAD_INPUT[cause](torch.randn(4, 6), torch.randn(5, 6)))


def test_a_torch_function_mode_sees_one_call():
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x, weight = torch.randn(4, 6), torch.randn(5, 6)
    with Watch():
        linear(x, weight)
    assert seen == [linear]


def test_one_trace_serves_every_batch_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(linear, backend=counter, fullgraph=True, dynamic=True)
    for batch in (4, 9):
        assert_matches_float64(compiled, torch.randn(batch, 6), torch.randn(5, 6), torch.randn(5))
    assert counter.frame_count == 1


@pytest.mark.gpu
class TestOnGpu:
    def test_splits_until_switched_off(self, large, monkeypatch):
        assert not torch.equal(linear(*large), F.linear(*large))
        monkeypatch.setenv("FUSEDBN_SPLIT_GEMM", "0")
        assert torch.equal(linear(*large), F.linear(*large))

    @pytest.mark.parametrize("sizes", [(128, 1024, 512), (8192, 64, 8192), (128, 100_000, 128)], ids=str)
    def test_keeps_cublas_where_it_would_not_pay(self, sizes):
        x, weight = operands("default", *sizes)
        assert torch.equal(linear(x, weight), F.linear(x, weight))

    def test_follows_tf32(self, large, monkeypatch):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        assert torch.equal(linear(*large), F.linear(*large))

    def test_float16_accumulation_changes_nothing(self, split_linear, route, monkeypatch):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
        x, weight = operands("normal", 300, 1000, 500)
        assert_matches_float64(lambda x, weight: split_linear(x, weight, route), x, weight)

    @pytest.mark.parametrize("batch", [(2048,), (4, 512)], ids=str)
    def test_bias_and_batch_dimensions(self, large, batch):
        x, weight, bias = large[0].unflatten(0, batch), large[1], torch.randn(4096, device="cuda")
        assert not torch.equal(linear(x, weight, bias), F.linear(x, weight, bias))
        assert_matches_float64(linear, x, weight, bias)

    @pytest.mark.parametrize("cause", BAD_INPUT)
    def test_large_bad_input_names_its_cause(self, large, cause):
        with pytest.raises(RuntimeError, match=cause):
            linear(*BAD_INPUT[cause](*large))

    def test_follows_autocast(self, large):
        with torch.autocast("cuda", torch.bfloat16):
            torch.testing.assert_close(linear(*large), F.linear(*large), rtol=0, atol=0)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
    def test_other_dtypes(self, large, dtype):
        x, weight = (matrix.to(dtype) for matrix in large)
        assert torch.equal(linear(x, weight), F.linear(x, weight))

    def test_double_backward(self, large):
        def penalty_gradient(product, x, weight):
            x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
            (dx,) = torch.autograd.grad(product(x, weight).square().sum(), x, create_graph=True)
            return torch.autograd.grad(dx.square().sum(), weight)[0]

        exact = penalty_gradient(F.linear, *(matrix.double() for matrix in large))
        assert (penalty_gradient(linear, *large) - exact).norm() < 1e-5 * exact.norm()

    def test_forward_ad_and_torch_func(self, large):
        x, weight = large
        tangent = torch.randn_like(x)
        with forward_ad.dual_level():
            dual = linear(forward_ad.make_dual(x, tangent), weight)
            torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, F.linear(tangent, weight))
        torch.testing.assert_close(torch.func.vjp(linear, x, weight)[1](tangent)[0], tangent @ weight)

    def test_compiles_whole(self, large):
        inputs = [matrix.requires_grad_() for matrix in large]
        dy = torch.randn_like(large[0])
        outputs = [f(*inputs) for f in (linear, torch.compile(linear, backend="aot_eager", fullgraph=True))]
        eager, compiled = ((y, *torch.autograd.grad(y, inputs, dy)) for y in outputs)
        torch.testing.assert_close(compiled, eager, rtol=0, atol=0)

    def test_opcheck(self, split_linear, route):
        x, weight = (matrix.requires_grad_() for matrix in operands("default", 70, 50, 30))
        torch.library.opcheck(split_linear, (x, weight, route))

    def test_a_graph_decides_on_the_range_at_each_replay(self, split_linear, route):
        x, weight = operands("default", 300, 1000, 500)
        split_linear(x, weight, route)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = split_linear(x, weight, route)
        for kind in ("units 1e18", "normal"):
            torch._foreach_copy_([x, weight], operands(kind, 300, 1000, 500))
            graph.replay()
            exact = F.linear(x.double(), weight.double())
            assert (y - exact).norm() < 1e-6 * exact.norm()

    def test_repeats_bit_for_bit_on_two_streams(self, large):
        expected, results = linear(*large), []
        torch.cuda.synchronize()
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
            with torch.cuda.stream(stream):
                results.append(linear(*large))
        torch.cuda.synchronize()
        assert all(torch.equal(result, expected) for result in results)

    def test_hopper_stores_only_the_smaller_operand(self, split_linear):
        if ARCHITECTURE != 90:
            pytest.skip("needs a Hopper GPU")
        x, weight = operands("default", 1024, 8192, 8192)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = split_linear(x, weight)
        assert torch.cuda.max_memory_allocated() - before - y.nbytes <= 1.1 * x.nbytes

    @pytest.mark.parametrize("sizes", [(0, 8, 4), (4, 0, 4), (4, 8, 0)], ids=str)
    def test_empty(self, split_linear, route, sizes):
        x, weight = (torch.ones(rows, sizes[1], device="cuda") for rows in sizes[::2])
        assert torch.equal(split_linear(x, weight, route), F.linear(x, weight))

    def test_bad_input(self, split_linear):
        x, weight = operands("default", 4, 8, 4)
        for bad, cause in [
            (weight[:, :7], "columns"),
            (weight.double(), "float32"),
            (weight.cpu(), "is on cpu"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                split_linear(x, bad)
        with pytest.raises(ValueError, match="route"):
            split_linear(x, weight, "fast")
