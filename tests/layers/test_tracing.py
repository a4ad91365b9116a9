"""torch.compile, opcheck, torch.export, ONNX and torch.fx."""

import copy
from operator import getitem

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves

import fusedbn
from fusedbn._norm.backward_alone import backward_kernels
from fusedbn._norm.kernels import layer_kernels
from fusedbn._ops.operands import Operands, tensors_of
from fusedbn.extensions import loader
from fusedbn.models.gemm_scale_bn import ModelNew
from tests.backends import launches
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


def launches_so_far():
    return launches() if hasattr(loader.OPS, "_launches") else 0


def assert_same_steps(traced, model, twin, inputs):
    for x in inputs:
        dy, found, launched = None, [], []
        for run, owner in ((traced, model), (twin, twin)):
            before = launches_so_far()
            y = run(x.requires_grad_())
            dy = torch.randn_like(y) if dy is None else dy
            found.append([y, *torch.autograd.grad(y, [x, *owner.parameters()], dy), *owner.buffers()])
            launched.append(launches_so_far() - before)
        assert launched[0] == launched[1], "tracing lost the kernels"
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


@pytest.mark.kernel
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [fusedbn.BatchNorm2d, fusedbn.BatchRenorm2d])
def test_compiled_graphs_leave_every_full_size_step_to_the_kernels(kernels, kind, training, activation):
    inputs, steps = [torch.randn(4, 8, 5, 5, device=kernels, requires_grad=True) for _ in range(2)], []

    def note_steps(graph, _):
        for node in graph.graph.nodes:
            sizes = [getattr(value, "shape", None) for value in tree_leaves(node.meta.get("val"))]
            if node.op == "call_function" and node.target is not getitem and inputs[0].shape in sizes:
                wrapped = "auto_functionalized" in str(node.target)
                steps.append(str(node.args[0] if wrapped else node.target))
        return make_boxed_func(graph)

    layer = kind(8).to(kernels).train(training)
    compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=note_steps))
    compiled(*inputs, activation).backward(torch.ones_like(inputs[0]))
    copies = ["aten.clone"] * (activation == "silu")  # of the residual, for backward
    expected = [*copies, "fusedbn._train" if training else "fusedbn._evaluate", "fusedbn._backward"]
    assert steps == [f"{name}.default" for name in expected]


def test_compiled_autograd(device):
    model, x = Block().to(device), torch.randn(3, 8, 5, 5, device=device)
    twin = copy.deepcopy(model)
    twin(x).square().sum().backward()
    loss = model(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, roundings=64, scale=1)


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
    function = getattr(loader.OPS, "normalize" if name.endswith("norm") else name).default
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
    assert set(torch.library.opcheck(function, arguments[name]).values()) == {"SUCCESS"}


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
