"""A converted model under torch.compile, torch.fx, torch.export and torch.jit.trace."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedbn
from fusedbn._ops.activations import parse_activation
from fusedbn._ops.operands import operands_from
from tests.convert import blocks
from tests.convert.helpers import HAS_TORCHSCRIPT, assert_same, example, needs_torchscript, pair, step


class Assorted(blocks.Residual):
    def forward(self, x):
        features = [F.leaky_relu(self.bn1(x), 0.2), self.project[1](x).relu()]
        features.append(self.conv1.weight.mean(0).sum() + x)

        def halved(y):
            return y / 2

        features.append(halved(self.bn2(x)))
        return super(Assorted, self).forward(sum(features))  # noqa: UP008


class Capture:
    """A backend that counts the kernel calls in its graphs, by what is fused into each."""

    def __init__(self):
        self.sites, self.graphs = Counter(), 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        for node in graph.graph.nodes:
            if node.target is torch.ops.fusedbn.normalize.default:
                operands = operands_from(*node.args[:3])
                self.sites[operands.residual is not None, operands.activation[0]] += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def sites(**counts):
    """As `Capture` counts them. A name is such as relu, add, add_relu or alone."""
    found = Counter()
    for name, count in counts.items():
        activation = None if name in ("add", "alone") else name.removeprefix("add_")
        found[name.startswith("add"), parse_activation(activation)[0]] = count
    return found


MODELS = {
    "network": (
        blocks.network,
        False,
        sites(relu=5, add_relu=2, alone=1, add=2, hardswish=1, silu=1, elu=1, mish=1, gelu=1),
    ),
    "assorted": (
        lambda: nn.Sequential(Assorted(True), blocks.NormAct(nn.ELU())),
        True,
        sites(leaky_relu=1, relu=2, alone=2, add_relu=1, elu=1),
    ),
    "recognised by their code": (
        lambda: nn.Sequential(blocks.Frozen(), blocks.OwnActivation(), blocks.Gated(blocks.Skippable(0.0))),
        False,
        sites(add_silu=1),  # The frozen layer is left to the compiler.
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_compiles_to_one_graph_with_every_fusion(name, kernels):
    torch.compiler.reset()
    build, sync, expected = MODELS[name]
    stock, converted = pair(build(), sync=sync)
    compiled = torch.compile(converted.to(kernels), backend=(capture := Capture()), fullgraph=True)
    x = example()
    actual = list(step(compiled, x.to(kernels)).values())
    torch.testing.assert_close(actual, list(step(stock, x).values()), check_device=False)
    assert capture.sites == expected


def test_compiles_to_one_graph_on_the_portable_path():
    torch.compiler.reset()
    stock, converted = pair(blocks.Residual(project=True))
    converted.compile(backend="aot_eager", fullgraph=True)
    assert_same(stock, converted)


def test_blocks_of_one_class_share_a_graph_and_other_classes_have_their_own_limit(kernels):
    torch.compiler.reset()
    capture, x = Capture(), example().to(kernels)
    kinds = [blocks.ConvNormAct] * 2 + [type("Other", (blocks.ConvNormAct,), {})]
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        for kind in kinds:
            model = pair(kind(nn.ReLU()))[1].to(kernels)
            torch.compile(model, backend=capture, fullgraph=True)(x)
    assert (capture.graphs, capture.sites) == (2, sites(relu=2))


def test_a_compiled_forward_keeps_its_fusions(kernels):
    torch.compiler.reset()
    _, model = pair(blocks.Residual())
    model.forward = torch.compile(model.forward, backend=(capture := Capture()), fullgraph=True)
    model.to(kernels)(example().to(kernels))
    assert capture.sites == sites(relu=1, add_relu=1)


class BreaksTheGraph(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x * 2


def test_compiles_with_a_graph_break(kernels):
    torch.compiler.reset()
    stock, converted = pair(nn.Sequential(blocks.Gated(BreaksTheGraph()), blocks.Residual(project=True)))
    compiled = torch.compile(converted.to(kernels), backend=(capture := Capture()))
    x = example()
    actual = list(step(compiled, x.to(kernels)).values())
    torch.testing.assert_close(actual, list(step(stock, x).values()), check_device=False)
    assert capture.sites == sites(alone=2, relu=1, add_relu=1)


def test_a_compiled_model_notices_a_patch_and_a_reload(monkeypatch):
    torch.compiler.reset()
    stock, converted = pair(blocks.Gated(None).eval())
    compiled, x = torch.compile(converted, backend="eager", fullgraph=True), example()
    compiled(x)
    monkeypatch.setattr(blocks.Gated.forward, "__code__", (lambda self, x: self.bn(x).cos()).__code__)
    torch.testing.assert_close(compiled(x), stock(x))
    monkeypatch.undo()
    monkeypatch.setattr(F, "batch_norm", lambda input, *_: input * 3)
    torch.testing.assert_close(compiled(x), stock(x))


CAPTURES = {
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (example(),)).module(),
    "strict export": lambda model: torch.export.export(model, (example(),), strict=True).module(),
}
if HAS_TORCHSCRIPT:
    CAPTURES["jit.trace"] = lambda model: torch.jit.trace(model, example())


@pytest.mark.filterwarnings("ignore:.*jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", CAPTURES)
def test_tracing_keeps_the_activations(name):
    stock, converted = pair(nn.Sequential(blocks.Residual(project=True), blocks.Inverted()).eval())
    x = example()
    torch.testing.assert_close(CAPTURES[name](converted)(x), stock(x))


class Doubled(fusedbn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x, activation="relu")


@pytest.mark.parametrize("build", [Doubled, lambda c: fusedbn.apex.SyncBatchNorm(c, fuse_relu=True)])
def test_fx_runs_the_code_of_a_subclass_once(build):
    model, x = nn.Sequential(build(blocks.C)).double(), example()
    torch.testing.assert_close(torch.fx.symbolic_trace(copy.deepcopy(model))(x), model(x))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_names_the_cure():
    with pytest.raises(RuntimeError, match=r"fusedbn\.revert"):
        torch.jit.script(nn.Sequential(pair(blocks.Residual())[1]))
