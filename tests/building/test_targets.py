"""What is built for which GPUs, and what happens on machines that the kernels do not support."""

import runpy
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import fusedbn
from fusedbn._ops import dispatch
from fusedbn.extensions import build, fallback
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.targets import Target, listed_target, present_gpus
from tests.building.test_cache import start


@pytest.mark.parametrize(
    ("text", "architectures", "ptx"),
    [
        ("8.6", (86,), ()),
        ("9.0a;8.0 12.0+PTX", (80, 90, 120), (120,)),
        ("6.1;7.0+PTX;7.5+PTX", (75,), ()),
        ("Volta;Ampere", (80, 86), (86,)),
        ("native", (), ()),
    ],
)
def test_the_list_is_read_as_pytorch_reads_it(monkeypatch, text, architectures, ptx):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    assert listed_target() == (Target(architectures, ptx=ptx), [])


@pytest.mark.parametrize(
    ("text", "gpus", "architectures", "ptx"),
    [
        ("", (90, 61, 86, 90), (86, 90), ()),
        ("7.5 8.0 8.6 9.0 12.0+PTX", (89,), (86,), ()),
        ("8.0+PTX", (90,), (80,), (80,)),
        ("9.0+PTX", (90,), (90,), ()),
        ("8.6", (80, 90), (80, 90), ()),
        ("7.5+PTX", (80,), (80,), ()),
        ("nonsense", (90,), (90,), ()),
    ],
)
def test_a_first_call_builds_only_what_its_gpus_run(machine, text, gpus, architectures, ptx):
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", text)
    machine.has(*gpus)
    assert present_gpus() == Target(architectures, ptx=ptx)


def test_hopper_gets_its_own_instructions_and_its_ptx_does_not():
    assert build.architecture_flags(Target((90,), ptx=(90,))) == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


UNSUPPORTED = {
    "capability 7.0": lambda machine: machine.has(70, 90),
    "ROCm": lambda machine: machine.patch.setattr(torch.version, "hip", "7.1"),
    "win32": lambda machine: machine.patch.setattr(sys, "platform", "win32"),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_an_unsupported_gpu_takes_the_portable_path_with_one_warning(machine, cause):
    def serves(index):
        device = torch.device("cuda", index)
        tensor = SimpleNamespace(is_cuda=True, device=device, numel=lambda: 1)
        return dispatch.kernels_serve(tensor, lambda: True)

    machine.patch.setattr(dispatch, "is_foreign", lambda _: False)
    machine.patch.setattr(dispatch, "OUTCOMES", {})
    machine.patch.setattr(fallback, "_warned", set())
    machine.has(90, 90)
    UNSUPPORTED[cause](machine)
    with pytest.raises(BuildError, match=cause):
        serves(0)
    machine.patch.delenv("FUSEDBN_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [serves(0), serves(0), serves(1)] == [False, False, cause == "capability 7.0"]
    assert [cause in str(warning.message) for warning in caught] == [True]


FALL_BACK = """
import os, sys, warnings, torch
sys.modules["fcntl"] = None  # as on Windows
import fusedbn
from fusedbn.extensions import build, loader
assert not os.listdir(os.environ["FUSEDBN_CACHE"]), "importing built something"
loader.Backend.on_cpu, loader.Backend.target = True, build.Target(())
x = torch.randn(8, 3)
try:
    fusedbn.BatchNorm1d(3)(x)
except RuntimeError as error:
    print("strict:", error)
del os.environ["FUSEDBN_STRICT"]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(fusedbn.BatchNorm1d(3)(x), torch.nn.BatchNorm1d(3)(x))
        fusedbn.BatchRenorm1d(3)(x)
print("warnings:", sum("install g++" in str(warning.message) for warning in caught))
"""


def test_without_a_compiler_strict_raises_and_otherwise_one_warning(tmp_path):
    output = start(FALL_BACK, FUSEDBN_CACHE=tmp_path, CXX="no-such-compiler").communicate()[0]
    assert "strict: fusedbn cannot use its CUDA kernels: no C++ compiler" in output
    assert "warnings: 1" in output


def test_an_old_torch_is_refused_at_import(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ImportError, match=r"needs torch 2\.10 or later, and this is 2\.9\.1"):
        runpy.run_path(fusedbn.__file__)
