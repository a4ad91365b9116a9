"""A rewritten method means what it meant, and code that cannot be rewritten runs as it is."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedbn
from tests.convert import blocks
from tests.convert.blocks import C, conv, norm
from tests.convert.helpers import assert_same, example, needs_torchscript, pair, patterns, randomise

if TYPE_CHECKING:
    from torch import Tensor


class OthersParent(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(C)
        self.aux = blocks.NormThenRelu(C)

    def forward(self, x):
        return F.silu(super(blocks.NormThenRelu, self.aux).forward(x)) * super().forward(x)


class Annotated(blocks.Residual):
    def forward(self, x: Tensor) -> Tensor:
        def double(y: Tensor) -> Tensor:
            return 2 * y

        class Local:
            gain: Tensor = 3

        return double(self.relu(self.bn1(x))) * Local.gain


class ShadowsSuper(blocks.Residual):
    def forward(self, x):
        super = lambda: self.conv1  # noqa: E731
        return super().forward(self.bn1(x))


class _Private(blocks.Residual):
    __gain = 2

    def __scale(self, x):
        return x * self.__gain

    def forward(self, x):
        __y = self.bn1(x)
        return self.__scale(self.relu(__y))


class ReadsItsFrame(blocks.Residual):
    def forward(self, x):
        y = self.bn1(x)
        return y * len(dir())


class Catches(blocks.Residual):
    def forward(self, x):
        try:
            return self.fails(x)
        except RuntimeError:
            return x * self.bn1.running_mean.sum()

    def fails(self, x):
        wrong = x[:, :1]
        y = self.bn1(x)
        skip = self.conv1(wrong)
        return y + skip


class Unpacks(nn.Module):
    def forward(self, *inputs):
        return inputs[0] * 2


class Captures(nn.Module):
    def forward(self, x):
        return sum(x * i for i in range(3))


class InPlace(nn.Module):
    def forward(self, x):
        F.relu(x, inplace=True)
        return x


class TakesKeywords(blocks.Residual):
    def forward(self, x):
        return self.helper(x=self.bn1(input=x), self_gain=2)

    def helper(self, /, x, **options):
        return self.relu(self.bn2(x)) * sum(options.values())


MODELS = {kind.__name__: kind for kind in (OthersParent, Annotated, ShadowsSuper, _Private, ReadsItsFrame)}
MODELS |= {kind.__name__: kind for kind in (Catches, TakesKeywords)}
MODELS |= {
    k.__name__: lambda k=k: nn.Sequential(norm(), k(), nn.ReLU()) for k in (Unpacks, Captures, InPlace)
}


@pytest.mark.filterwarnings("ignore:convert")
@pytest.mark.parametrize("name", MODELS)
def test_the_meaning_stays(device, name):
    assert_same(*pair(MODELS[name]()), device=device)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", ["traced", "scripted", "loaded"])
def test_a_torchscript_child(device, form, tmp_path):
    def build():
        torch.manual_seed(0)
        child = randomise(nn.Sequential(conv(), norm())).double().eval()
        child = torch.jit.script(child) if form == "scripted" else torch.jit.trace(child, example())
        if form == "loaded":
            child.save(tmp_path / "child.pt")
            child = torch.jit.load(tmp_path / "child.pt")
        return nn.Sequential(norm(), child, blocks.Gated(torch.jit.trace(nn.Tanh(), example()))).double()

    with pytest.warns(UserWarning, match="1.* it is TorchScript"):
        converted = fusedbn.convert(build())
    for inputs in ((), (example(),)):
        assert "it is TorchScript" in str(fusedbn.explain(converted, *inputs))
    assert_same(build(), converted, device=device)
    with pytest.raises(ValueError, match=r"cannot synchronise 1\.1: it is TorchScript"):
        fusedbn.convert(converted, sync=True)
    assert patterns(fusedbn.revert(converted)) == ["", "", ""]


def test_an_fx_child(device):
    with pytest.warns(UserWarning, match=r"torch\.fx graph"):
        stock, converted = pair(nn.Sequential(norm(), torch.fx.symbolic_trace(blocks.Residual())))
    assert_same(stock, converted, device=device)


class Decorated(blocks.Residual):
    @torch.enable_grad()
    def forward(self, x):
        return super().forward(x)


class OwnAttributes(blocks.Residual):
    def __getattr__(self, name):
        return super().__getattr__(name)


class OwnCopy(blocks.Residual):
    def __copy__(self):
        return self


def replaced_on_the_instance():
    model = blocks.Residual()
    model.forward = torch.tanh
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Decorated, r"Decorated.forward\(\) is wrapped by a decorator \(.*test_rewrite.py:\d+\)"),
        (OwnAttributes, r"defines __getattr__ \(.*blocks.py:\d+\)"),
        (OwnCopy, r"OwnCopy defines __copy__ \(.*test_rewrite.py:\d+\)"),
        (replaced_on_the_instance, "replaced on the instance"),
        (lambda: blocks.HandMadeNorm(C), r"does its own arithmetic \(.*blocks.py:\d+\)"),
    ],
)
def test_one_warning_names_what_is_left_out(device, build, reason):
    with pytest.warns(UserWarning, match=f"2 and 1 more: .*{reason}. Cure: \\w+") as caught:
        stock, converted = pair(nn.Sequential(norm(), nn.Tanh(), build(), nn.Tanh(), build()))
    assert [warning.filename for warning in caught] == [pair.__code__.co_filename]
    assert_same(stock, converted, device=device)
    assert set(patterns(converted)) == {""}


def test_a_model_without_batch_norm_is_warned_of():
    with pytest.warns(UserWarning, match="changed nothing: Linear has no BatchNorm"):
        fusedbn.convert(nn.Linear(1, 1))


class DecoratedOutside(nn.Sequential):
    @torch.enable_grad()
    def forward(self, x):
        return self[0](x)


def test_no_warning_where_nothing_is_lost():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fusedbn.convert(fusedbn.convert(DecoratedOutside(blocks.network())))
