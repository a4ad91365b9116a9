"""Runs exported files in a process that cannot import fusedbn."""

import os
import re
import subprocess
import sys

import torch

from fusedbn._bench.suites.case import Data

# As KernelBench does it: the file's text, in the namespace that the reference was run in.
USER = """
import sys, torch
sys.modules["fusedbn"] = None
jobs, device, emulator = torch.load(sys.argv[1], weights_only=False)
for reference, exported, arguments, drawn, differentiable in jobs:
    context, found = {}, []
    exec(reference, context)
    exec(exported, context)
    if emulator:
        context["Backend"].on_cpu, context["Backend"].target = True, context["Target"](*emulator)
    for name, dtype in (("Model", torch.float64), ("ModelNew", torch.float32)):
        torch.manual_seed(0)
        model = context[name](*arguments).to(device, dtype)
        inputs = [x.to(device, dtype).detach().requires_grad_(differentiable) for x in drawn]
        outputs = model(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        if differentiable:
            outputs += torch.autograd.grad(outputs[0], inputs, torch.randn(outputs[0].shape).to(outputs[0]))
        found.append([tensor.double() for tensor in (*outputs, *model.buffers())])
    for exact, actual in zip(*found, strict=True):
        assert (actual - exact).abs().max() <= 1e-5 * exact.abs().max(), exported[:100]
    print("loaded" if context.get("_registered") else "portable")
"""


def job_of(case, reference, exported):
    return reference, exported, case.task.init_inputs(case), case.inputs(Data.VARIED), case.differentiable


def run_as_user(folder, jobs, device="cpu", emulator=None):
    """Says for each job whether kernels were loaded. FUSEDBN_EXPORT_PYTHON picks another torch to run on."""
    torch.save((jobs, device, emulator), folder / "jobs.pt")
    python = os.environ.get("FUSEDBN_EXPORT_PYTHON", sys.executable)
    result = subprocess.run([python, "-c", USER, "jobs.pt"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def assert_suits_kernelbench(text):
    code = re.sub(r"(#|//).*", "", text)
    assert not re.search(
        r"\b(pass\b|try\s*:|except\s+\w|except\s*:|threading|__future__)|(?<!torch\.)__file__", code
    )
    assert "__global__" in code and "cpp_extension" in code
    assert not re.search(r"^\s*(from|import) fusedbn", text, re.MULTILINE)
