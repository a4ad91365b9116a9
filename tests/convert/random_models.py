"""Small random modules, full of aliases, in-place changes, control flow, shared layers, hooks and subclasses.

`check_transform` compares each with itself after any transform that must keep the function.
"""

import copy
import random
import runpy

import torch
from torch import nn

from tests.convert import blocks
from tests.convert.blocks import C, conv, norm
from tests.convert.helpers import example, randomise

HEADER = """
import torch
import torch.nn.functional as F
from tests.convert.blocks import drop_samples
from tests.convert.random_models import Base
"""
NORMS = [norm] * 3 + [
    lambda: nn.BatchNorm2d(C, momentum=None),
    lambda: nn.BatchNorm2d(C, affine=False, track_running_stats=False),
    lambda: blocks.NormAct(nn.Identity()),
    lambda: blocks.NormThenRelu(C),
    blocks.Frozen,
]
ACTIVATIONS = [
    nn.SiLU,
    nn.ReLU6,
    nn.GELU,
    lambda: nn.LeakyReLU(0.1, inplace=True),
    nn.Tanh,
    blocks.OwnActivation,
]
PASSAGES = [nn.Identity, nn.Identity, lambda: blocks.Skippable(0.0), lambda: blocks.Skippable(0.5)]
CALLEES = ["self.bn"] * 3 + ["self.other", "self.inner", "self.relu", "self.act", "self.same", "self.conv"]
CALLEES += ["F.relu", "torch.relu_", "torch.tanh", "self.helper"]
TESTS = [
    "self.training",
    "not self.training",
    "a.sum() > 0.37",  # A normalised tensor sums to 0, give or take a rounding.
    "self.bn.num_batches_tracked > 1",
    "b is c",
    "self.tracked() % 2",
    "c.shape[1] == 4",
]


class Base(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.bn, self.other = norm(), rng.choice(NORMS)()
        self.relu, self.act = nn.ReLU(inplace=True), rng.choice(ACTIVATIONS)()
        self.same, self.conv = rng.choice(PASSAGES)(), conv()
        self.inner = nn.Sequential(conv(), self.bn)
        self.kept = []

    def helper(self, x):
        return self.other(self.same(x))

    def tracked(self):
        return self.bn.num_batches_tracked


def add_hook(model, rng):
    target = rng.choice(list(model.children()))
    rng.choice(
        [
            lambda: target.register_forward_hook(lambda _, inputs, output: model.kept.append(output.clone())),
            lambda: target.register_forward_hook(lambda _, inputs, output: output * 0.5),
            lambda: target.register_forward_pre_hook(lambda _, inputs: inputs[0] - 0.25),
        ]
    )()


def expression(rng, depth=2):
    kind = rng.random()
    if depth == 0 or kind < 0.25:
        return rng.choice("abc")
    first, second = expression(rng, depth - 1), expression(rng, depth - 1)
    if kind < 0.72:
        return f"{rng.choice(CALLEES)}({first})"
    if kind < 0.75:
        return f"drop_samples({first}, 0.0, self.training)"
    if kind < 0.82:
        return f"({first} if {rng.choice(TESTS)} else {second})"
    return f"({first} {rng.choice('+++-')} {second})"


def statements(rng, depth, in_loop=False):
    for _ in range(rng.randint(2, 4)):
        name, kind = rng.choice("abc"), rng.random()
        if kind < 0.2:
            yield f"{name} = {rng.choice(CALLEES)}({name})"
        elif kind < 0.4:
            yield f"{name} = self.{rng.choice(['bn', 'other'])}({expression(rng, 1)}) + {rng.choice('abc')}"
            yield f"{rng.choice('abc')} = self.{rng.choice(['relu', 'act'])}({name})"
        elif kind < 0.55:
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
    lines = ["c = self.bn(a * 2)", *statements(rng, rng.randint(0, 2)), f"return {expression(rng)}"]
    return f"class Model{seed}(Base):\n    def forward(self, a, b):\n" + "".join(
        f"        {s}\n" for s in lines
    )


def build(kind, seed, device):
    rng = random.Random(-seed)
    torch.manual_seed(seed)
    model = randomise(kind(rng)).to(device, torch.float64)
    if rng.random() < 0.3:
        add_hook(model, rng)
    return model


def forward(model, run, inputs):
    """The leaves, the output, and all else that a call may have changed."""
    torch.manual_seed(1)
    leaves = [x.clone().requires_grad_() for x in inputs]
    arguments = [leaf.clone() for leaf in leaves]
    model.kept.clear()
    output = run(*arguments)
    return leaves, output, [arguments, list(model.kept), dict(model.named_buffers())]


def gradients(model, leaves, output):
    torch.manual_seed(2)
    sources = [*leaves, *model.parameters()]
    return torch.autograd.grad(output, sources, torch.randn_like(output), materialize_grads=True)


def check_transform(transform, seeds, folder, device="cpu"):
    """`transform(model)` gives what to call in the model's place. Returns how many steps had gradients.

    Some programs overwrite what autograd has saved. Where the stock model raises for that, only the forward
    is compared.
    """
    (path := folder / "programs.py").write_text(HEADER + "\n".join(map(program, seeds)))
    namespace, differentiated = runpy.run_path(str(path)), 0
    for seed in seeds:
        stock, model = (build(namespace[f"Model{seed}"], seed, device) for _ in range(2))
        run, inputs = transform(model), [example().to(device), example().to(device)]
        for training in (True, False):
            try:
                differentiated += compare(stock.train(training), model.train(training), run, inputs)
            except Exception as error:
                raise AssertionError(f"with training={training}, in\n{program(seed)}{stock}") from error
    return differentiated


def compare(stock, model, run, inputs):
    stock_leaves, expected, stock_state = forward(stock, stock, copy.deepcopy(inputs))
    leaves, output, state = forward(model, run, inputs)
    torch.testing.assert_close((output, state), (expected, stock_state))
    assert output.requires_grad == expected.requires_grad
    if not expected.requires_grad:
        return False
    try:
        expected_gradients = gradients(stock, stock_leaves, expected)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return False
    torch.testing.assert_close(gradients(model, leaves, output), expected_gradients, check_stride=True)
    return True
