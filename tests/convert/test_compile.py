"""A converted model under torch.compile, torch.fx and torch.export."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.convert import blocks
from tests.convert.helpers import assert_same, example, pair, step


class Assorted(blocks.Residual):
    def forward(self, x):
        features = [F.leaky_relu(self.bn1(x), 0.2), self.project[1](x).relu()]
        features.append(self.conv1.weight.mean(0).sum() + x)
        return super(Assorted, self).forward(sum(features))  # noqa: UP008


@pytest.mark.parametrize(
    ("build", "sync"),
    [(blocks.network, False), (lambda: nn.Sequential(Assorted(True), blocks.NormAct(nn.ELU())), True)],
)
def test_compiles_to_one_graph(build, sync):
    torch.compiler.reset()
    stock, converted = pair(build(), sync=sync)
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True)
    x = example()
    torch.testing.assert_close(list(step(compiled, x).values()), list(step(stock, x).values()))


class BreaksTheGraph(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x * 2


def test_compiles_with_a_graph_break():
    torch.compiler.reset()
    stock, converted = pair(nn.Sequential(blocks.Gated(BreaksTheGraph()), blocks.Residual(project=True)))
    converted.compile(backend="eager")
    assert_same(stock, converted)


@pytest.mark.parametrize(
    "capture", [torch.fx.symbolic_trace, lambda model: torch.export.export(model, (example(),)).module()]
)
def test_tracing_keeps_the_activations(capture):
    stock, converted = pair(nn.Sequential(blocks.Residual(project=True), blocks.Inverted()).eval())
    x = example()
    torch.testing.assert_close(capture(converted)(x), stock(x))
