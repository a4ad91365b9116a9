"""Random programs give what they give without the backend: outputs, buffers, gradients and their strides."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fusedbn._graph import layout_choice
from tests.convert.random_models import check_transform, compare, forward, gradients
from tests.graph.support import Block, C, Compiled, batch, twins
from tests.graph.test_without_inductor import KEEP_CONVOLUTIONS, noisy

pytestmark = pytest.mark.kernel

# Straight-line code that is dense in what the patterns and the change of format look at.
STATEMENTS = [
    *["{0} = m.bn({1})", "{0} = m.other(m.conv({1}))", "{0} = m.bn(m.wide({1}))"] * 2,
    *["{0} = m.conv({1})", "{0} = {0} + {1}", "{0} += {1}", "{1} += {0}", "{0} = F.silu({0})"] * 2,
    *["{0} = {0} * m.scale", "{0} -= m.shift", "{0} /= 3", "{0} = {0} * torch.sigmoid({0})", "{0}.relu_()"],
    *[
        "{0} = {1}.view({1}.shape)",
        "{0} = {1}",
        "{1}[1] = 0.5",
        "{1}.view(-1)[::7].mul_(2)",
        "{0} = {1}.detach()",
    ],
    *["{0} = {0} + m.bn.running_mean[:, None, None]", "with torch.no_grad(): {0} = m.wide({1})"],
    *["{0} = F.dropout({1})", "m.kept.append({1})"],
]

# Those that end a site. They keep the shape, so that any statement may follow.
CONSUMERS = [
    *["{0} = m.bn({1})", "{0} = m.other(m.wide({1})).relu()", "{0} = m.bn({1}) + m.other({0})"] * 3,
    *["{0} = F.max_pool2d({0}, 3, 1, 1)", "{0} = F.avg_pool2d({0}, 1)", "{0} = m.conv({0}) + {0}"],
    *["{0} = {0} * m.conv({0}.mean((2, 3), keepdim=True))", "{0} = {0} - {0}.mean((2, 3), keepdim=True)"],
    *["{0} = {0} * {0}.new_empty(3, 1, 1, 1).bernoulli_()", "{0} = {1} * F.adaptive_avg_pool2d({0}, 1)"],
    *["{0} += {1}", "{1} += {0}", "{0} = {1}", "{1}[1] = 0.5", "{0}.relu_()", "m.kept.append({1})"],
]

# Random numbers, checkpoints and padded pools. Their results show a change of format, or a second draw.
RANDOM = [
    *["{0} = m.bn(m.wide({1}))", "{0} = F.silu(m.other(m.conv({1})))", "{0} = m.conv({0}) + {1}"] * 2,
    *["{0} = F.dropout({1})", "{0} = F.dropout2d({1})", "{0} = F.rrelu({1}, training=True)"],
    *["{0} = {0} + torch.randn_like({1})", "{0} = {0} * torch.empty_like({1}).bernoulli_()"],
    *["{0} = F.avg_pool2d({0}, 3, 1, 1)", "{0} = F.avg_pool2d({0}, 5, 1, 2, count_include_pad=False)"],
    *["{0} = F.max_pool2d({0}, 2, 1, 1, 2)", "{0} = F.avg_pool2d(F.pad({0}, (1, 1, 1, 1)), 3, 1)"],
    "{0} = checkpoint(noisy, m, {1}, use_reentrant=False)",
    "{0} = checkpoint(noisy, m, {1}, use_reentrant=False, context_fn=KEEP_CONVOLUTIONS)",
    "{0} = checkpoint(lambda x: F.avg_pool2d(m.other(m.wide(x)).tanh(), 3, 1, 1), {1}, use_reentrant=False)",
]

# What is rewritten only for a compiler: the results that it applies, parts, sliding maxima and upsampling.
NEIGHBOURS = [
    *["{0} = F.silu(m.bn(m.wide({1})))", "{0} = {1} + m.other({0}).relu()"] * 2,
    *["{0} = m.bn({1}).relu() * m.scale + m.shift", "{0} = torch.cat({1}.chunk(2, 1)[::-1], 1)"],
    "p, q = {1}.split(4, 1); {0} = torch.cat([p, q + F.conv2d(q, m.wide.weight[:4, :4], padding=1)], 1)",
    "{0} = F.conv2d({1}.chunk(2, 1)[1], m.conv.weight[:, :4])",
    "{0} = torch.cat([{0}, {1}], 1)[:, 4:12]",
    "{0} = F.max_pool2d({0}, 5, 1, 2)",
    "{0} = m.wide(F.max_pool2d(m.bn({1}).relu(), 3, 1, 1).mul_(2))",
    "p = m.other({1}).relu(); {0} = F.max_pool2d(p, 3, 1, 1) + p",
    "{0} = F.silu(m.bn(m.wide({0})) + m.other(m.conv({1})))",
    "{0} = (m.bn(m.wide({0})) + m.other({1}) + m.bn({0})).relu_()",
    "{0} = F.interpolate({0}, size=(10, 7), mode='bilinear')[:, :, ::2, 1:6]",
    "{0} = F.interpolate({0}, scale_factor=2)[:, :, 1:6, 2:7]",
    "{0} = m.wide(F.interpolate({1}, scale_factor=2).add_(1))[:, :, ::2, 2:7]",
    *["{0} += {1}.sin()", "{0} = {1}", "{1}[:, :4] *= 2", "{0} = {1}[:]", "m.kept.append({1})"],
]

# Only 16 bits have these: a `cat` that is never stored, and a shortcut beside a norm's input.
PARTS = [
    *["{0} = F.silu(m.other(m.narrow(torch.cat([{0}, {1}], 1))))", "{0} = m.wide({1})"] * 2,
    *["{0} = m.bn(m.narrow(F.silu(m.joint(torch.cat([{1}, {0}], 1)))))"] * 3,
    *["{0} = m.wide(m.other(m.conv(F.silu(m.bn({1}))))) + {1}"] * 2,
    "{0} = m.bn(m.narrow(torch.cat(m.widen({1}).chunk(2, 1)[::-1], 1)))",
    "p = m.widen({1}); {0} = m.bn(m.narrow(m.joint(torch.cat([p[:, 8:], {0}], 1)))); {1} = p[:, 4:12] * 2",
    "p = m.wide({1}); q = torch.cat([{0}, p], 1); p[:, :4] *= 2; {0} = m.other(m.narrow(q)) + p",
    "p = m.wide({1}); {0} = m.other(m.narrow(torch.cat([{0}, p], 1))); {0} = {0} * p[:].sigmoid_()",
    "p = torch.cat([{0}, {1}], 1); p[:, 4:12] += {1}; {0} = m.bn(m.narrow(p))",
    *["{0} = {1}", "{0} = {1}[:]", "{0} = {1}.detach()", "{0} += {1}.tanh()", "m.kept.append({1})"],
]
NAMES = {
    "torch": torch,
    "F": F,
    "checkpoint": checkpoint,
    "noisy": noisy,
    "KEEP_CONVOLUTIONS": KEEP_CONVOLUTIONS,
}


def parts(compiled):
    return {part for model in compiled for pattern in model.patterns for part in pattern.split(" + ")}


def test_the_modules_that_test_convert(kernels, tmp_path):
    seeds, compiled = range(6), []

    def transform(model):
        torch.compiler.reset()
        compiled.append(Compiled(model))
        return compiled[-1]

    assert check_transform(transform, seeds, tmp_path, kernels) > len(seeds)
    assert parts(compiled) >= {"bn", "add", "relu"}


def program(seed, statements, length=12):
    rng, lines, name = random.Random(seed), ["c = a * b + 1"], "c"
    for _ in range(length):
        name = rng.choice([name] * 6 + [*"abc"])  # mostly a chain
        lines.append(rng.choice(statements).format(name, rng.choice([name, *"abc"])))
    return "def forward(m, a, b):\n" + "".join(f"    {line}\n" for line in [*lines, f"return {name} * a"])


def compare_traced(stock, model, run, inputs):
    """A compiler chooses the strides, and refuses at once a program whose backward PyTorch would refuse."""
    found = []
    for module, call in (stock, stock), (model, run):
        leaves, output, state = forward(module, call, copy.deepcopy(inputs))
        try:
            found.append([output, state, gradients(module, leaves, output.contiguous())])
        except RuntimeError as error:
            assert module is stock and "modified by an inplace operation" in str(error)
            return False
    torch.testing.assert_close(*found)
    return True


def twins_of(source, device, dtype=torch.float64, **layers):
    namespace = dict(NAMES)
    exec(source, namespace)
    block = type("Model", (Block,), {"forward": namespace["forward"]})(None)
    block.kept = []
    for name, layer in layers.items():
        block.add_module(name, layer)
    torch.compiler.reset()
    return twins(block, device, dtype)


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        (STATEMENTS, {"conv", "scale", "shift", "bn", "add", "silu"}),
        (CONSUMERS, {"minus the mean", "mean", "gate", "two gradients", "the bn that adds it"}),
        (RANDOM, {"conv", "bn", "silu"}),
        (NEIGHBOURS, {"silu", "relu", "what Inductor fuses", "max-pool"}),
    ],
    ids=["sites", "consumers", "random", "neighbours"],
)
def test_dense_programs_in_channels_last(statements, expected, kernels, any_size, monkeypatch):
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)
    compiled, differentiated, traced = [], 0, statements is NEIGHBOURS
    same = compare_traced if traced else compare
    for seed in range(9):
        stock, model = twins_of(program(seed, statements), kernels)
        compiled.append(Compiled(model, "traced" if traced else "alone"))
        inputs = [batch(kernels), batch(kernels)]
        if statements in (CONSUMERS, NEIGHBOURS):
            inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
        try:
            same(stock, model, compiled[-1], inputs)
            differentiated += same(stock, model, compiled[-1], inputs)
        except Exception as error:
            raise AssertionError(program(seed, statements)) from error
    assert differentiated >= len(compiled) // 4
    assert parts(compiled) >= expected


def all_results(model, run, inputs):
    leaves, output, state = forward(model, run, copy.deepcopy(inputs))
    torch.manual_seed(2)
    dy = torch.randn(output.shape).to(output)
    found = torch.autograd.grad(output, [*leaves, *model.parameters()], dy, materialize_grads=True)
    return [value.detach().double() for value in tree_leaves([output, state, found])]


@pytest.mark.parametrize("form", ["alone", "traced"])
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=str)
def test_parts_in_16_bits(seeds, form, kernels, any_size, any_1x1, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.product.FEWEST_ELEMENTS_UNTRACED", 0)
    compiled = []
    for seed in seeds:
        source = program(seed, PARTS, 6)
        layers = {"narrow": nn.Conv2d(2 * C, C, 1), "widen": nn.Conv2d(C, 2 * C, 1)}
        stock, model = twins_of(source, kernels, torch.bfloat16, joint=nn.BatchNorm2d(2 * C), **layers)
        inputs = [batch(kernels, torch.bfloat16).to(memory_format=torch.channels_last) for _ in "ab"]
        wide = copy.deepcopy(stock).double()
        try:
            exact = all_results(wide, wide, [x.double() for x in inputs])
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            continue
        compiled.append(Compiled(model, form))
        found = all_results(model, compiled[-1], inputs), all_results(stock, stock, inputs)
        for place, (expected, actual, of_stock) in enumerate(zip(exact, *found, strict=True)):
            bound = 3 * (of_stock - expected).norm() + 0.03 * expected.norm().clamp(min=1)
            assert (actual - expected).norm() <= bound, f"result {place} of\n{source}"
    assert len(compiled) >= len(seeds) // 2
    assert "cat (never stored)" in parts(compiled)
    assert ("the shortcut's gradient" in parts(compiled)) == (form == "traced")
