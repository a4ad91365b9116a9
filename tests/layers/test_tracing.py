"""torch.compile, opcheck, torch.export, ONNX and torch.fx."""

import copy

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn._ops.batch_norm_backward import backward_kernels
from fusedbn._ops.normalize import layer_kernels
from fusedbn._ops.operands import Operands, tensors_of
from fusedbn.extensions import loader
from fusedbn.models.gemm_scale_bn import ModelNew
from tests.oracle import Step, assert_near, in_layout


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = fusedbn.BatchNorm2d(8, momentum=None)
        self.second = fusedbn.BatchRenorm2d(8, schedule=(1, 5, 3))
        self.third = fusedbn.BatchNorm2d(8)
        self.activation = nn.LeakyReLU(0.2)
        for parameter in self.parameters():
            parameter.data.normal_()

    def forward(self, x):
        return self.third(self.second(self.first(x, x, "relu"), x, self.activation), x)


def assert_same_steps(traced, model, twin, inputs):
    for x in inputs:
        dy, found = None, []
        for run, owner in ((traced, model), (twin, twin)):
            y = run(x.requires_grad_())
            dy = torch.randn_like(y) if dy is None else dy
            found.append([y, *torch.autograd.grad(y, [x, *owner.parameters()], dy), *owner.buffers()])
        for got, wanted in zip(*found, strict=True):
            assert_near(got.float(), wanted, roundings=64, scale=1)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("layout", "training"), [("nchw", True), ("nhwc", True), ("nhwc", False)])
def test_compile_with_dynamic_shapes(device, layout, training):
    model = Block().to(device).train(training)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = [in_layout(torch.randn(n, 8, h, 6, device=device), layout) for n, h in ((3, 5), (4, 7), (9, 4))]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_steps(compiled, model, copy.deepcopy(model), inputs)


@pytest.mark.kernel
@pytest.mark.parametrize("training", [True, False])
def test_inductor_calls_the_kernels(kernels, training):
    model = Block().to(kernels).train(training)
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True)
    assert_same_steps(compiled, model, twin, [torch.randn(4, 8, 5, 5, device=kernels) for _ in range(3)])
    x = torch.randn(4, 8, 5, 5, device=kernels, requires_grad=True)
    before = loader.OPS._launches()
    compiled(x).sum().backward()
    assert loader.OPS._launches() - before == 6


def test_compile_gemm_scale_bn(device):
    model = ModelNew(6, 8, (8,)).to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_steps(compiled, model, copy.deepcopy(model), [torch.randn(9, 6, device=device)])


@pytest.mark.kernel
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "name", ["batch_norm", "batch_renorm", "scaled_batch_norm", "batch_norm_backward", "channel_sums"]
)
def test_opcheck(kernels, name, training):
    assert layer_kernels() and backward_kernels()
    step = Step.random(kernels, (3, 4, 5, 2), layout="nhwc" if training else "nchw", residual=True)
    x, residual, weight, bias = (
        t.clone().requires_grad_() for t in (step.x, step.residual, step.weight, step.bias)
    )
    state = (step.mean, step.spread, torch.zeros((), dtype=torch.long, device=kernels), 0.1, training, 1e-5)
    scaled = Operands(x, weight, bias, pre_scale=step.bias.clone().requires_grad_(), pre_bias=step.weight)
    operator = getattr(loader.OPS, "normalize" if name.endswith("norm") else name).default
    arguments = {
        "batch_norm": (tensors_of(Operands(x, weight, bias, residual=residual)), 1, 0.0, *state, []),
        "batch_renorm": (tensors_of(Operands(x, weight, bias)), 2, 0.0, *state, [3.0, 5.0]),
        "scaled_batch_norm": (tensors_of(scaled), 0, 0.0, *state, []),
        "batch_norm_backward": (
            step.dy,
            step.x,
            step.weight,
            step.mean,
            step.spread,
            training,
            1e-5,
            [True, False, True],
        ),
        "channel_sums": (step.x, step.dy, step.mean),
    }
    assert set(torch.library.opcheck(operator, arguments[name]).values()) == {"SUCCESS"}


@pytest.mark.parametrize("training", [True, False])
def test_export_needs_no_fusedbn(device, training):
    model, x = Block().to(device).train(training), torch.randn(3, 8, 5, 5, device=device)
    twin = copy.deepcopy(model)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert not any("fusedbn" in str(node.target) for node in program.graph.nodes)
    x = torch.randn(6, 8, 5, 5, device=device)
    assert_near(program.module()(x), twin(x), roundings=64)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_onnx_has_standard_operators(device, dynamo, tmp_path):
    import onnx.reference

    model, x = Block().to(device).eval(), torch.randn(3, 8, 5, 5, device=device)
    torch.onnx.export(model, (x,), tmp_path / "block.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
    exported = onnx.load(tmp_path / "block.onnx")
    assert {node.domain for node in exported.graph.node} == {""}
    assert sum(node.op_type == "BatchNormalization" for node in exported.graph.node) == 2
    (y,) = onnx.reference.ReferenceEvaluator(exported).run(None, {"x": x.cpu().numpy()})
    assert_near(torch.from_numpy(y), model(x), roundings=64)


@pytest.mark.parametrize("training", [True, False])
def test_fx_graph_follows_the_mode(device, training):
    model = Block().to(device)
    twin, traced = copy.deepcopy(model).train(training), torch.fx.symbolic_trace(model).train(training)
    assert_same_steps(traced, model, twin, [torch.randn(3, 8, 5, 5, device=device)])


def test_fx_traces_the_function(device):
    def function(x):
        return fusedbn.functional.batch_norm(x, None, None, training=True, residual=x, activation="relu")

    x = torch.randn(4, 3, device=device)
    assert torch.equal(torch.fx.symbolic_trace(function)(x), function(x))
