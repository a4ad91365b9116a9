"""`fusedbn-build`."""

import sys

import pytest
import torch

from fusedbn._build_command import main
from fusedbn.extensions import loader


def test_it_builds_with_no_gpu_what_a_gpu_then_finds(machine, capsys):
    home = machine.toolkit("13.0.88")
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", "8.6;9.0")
    assert main([]) == 0
    output = capsys.readouterr()
    assert "Building for 8.6;9.0" in output.out and output.err.split() == [f"[{n}/4]" for n in (1, 2, 3, 4)]
    assert "code=sm_86" in (home / "calls").read_text()
    assert main([]) == 0 and "Already built" in capsys.readouterr().out

    machine.patch.delenv("TORCH_CUDA_ARCH_LIST")
    machine.patch.setattr(loader.Backend, "target", None)
    machine.lose_compilers()
    for gpu, served in ((86, True), (89, True), (90, True), (80, False), (100, False)):
        machine.has(gpu)
        assert loader.is_built("top") == served


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "name those to build for"),
        ("8.6;sm_90", "holds 'sm_90'"),
        ("7.0", "7.5 or later"),
        ("8.6", "nvcc"),
    ],
)
def test_it_says_why_it_cannot_build(machine, capsys, text, cause):
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", text)
    assert main([]) == 1
    assert cause in capsys.readouterr().err and not machine.cache.exists()


def test_info_builds_nothing_and_reports_every_compiler(machine, capsys):
    machine.has(61, 90)
    broken, working = machine.toolkit("13.0.88", "fatal : out of order"), machine.toolkit("13.1.80")
    assert main(["--info"]) == 0 and not machine.cache.exists()
    report = capsys.readouterr().out
    for finding in (
        torch.__version__,
        "compute capability 6.1",
        f"{broken}/bin/nvcc (CUDA 13.0.88): fatal : out of order",
        f"{working}/bin/nvcc (CUDA 13.1.80): works",
        f"{machine.cache} (writable)",
    ):
        assert finding in report
    assert main([]) == 0 and main(["--info"]) == 0
    assert "9.0: top" in capsys.readouterr().out


def test_info_works_where_nothing_else_does(machine, capsys):
    machine.lose_compilers()
    machine.patch.setattr(sys, "platform", "darwin")
    assert main(["--info"]) == 0
    assert "Linux only" in capsys.readouterr().out
