"""Random forward methods, full of aliases, in-place changes and control flow, against their stock selves."""

import copy
import random
import runpy

import torch

import fusedbn
from tests.convert.helpers import example, patterns, randomise

HEADER = """
import torch
import torch.nn.functional as F
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.other = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.silu, self.same = nn.ReLU(inplace=True), nn.SiLU(), nn.Identity()
        self.conv = nn.Conv2d(4, 4, 1)
        self.inner = nn.Sequential(nn.Conv2d(4, 4, 1), self.bn)
        self.kept = []
"""
CALLEES = ["self.bn"] * 3 + ["self.other", "self.inner", "self.relu", "self.silu", "self.same", "self.conv"]
CALLEES += ["F.relu", "torch.relu_", "torch.tanh"]
TESTS = ["self.training", "not self.training", "a.sum() > 0", "b is c", "self.bn.num_batches_tracked % 2"]


def expression(rng, depth=2):
    kind = rng.random()
    if depth == 0 or kind < 0.25:
        return rng.choice("abc")
    if kind < 0.8:
        return f"{rng.choice(CALLEES)}({expression(rng, depth - 1)})"
    return f"({expression(rng, depth - 1)} {rng.choice('+++-')} {expression(rng, depth - 1)})"


def statements(rng, depth, in_loop=False):
    for _ in range(rng.randint(2, 4)):
        name, kind = rng.choice("abc"), rng.random()
        if kind < 0.25:
            yield f"{name} = {rng.choice(CALLEES)}({name})"
        elif kind < 0.35:
            yield f"{name} = self.bn({expression(rng, 1)}) + {rng.choice('abc')}"
            yield f"{rng.choice('abc')} = self.relu({name})"
        elif kind < 0.5:
            yield f"{name} = {expression(rng)}"
        elif kind < 0.65:
            yield f"{name} += {expression(rng)}"
        elif kind < 0.8 or depth == 0:
            rare = [f"{name} *= 0.5", f"self.kept.append({name})", expression(rng), "a, b = b, a"]
            jumps = [f"return {expression(rng)}", *["break", "continue"] * in_loop]
            yield rng.choice([*rare, f"if {rng.choice(TESTS)}: {rng.choice(jumps)}"])
        else:
            loops = ["for _ in range(2):", "for _ in iter([0, 1]):"]
            head = rng.choice([f"if {rng.choice(TESTS)}:"] * 2 + loops + ["with torch.no_grad():"])
            yield head
            yield from (f"    {line}" for line in statements(rng, depth - 1, in_loop or head in loops))


def program(seed):
    rng = random.Random(seed)
    lines = ["c = self.bn(a)", *statements(rng, 2), f"return {expression(rng)}"]
    return f"class Model{seed}(Base):\n    def forward(self, a, b):\n" + "".join(
        f"        {s}\n" for s in lines
    )


@torch.no_grad()
def observe(model, inputs):
    inputs = copy.deepcopy(inputs)
    return model(*inputs), inputs, model.kept, model.state_dict()


def test_random_programs(tmp_path, count=300):
    path = tmp_path / "programs.py"
    path.write_text(HEADER + "\n".join(map(program, range(count))))
    namespace = runpy.run_path(str(path))
    seen = set()
    for seed in range(count):
        torch.manual_seed(seed)
        stock = randomise(namespace[f"Model{seed}"]()).double()
        converted = fusedbn.convert(copy.deepcopy(stock))
        inputs = [example(), example()]
        if seed < 60:
            seen.update(patterns(converted, *copy.deepcopy(inputs)))
        for training in (True, False):
            actual, expected = (observe(model.train(training), inputs) for model in (converted, stock))
            torch.testing.assert_close(actual, expected, msg=lambda text, s=seed: f"{text}\n{program(s)}")
    assert {"", "relu", "silu", "add", "add + relu"} <= seen
