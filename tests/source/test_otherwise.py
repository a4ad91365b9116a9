"""A written file that is constructed or run otherwise than it was written is right, or raises."""

import copy
import functools

import pytest
import torch
from torch import nn

from fusedbn._bench.suites.problems import Problem, find_problems
from tests.source.support import Written, assert_same_in_both_modes, assert_same_step, problem_file

NORM = "self.bn(self.conv(x))"
# Each has another value where the constructor is given `option`.
HIDDEN = {
    "a shared layer": ("nn.Conv2d(4, 4, 3, padding=1) if option else self.conv", f"self.part({NORM})"),
    "a shared weight": (
        "nn.Parameter(torch.ones(4)) if option else self.bn.bias",
        f"{NORM} * self.part.sum()",
    ),
    "an array": ("__import__('numpy').array([2.0 if option else 3.0])", f"{NORM} * float(self.part[0])"),
    "a range": ("range(3 if option else 2)", f"{NORM} * len(self.part)"),
    "a lambda": ("(lambda y: y + 2) if option else (lambda y: y - 2)", f"self.part({NORM})"),
    "in place": ("nn.ReLU(inplace=bool(option))", f"self.part(y := {NORM}) + y"),
    "a factor": ("nn.Parameter(torch.ones(6) if option else torch.ones(4, 1, 1))", f"{NORM} * self.part"),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_what_forward_cannot_follow_must_be_unchanged(kind, tmp_path):
    part, result = HIDDEN[kind]
    written = Written(tmp_path, f"return {result}", f"self.part = {part}")
    assert_same_step(*written.pair())
    with pytest.raises(RuntimeError, match="written for other layers"):
        written.classes[1](4, True)


@pytest.mark.parametrize("slope", ["self.part", "self.part / 2"])
def test_a_number_that_a_fusion_takes_in_must_be_unchanged(slope, tmp_path):
    written = Written(tmp_path, f"return F.leaky_relu({NORM}, {slope})", "self.part = option or 0.1")
    assert_same_step(*written.pair())
    with pytest.raises(RuntimeError, match=r"written for .*part"):
        written.classes[1](4, 0.3)(torch.randn(3, 4, 6, 6))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Written(tmp_path_factory.mktemp("plain"), f"return {NORM}.relu()")


def test_a_patched_forward_is_noticed_in_a_copy_too(plain):
    ours = plain.pair()[1]
    for model in (copy.deepcopy(ours), ours):
        model(torch.randn(3, 4, 6, 6))
        model.bn.forward = torch.neg
        with pytest.raises(RuntimeError, match="given a hook or a forward"):
            model(torch.randn(3, 4, 6, 6))


BLOCK = """
class Block(nn.Module):
    def forward(self, x):
        return self.activate(x)

    def activate(self, x):
        return x.relu()
"""


@pytest.mark.parametrize(
    ("path", "name"), [("bn", "forward"), ("conv", "__call__"), ("block", "forward"), ("block", "activate")]
)
def test_a_patch_of_a_class_is_noticed(path, name, tmp_path, monkeypatch):
    written = Written(tmp_path, f"return self.block({NORM})", "self.block = Block()", BLOCK)
    ours = written.classes[1](4)
    original = getattr(kind := type(ours.get_submodule(path)), name)
    monkeypatch.setattr(kind, name, functools.wraps(original)(lambda *given: -original(*given)))
    for use in (lambda: ours(torch.randn(3, 4, 6, 6)), lambda: written.classes[1](4)):
        with pytest.raises(RuntimeError, match="a method of its class"):
            use()


def test_a_global_hook_is_noticed(plain):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="global module hook"):
            plain.pair()[1](torch.randn(3, 4, 6, 6))


def test_a_branch_on_autocast_is_noticed(tmp_path):
    reference, ours = Written(
        tmp_path, f"return {NORM} * (2 if torch.is_autocast_enabled('cpu') else 3)"
    ).pair()
    assert_same_step(reference, ours)
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="is_autocast_enabled"):
        ours(torch.randn(3, 4, 6, 6))


@pytest.mark.parametrize("condition", ["x.is_cuda", "x.device.type == 'cuda'"])
def test_a_branch_on_the_device_is_kept(condition, tmp_path, device):
    written = Written(tmp_path, f"return {NORM}.tanh() if {condition} else {NORM}.sigmoid()")
    on_gpu, on_cpu = written.forward.split("else:")[-2:]
    assert "tanh" in on_gpu and "sigmoid" in on_cpu
    assert_same_step(*written.pair(device=device))


SCALE = "self.scale = nn.Parameter(torch.ones(4, 1, 1))"
GEMM = "self.gemm, self.flat = nn.Linear(144, 8), nn.BatchNorm1d(8); self.scale = nn.Parameter(torch.ones(8))"


@pytest.mark.parametrize(
    ("forward", "constructor", "dtype"),
    [
        (f"({NORM} + x).tanh()", "", None),
        (f"{NORM} * self.scale", SCALE, None),
        ("self.bn(self.conv(x) - 0.5)", "", torch.bfloat16),
        ("self.flat(self.gemm(x.flatten(1)) * self.scale)", GEMM, torch.float16),
    ],
)
def test_types_are_those_of_the_problem(forward, constructor, dtype, tmp_path, device):
    """Without a type, under autocast."""
    exact, ours = Written(tmp_path, f"return {forward}", constructor).pair(device=device)
    x, found = torch.randn(16, 4, 6, 6, device=device), []
    for model in (exact, copy.deepcopy(exact).to(dtype or torch.float32), ours.to(dtype or torch.float32)):
        with torch.autocast(device, torch.bfloat16, enabled=dtype is None):
            output = model(leaf := x.to(model.conv.weight.dtype, copy=True).requires_grad_())
        torch.manual_seed(0)
        found.append([output, *torch.autograd.grad(output, leaf, torch.randn(output.shape).to(output))])
    for wide, stock, actual in zip(*found, strict=True):
        assert actual.dtype == stock.dtype
        assert (actual - wide).norm() <= 2 * (stock - wide).norm()


def rewritten(folder, *changes, forward=f"return {NORM}.relu()", **parts):
    path = problem_file(folder, forward, **parts)
    for old, new in changes:
        path.write_text(path.read_text().replace(old, new))
    assert [problem.name for problem in find_problems(folder, None, None)] == [path.name]
    written, context = Written.__new__(Written), {}
    exec(Problem(path).written(), context)
    written.classes = Problem(path).load().Model, context["ModelNew"]
    return written.pair()


@pytest.mark.parametrize("model", ["Model = Base", "class Model(Base):\n    'It adds nothing.'"])
def test_a_model_may_be_another_class_or_inherit_its_forward(model, tmp_path):
    changes = (
        ("class Model(", "class Base("),
        ("(Model, self)", "()"),
        ("batch_size = 3", f"{model}\nbatch_size = 3"),
    )
    assert_same_in_both_modes(*rewritten(tmp_path, *changes))


def test_a_model_may_be_a_sequential(tmp_path):
    changes = ("Model(nn.Module)", "Model(nn.Sequential)"), ("def forward", "def unused")
    assert_same_step(*rewritten(tmp_path, *changes))


def test_a_function_may_be_a_default_argument(tmp_path):
    helpers, change = (
        "def activate(y): return y.relu()",
        ("forward(self, x)", "forward(self, x, fn=activate)"),
    )
    reference, ours = rewritten(tmp_path, change, forward=f"return fn({NORM})", helpers=helpers)
    assert_same_step(reference, ours)
    with pytest.raises(RuntimeError, match="fn is activate"):
        ours(torch.randn(3, 4, 6, 6), torch.tanh)


def test_a_child_may_have_a_keywords_name(tmp_path):
    constructor = "self.add_module('in', nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))"
    assert_same_step(*Written(tmp_path, "return getattr(self, 'in')(x)", constructor).pair())


def test_an_edited_kernel_gets_operators_of_its_own(tmp_path):
    text, namespaces = Problem(problem_file(tmp_path, f"return {NORM}")).exported(), []
    for source in (text, text, text.replace("#pragma once", "#error", 1)):
        exec(source, context := {})
        namespaces.append(context["NAMESPACE"])
    assert namespaces[0] == namespaces[1] != namespaces[2]


@pytest.mark.parametrize(
    "change",
    [lambda model: setattr(model, "act", lambda t: t * 3), lambda model: model.acts["a"].__setitem__(0, abs)],
)
def test_a_function_that_is_replaced_after_a_call_is_noticed(change, tmp_path):
    constructor = "self.act, self.acts = lambda t: t * 2, {'a': [torch.tanh]}"
    reference, ours = Written(tmp_path, "return self.acts['a'][0](self.act(self.bn(x)))", constructor).pair()
    assert_same_step(reference, ours)
    change(ours)
    with pytest.raises(RuntimeError, match="such as a lambda"):
        ours(torch.ones(3, 4, 6, 6))
