"""`preview` tells what the backend does, without its kernels, and leaves no trace."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn._fusions import inductor
from tests.graph.support import Compiled


def unit(inputs, outputs, window=1, groups=1, norm=nn.BatchNorm2d):
    conv = nn.Conv2d(inputs, outputs, window, padding=window // 2, groups=groups, bias=False)
    return [conv, norm(outputs), nn.ReLU()]


def network(norm=nn.BatchNorm2d):
    units = unit(16, 16, 3, norm=norm), unit(16, 64, norm=norm), unit(64, 64, 3, 64, norm)
    tail = nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Dropout(), norm(64)
    return nn.Sequential(*(layer for layers in units for layer in layers), *tail).to(
        memory_format=torch.channels_last
    )


def images(batch=8):
    return torch.randn(batch, 16, 32, 32).contiguous(memory_format=torch.channels_last)


def preview(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return fusedbn.preview(model, x)


def test_it_weighs_by_bytes_and_says_what_runs_where():
    found = preview(network(), images())
    assert [(site.name, site.bytes, site.fused, site.in_cudnn) for site in found.sites] == [
        ("1", 8 * 16 * 32 * 32 * 2, True, True),
        ("4", 8 * 64 * 32 * 32 * 2, True, False),
        ("7", 8 * 64 * 32 * 32 * 2, True, False),
        ("12", 8 * 64 * 2, False, False),
    ]
    assert found.fused_share == 9216 / 9220
    printed = repr(found)
    assert "11%    1 x conv (in cuDNN) + BatchNorm + relu" in printed
    assert "1 x left to Inductor: it is tiny" in printed and "autocast" not in printed
    assert "in cuDNN: PyTorch computes" in printed and "two gradients:" not in printed


@pytest.mark.kernel
@pytest.mark.parametrize(
    "make",
    [network, lambda: fusedbn.convert(network()), lambda: network(fusedbn.BatchRenorm2d)],
    ids=["stock", "converted", "renorm"],
)
def test_it_agrees_with_the_backend_which_still_works_after_it(make, kernels, monkeypatch):
    monkeypatch.setattr(inductor, "FEWEST_ELEMENTS", 2**12)
    model, x = make(), images(4)
    found = preview(model, x)
    compiled = Compiled(model.to(kernels), "traced", dynamic=False)
    with torch.autocast(kernels, torch.bfloat16):
        compiled(x.to(kernels))
    assert found.fused_share > 0.9
    assert [(s.name, s.description, s.reason) for s in found.sites] == [
        (s.name, s.description, s.reason) for s in compiled.sites
    ]


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Sequential(*unit(16, 16)), nn.Sequential(*unit(16, 16))
        self.spare, self.calls = nn.BatchNorm2d(16), 0

    def forward(self, x):
        self.calls += 1
        y = self.first(x)
        torch._dynamo.graph_break()
        return self.second(y.add_(torch.rand(())))


def test_it_follows_a_break_names_an_unused_layer_and_changes_nothing():
    model, x = Broken(), images()
    stock, random_state = copy.deepcopy(model), torch.get_rng_state()
    found = fusedbn.preview(model, x)
    assert [(site.name, site.fused) for site in found.sites] == [
        ("first.1", True),
        ("second.1", True),
        ("spare", False),
    ]
    assert all(text in repr(found) for text in ("into 2 graphs", "it is not called", "without autocast"))
    assert model.calls == 0 and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with torch.compiler.set_stance("eager_on_recompile"):  # It would take any graph that was left behind.
        assert torch.compile(model, backend="eager")(x).abs().sum() > 0


def test_it_points_out_eval_mode():
    norm = nn.BatchNorm2d(16)
    assert ["eval mode" in repr(preview(norm.train(mode), images())) for mode in (True, False)] == [
        False,
        True,
    ]


def test_bad_input_is_refused():
    wrapper = type("Model", (nn.Module,), {"__module__": "ultralytics.engine.model"})
    with pytest.raises(ValueError, match="preview its network"):
        fusedbn.preview(wrapper(), images())
    with pytest.raises(TypeError, match="needs example inputs"):
        fusedbn.preview(network())
    with pytest.raises(ValueError, match="lazy"):
        fusedbn.preview(nn.LazyBatchNorm2d(), images())
    with pytest.raises(RuntimeError, match="channels"):
        fusedbn.preview(network(), torch.randn(2, 3, 8, 8))
    assert fusedbn.BatchNorm2d(16)(images()).std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_it_needs_no_compiler(tmp_path):
    script = "from tests.test_preview import *; assert preview(network(), images()).fused_share > 0.9"
    environment = {"PYTHONPATH": ":".join(sys.path), "PATH": "", "FUSEDBN_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], env=environment | {"FUSEDBN_STRICT": "1"}, check=True)
    assert not (tmp_path / "cache").exists()
