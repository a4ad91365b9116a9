"""The backend's name, its options, its report, and its dealings with Inductor."""

import functools
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from fusedbn._graph import backend, registration
from fusedbn._ops import compiling
from tests.graph.support import Block, C, Compiled, assert_same_step, batch, check, small_resnet, twins

ROOT = Path(__file__).resolve().parents[2]


def test_importing_registers_the_name_without_importing_dynamo():
    program = """
import sys, torch, fusedbn
assert "torch._dynamo" not in sys.modules
assert torch.compile(torch.neg, backend="fusedbn", options={"inductor": False})(torch.ones(())) == -1
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_the_entry_point():
    section = r'\[project.entry-points.torch_dynamo_backends\]\n(\w+) = "(.*)"'
    entry = re.search(section, (ROOT / "pyproject.toml").read_text()).groups()
    assert entry == (registration.NAME, registration.TARGET)
    assert pkgutil.resolve_name(entry[1]) is torch._dynamo.lookup_backend(entry[0]) is backend.backend


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"inductor": "no"}}, "must be True or False"),
        ({"options": {"report": True}}, "must be a function"),
        ({"options": {"inductor": False, "max_autotune": True}}, "only Inductor could take .*max_autotune"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"mode": "no-such-mode"}, "no-such-mode"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="fusedbn", **arguments)(torch.ones(1))


@pytest.mark.parametrize("arguments", [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}])
def test_inductor_is_given_the_mode_and_the_options(arguments, monkeypatch):
    given = {}

    def compile_fx(module, inputs, config_patches, **_):
        given.update(config_patches)
        return module

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the mode sets a profiler's variables
    torch.compile(lambda x: x + 1, backend="fusedbn", **arguments)(torch.ones(1))
    assert given["triton.cudagraphs"]


@pytest.mark.kernel
def test_the_report(kernels, capsys):
    model = small_resnet().to(kernels, torch.float64)
    torch.compile(model, backend="fusedbn", options={"inductor": False, "report": print})(batch(kernels))
    head, *lines = [re.split("  +", line) for line in capsys.readouterr().out.splitlines()]
    assert head[:2] == ["layer", "fused"]
    assert lines[0][:2] == ["1", "conv (in cuDNN) + BatchNorm + relu + two gradients"]
    assert lines[4][:2] == ["3.shortcut.1", "conv (in cuDNN) + BatchNorm + the BatchNorm that adds it"]
    assert lines[7][1].endswith("BatchNorm + add + relu") and "after an add" in lines[7][2]
    assert any(line[0].startswith("4 x conv (in cuDNN) + BatchNorm + relu, 1 x") for line in lines)


@pytest.mark.kernel
def test_ddp_cuts_the_graph_and_every_part_is_fused(kernels, any_size, process_group):
    stock, model = twins(small_resnet(width=64), kernels)
    compiled = Compiled(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), "traced")
    compiled.model = model
    assert_same_step(stock, compiled, batch(kernels, shape=(2, C, 4, 4)))
    assert [site.fused for site in compiled.sites] == [True] * 7


def plain(m, x):
    return F.relu(m.bn(x) + x)


@pytest.mark.kernel
@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("function", "training", "side", "reason"),
    [
        (plain, True, 5, "it is tiny"),
        (plain, False, 64, "fixed statistics"),
        (lambda m, x: m.bn(x).exp(), True, 64, "the exp that follows"),
    ],
)
def test_what_is_left_to_inductor(function, training, side, reason, kernels):
    compiled = Compiled(Block(function).to(kernels).train(training), "traced")
    compiled(batch(kernels, torch.float32, (2, C, side, side)))
    assert compiled.patterns == ["not fused"] and reason in compiled.reasons


@pytest.mark.kernel
def test_inductor_caches_a_graph_until_fusedbn_changes(kernels, any_size, monkeypatch, tmp_path):
    """The graph holds one fused call and nothing else, so that Inductor has no code to build."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def hits():
        torch.compiler.reset()
        counters.clear()
        assert check(lambda m, x: m.bn(x).relu(), kernels, "inductor").patterns == ["bn + relu"]
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    assert hits() == (0, 0)
    assert min(hits()) > 0
    monkeypatch.setattr(backend, "source_digest", lambda: "another version")
    assert hits() == (0, 0)


def test_the_digest_covers_the_kernels_and_the_python_around_them(monkeypatch):
    digest, read = compiling._digest_of_sources.__wrapped__, Path.read_bytes
    found = {digest()}
    for name in ("call.py", "conv1x1.py", "consumer.py", "rewrite.py", "fakes.py"):
        monkeypatch.setattr(
            Path, "read_bytes", lambda path, name=name: read(path) + b"#" * (path.name == name)
        )
        found.add(digest())
    monkeypatch.setattr(compiling, "read_sources", dict)
    assert len(found | {digest()}) == 7


@pytest.mark.parametrize("inductor", [False, True])
def test_what_later_releases_give_a_backend(inductor, monkeypatch):
    given = {}
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda module, _, **keywords: given.update(keywords) or module,
    )
    named = {"name": "block"} if torch.__version__ >= "2.15" else {}  # earlier, no backend is given it
    later = functools.partial(backend.backend, not_yet_invented=1)
    for chosen in ("fusedbn", later):
        compiled = torch.compile(lambda x: x + 1, backend=chosen, options={"inductor": inductor}, **named)
        assert compiled(torch.ones(1)) == 2
        assert ("block" in given.values()) == bool(inductor and named)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda m, x: m.bn(m.conv(x)).relu().chunk(2)[0],
            "needs 16-bit data and a multiple of 8 channels; followed by chunk",
        ),
        (
            lambda m, x: m.bn(m.wide(x)).relu(),
            "the convolution is neither 1x1 nor depthwise; nothing follows",
        ),
        (lambda m, x: m.bn(z := m.conv(x)).relu() * z.mean(), "conv2d has other uses; followed by mul"),
    ],
)
def test_a_site_with_an_activation_says_why_no_more_is_fused(function, reason, kernels):
    assert reason in check(function, kernels).reasons
