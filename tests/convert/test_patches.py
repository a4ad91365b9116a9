"""Whatever has replaced a part of PyTorch, or of the model's code, applies to a converted model too."""

import functools
import importlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fusedbn
from tests.convert import blocks
from tests.convert.blocks import conv, norm
from tests.convert.helpers import assert_same, example, pair, patterns, step


def model():
    return nn.Sequential(
        blocks.Residual(project=True),
        blocks.NormAct(nn.ReLU6()),
        blocks.NormThenRelu(blocks.C),
        blocks.Skip(norm(), nn.Dropout(0.0)),
        blocks.Frozen(),
        blocks.OwnActivation(),
        norm(),
    )


PARTS = [
    (F, "batch_norm"),
    (torch, "batch_norm"),
    (nn.BatchNorm2d, "forward"),
    (nn.modules.batchnorm._BatchNorm, "forward"),
    (F, "relu"),
    (torch, "relu_"),
    (F, "hardtanh"),
    (nn.ReLU, "forward"),
    (nn.Identity, "forward"),
    (nn.Dropout, "forward"),
    (F, "dropout"),
    (nn.Sequential, "forward"),
    (nn.Module, "__call__"),
    (Tensor, "__add__"),
    (Tensor, "__iadd__"),
]


def scale_result(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: original(*a, **k) * 1.5))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(("owner", "name"), PARTS, ids=lambda part: getattr(part, "__name__", part))
@pytest.mark.filterwarnings("ignore:convert")
def test_a_patch_applies(device, owner, name, patch_first, monkeypatch):
    if patch_first:
        scale_result(monkeypatch, owner, name)
    stock, converted = pair(model())
    if not patch_first:
        scale_result(monkeypatch, owner, name)
    assert_same(stock, converted, device=device)
    monkeypatch.undo()
    assert_same(stock, converted, device=device)
    assert patterns(fusedbn.convert(converted)) == [
        "relu",
        "",
        "add + relu",
        "relu6",
        "relu",
        "add",
        "leaky_relu",
        "",
    ]


def test_a_patch_applies_to_a_single_converted_layer(device, monkeypatch):
    stock, converted = pair(norm())
    assert_same(stock, converted, device=device)
    scale_result(monkeypatch, F, "batch_norm")
    assert_same(stock, converted, device=device)
    assert "F.batch_norm is patched" in str(fusedbn.explain(converted))


def test_one_of_pytorchs_functions_in_the_place_of_another(device, monkeypatch):
    monkeypatch.setattr(F, "relu", F.silu)
    assert_same(*pair(blocks.Residual()), device=device)


def test_a_patched_convolution_runs_after_the_layer_before_it(device, monkeypatch):
    _, converted = pair(blocks.Residual(project=True))
    original, counts = nn.Conv2d.forward, []
    monkeypatch.setattr(
        nn.Conv2d, "forward", lambda *a: counts.append(int(converted.bn2.num_batches_tracked)) or original(*a)
    )
    converted.to(device)(example().to(device))
    assert counts == [0, 0, 1]


EARLY_PATCH = """
import torch, torch.nn.functional as F
from torch import nn
F.batch_norm = lambda input, *_: input * 2
F.relu = lambda input, inplace=False: input + 1
import fusedbn
assert fusedbn.convert(nn.Sequential(nn.BatchNorm1d(1), nn.ReLU()))(torch.ones(2, 1)).tolist() == [[3], [3]]
"""


def test_a_patch_that_is_older_than_the_import():
    subprocess.run([sys.executable, "-c", EARLY_PATCH], check=True)


class Scales(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 1.5 if func is self.function else result


@pytest.mark.parametrize(
    "function", [F.batch_norm, F.relu, Tensor.add_, Tensor.rsqrt], ids=lambda f: f.__name__
)
def test_a_torch_function_mode_applies(device, function):
    stock, converted = pair(model())
    with Scales(function):
        assert_same(stock, converted, device=device)
        assert "Scales is active" in str(fusedbn.explain(converted, example().to(device)))
    assert_same(stock, converted, device=device)


def test_a_default_device_keeps_the_fusions(device):
    stock, converted = pair(blocks.Residual())
    with torch.device(device):
        assert_same(stock, converted, device=device)
        assert patterns(converted, example()) == ["relu", "add + relu"]


class Scaled(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 1.5 if func is F.batch_norm else result


def test_a_tensor_subclass_sees_pytorchs_function(device):
    stock, converted = pair(nn.Sequential(norm(), nn.ReLU()))
    assert_same(stock, converted, device=device)
    x = example().to(device).as_subclass(Scaled)
    torch.testing.assert_close(converted(x), stock(x))


SOURCE = """
from torch import nn
class Block(nn.Sequential):
    def forward(self, x, gain={0}):
        return self.finish(self[0](x)) * gain
    def finish(self, x):
        return self[1](x) + {0}
"""


@pytest.mark.parametrize("name", ["forward", "finish"])
def test_a_reload_that_gives_a_method_new_code(device, name, tmp_path, monkeypatch):
    """IPython's autoreload keeps the function, and replaces its code and its defaults."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "reloaded", raising=False)
    (tmp_path / "reloaded.py").write_text(SOURCE.format(2))
    module = importlib.import_module("reloaded")
    kind = module.Block
    stock, converted = pair(kind(norm(), nn.ReLU()))
    before = step(converted.eval(), example().zero_())["output"]

    (tmp_path / "reloaded.py").write_text(SOURCE.format(30))
    old, new = getattr(kind, name), getattr(importlib.reload(module).Block, name)
    old.__code__, old.__defaults__ = new.__code__, new.__defaults__
    assert not torch.equal(step(converted, example().zero_())["output"], before)
    assert_same(stock, converted, device=device)
    assert_same(*pair(kind(norm(), nn.ReLU())), device=device)
    assert patterns(converted) == ["relu"]


def test_a_forward_that_becomes_no_plain_method(device, monkeypatch):
    stock, converted = pair(nn.Sequential(norm(), blocks.ConvNormAct(), conv()))
    monkeypatch.setattr(blocks.ConvNormAct, "forward", staticmethod(lambda x: x * 2))
    assert_same(stock, converted, device=device)
