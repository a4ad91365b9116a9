"""`explain` gives a report, with the true reasons, and does nothing else."""

import copy
import functools
import random
import re
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedbn
from tests.convert import blocks
from tests.convert.blocks import conv, norm
from tests.convert.helpers import HAS_TORCHSCRIPT, assert_same, example, pair, patterns

with_and_without_input = pytest.mark.parametrize("count", [0, 1], ids=["no input", "input"])


def inputs(count, device):
    return [example().to(device) for _ in range(count)]


class Holder:
    def __init__(self, inner):
        self.calls, self.inner = 0, inner


class Restless(blocks.Residual):
    """Changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.extra, self.lock = norm(), threading.Lock()
        outsider = nn.BatchNorm2d(blocks.C, affine=False, dtype=torch.float64)
        self.outsiders = [outsider]
        self.calls, self.history, self.guarded = 0, [], {"lock": self.lock, "seen": []}
        self.holder = Holder(Holder(self.lock))
        self.scripted = torch.jit.script(norm()) if HAS_TORCHSCRIPT else norm()
        self.traced = torch.jit.trace(norm(), example().float()) if HAS_TORCHSCRIPT else norm()
        self.indirect = [lambda x: self.extra(x)]
        self.outside = functools.partial(lambda layer, x: layer(x.cpu()).to(x), outsider)

    def forward(self, x):
        with self.lock:
            self.calls += 1
            self.history.append(random.random())
            self.guarded["seen"].append(torch.rand(1))
            self.new = self.conv1.weight.data.mul_(0.5)
            self.holder.inner.calls += 1
        x = super().forward(self.indirect[0](self.traced(self.scripted(x.mul_(2)))))
        return self.outside(x)


@pytest.mark.filterwarnings("ignore:convert", "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@with_and_without_input
def test_nothing_changes(device, count):
    model = fusedbn.convert(Restless().to(device, torch.float64))
    given = inputs(count, device)

    def state():
        tensors = [model.state_dict(), model.outsiders[0].state_dict(), given, torch.get_rng_state()]
        plain = (
            model.calls,
            model.holder.inner.calls,
            len(model.history),
            len(model.guarded["seen"]),
            list(vars(model)),
            random.getstate(),
        )
        return copy.deepcopy(tensors), plain, [tensor._version for tensor in model.state_dict().values()]

    tensors, *before = state()
    assert patterns(model, *given)[:2] == ["relu", "add + relu"]
    torch.testing.assert_close(state()[0], tensors, rtol=0, atol=0)
    assert list(state()[1:]) == before
    model(example().to(device))
    assert (model.calls, model.extra.num_batches_tracked, model.outsiders[0].num_batches_tracked) == (1, 1, 1)


@with_and_without_input
def test_no_hook_fires(device, count):
    stock, model = pair(nn.Sequential(blocks.Residual()))
    fired = []
    for module in (model, model[0].bn1, model[0].conv1):
        module.register_forward_hook(lambda *_: fired.append("forward"))
        module.register_forward_pre_hook(lambda *_: fired.append("pre"), with_kwargs=True)
    assert patterns(model.to(device), *inputs(count, device)) == ["", "add + relu"]
    with nn.modules.module.register_module_forward_hook(lambda *_: fired.append("global")):
        assert patterns(model, *inputs(count, device)) == ["", ""]
        assert fired == []
        assert_same(stock, model, device=device)
    assert set(fired) == {"forward", "pre", "global"}


def test_a_model_that_needs_its_hook_is_still_explained():
    _, model = pair(blocks.Residual())
    model.register_forward_pre_hook(lambda _, arguments: arguments[0].image)
    assert patterns(model, SimpleNamespace(image=example())) == ["relu", "add + relu"]


def test_a_wrong_input_raises_and_changes_nothing():
    stock, model = pair(nn.Sequential(norm(), nn.ReLU(), nn.Linear(1, 1)))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fusedbn.explain(model, example())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_compiled_model_is_not_compiled_again():
    _, model = pair(blocks.Residual())
    compiled = torch.compile(model, backend=lambda *_: pytest.fail("compiled"))
    assert patterns(compiled, example()) == ["relu", "add + relu"]


@with_and_without_input
def test_the_printed_report(count):
    stock, model = pair(nn.Sequential(norm(), conv(), blocks.NormAct(nn.ReLU())))
    assert str(fusedbn.explain(model, *inputs(count, "cpu"))).splitlines() == [
        "layer  fused             why no more",
        "0      BatchNorm         followed by 1 (Conv2d)",
        "2      BatchNorm + relu",
        "",
        "1 x BatchNorm, 1 x BatchNorm + relu",
    ]
    assert "call convert()" in str(fusedbn.explain(stock, *inputs(count, "cpu")))


class Reuses(blocks.Residual):
    def forward(self, x):
        y = self.bn1(x)
        z = F.relu(y)
        return z * y


class Comprehends(nn.Sequential):
    def forward(self, x):
        return sum(F.relu(layer(x)) for layer in self)


class Decorated(nn.Sequential):
    @torch.enable_grad()
    def forward(self, x):
        return F.relu(self[0](x))


class Broadcasts(nn.Sequential):
    def forward(self, x):
        return self[0](x) + 1


def hooked(position):
    model = nn.Sequential(norm(), nn.ReLU())
    model[position].register_forward_hook(print)
    return model


REASONS = {
    r"followed by gate \(Excite\), at `return x \* x.mean.*` \(blocks.py:\d+\)": lambda: blocks.Gated(
        blocks.Excite()
    ),
    r"followed by `z = F.relu\(y\)` \(test_explain.py:\d+\), and `y` is read again": Reuses,
    "an addition that cannot be fused": lambda: Broadcasts(norm()),
    "followed by another BatchNorm": lambda: nn.Sequential(norm(), norm()),
    r"followed by 1 \(Tanh\)": lambda: nn.Sequential(norm(), nn.Tanh()),
    r"followed by 1 \(ReLU\), which has hooks": lambda: hooked(1),
    "it has hooks": lambda: hooked(0),
    "nothing follows it": lambda: nn.Sequential(norm()),
    "not followed, such as a comprehension": lambda: Comprehends(norm()),
    r"Decorated.forward\(\) is wrapped by a decorator \(.*test_explain.py:\d+\)": lambda: Decorated(norm()),
    "not converted: .* does its own arithmetic": lambda: blocks.HandMadeNorm(blocks.C),
}


@pytest.mark.filterwarnings("ignore:convert")
@with_and_without_input
@pytest.mark.parametrize("reason", REASONS)
def test_reasons(reason, count):
    _, model = pair(REASONS[reason]())
    assert re.search(reason, fusedbn.explain(model, *inputs(count, "cpu")).sites[0].reason)
