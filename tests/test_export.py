"""Exported files, in a process that cannot import fusedbn."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusedbn._bench.export.single_file import export_task
from fusedbn.extensions.sources import read_sources
from tests.backends import HAS_GPU, emulator_target

# The constructor's arguments and the inputs' shapes.
TASKS = {
    "gemm_scale_bn": ((6, 8, (8,)), [(9, 6)]),
    "batch_norm": ((4,), [(3, 4, 5, 5)]),
    "batch_renorm": ((4,), [(3, 4, 5, 5)]),
    "bn_add_relu": ((4,), [(3, 4, 5, 5)] * 2),
    "sync_batch_norm": ((4,), [(3, 4, 5, 5)] * 2),
    "bn_backward": ((), [(3, 4, 5, 5)] * 2 + [(4,)] * 3),
}

# Runs each file as KernelBench does: its text, in the namespace that the reference was run in.
USER = """
import sys, torch
sys.modules["fusedbn"] = None
jobs, device, emulator = torch.load(sys.argv[1], weights_only=False)
for reference, exported, arguments, shapes in jobs:
    context, found = {}, []
    exec(reference, context)
    exec(exported, context)
    if emulator:
        context["Backend"].on_cpu, context["Backend"].target = True, context["Target"](*emulator)
    for name, dtype in (("Model", torch.float64), ("ModelNew", torch.float32)):
        torch.manual_seed(0)
        model = context[name](*arguments).to(device, dtype)
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
        y = model(*inputs)
        y = y[0] if isinstance(y, tuple) else y
        (dx,) = torch.autograd.grad(y, inputs[0], torch.randn(y.shape).to(y))
        found.append([t.double() for t in (y, dx, *model.buffers())])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)
    print("loaded" if context["_registered"] else "portable")
"""


def run_as_user(tmp_path, names, device, emulator=None):
    references = {name: __import__(f"fusedbn.reference.{name}", fromlist=["_"]).__file__ for name in names}
    jobs = [(Path(references[name]).read_text(), export_task(name), *TASKS[name]) for name in names]
    torch.save((jobs, device, emulator), tmp_path / "jobs.pt")
    result = subprocess.run(
        [sys.executable, "-c", USER, "jobs.pt"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_every_task_runs_without_the_package(tmp_path):
    assert run_as_user(tmp_path, list(TASKS), "cpu") == ["portable"] * len(TASKS)


@pytest.mark.slow
def test_exported_kernels_build_and_share_a_process(tmp_path):
    names = ["batch_norm", "gemm_scale_bn", "batch_norm"]
    where = ("cuda",) if HAS_GPU else ("cpu", tuple(emulator_target()))
    assert run_as_user(tmp_path, names, *where) == ["loaded"] * 3


@pytest.mark.parametrize("name", TASKS)
def test_text_suits_kernelbench(name):
    text = export_task(name)
    code = re.sub(r"(#|//).*", "", text)
    assert not re.search(
        r"\b(pass\b|try\s*:|except\s+\w|except\s*:|threading|__future__)|(?<!torch\.)__file__", code
    )
    assert "__global__" in code and "cpp_extension" in code
    assert not re.search(r"^\s*(from|import) fusedbn", text, re.MULTILINE)


@pytest.mark.parametrize("name", TASKS)
def test_cpp_is_the_packages_own_and_complete(name):
    context = {}
    exec(export_task(name), context)
    assert context["NAMESPACE"].startswith(f"fusedbn_{name}_")
    for path, text in context["SOURCES"].items():
        assert text == "\n" + read_sources()[path]
        assert set(re.findall(r'#include "(.+)"', text)) <= {*context["SOURCES"], "emulated_primitives.h"}
