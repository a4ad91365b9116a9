"""Which toolkit is chosen, and what is said when none works."""

import ctypes
import subprocess

import pytest
import torch

from fusedbn.extensions import build, fallback, toolchain
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.targets import Target, present_gpus
from tests.building.test_cache import compiler, library

MIXED = "ptxas trial.ptx, line 9; fatal   : Unsupported .version 9.5; current version is 9.0"
GLIBC = (
    'mathcalls.h(206): error: exception specification is incompatible with that of previous function "rsqrt"'
)


def chosen_home():
    return build.choose_build(["top"], Target((90,)))[1].toolkit.home


def test_a_broken_toolkit_gives_way_to_the_next(machine):
    machine.toolkit("13.0.88", MIXED)
    assert machine.toolkit("13.1.80") == chosen_home()


def test_the_nearest_to_torch_comes_first_but_after_cuda_home(machine):
    machine.has(90, driver=(13, 0), torch_cuda="12.8")
    homes = []
    for version in ("13.0.88", "12.4.131", "12.8.93"):
        homes.append(machine.toolkit(version))
        assert chosen_home() == homes[-1]
    machine.patch.setenv("CUDA_HOME", str(homes[0]))
    assert chosen_home() == homes[0]
    machine.patch.setenv("CUDA_HOME", str(machine.folder))  # as in an image with the runtime alone
    assert chosen_home() == homes[-1]


def test_nvcc_is_not_run_through_a_link(machine):
    real, linked = (machine.toolkit("13.0.88") / "bin/nvcc" for _ in range(2))
    linked.unlink()
    linked.symlink_to(real)
    machine.homes.reverse()
    assert [toolkit.nvcc for toolkit in toolchain.find_toolkits()] == [real]


def test_a_toolkit_that_is_later_than_the_driver_is_refused(machine):
    machine.has(90, driver=(12, 4), torch_cuda="12.8")
    machine.patch.setenv("CUDA_HOME", str(machine.toolkit("13.0.88")))
    with pytest.raises(BuildError, match=r"(?s)driver supports only CUDA 12.*cuda-nvcc=12\.8") as error:
        chosen_home()
    assert "pip install" not in str(error.value)


def test_without_a_gpu_a_later_toolkit_than_torchs_must_be_asked_for(machine):
    machine.has(torch_cuda="12.8")
    home = machine.toolkit("13.0.88")
    with pytest.raises(BuildError, match="PyTorch is built for CUDA 12"):
        chosen_home()
    machine.patch.setenv("CUDA_HOME", str(home))
    assert chosen_home() == home


@pytest.mark.parametrize(
    ("version", "complaint", "cure"),
    [
        ("13.0.88", MIXED, "of different versions"),
        ("13.0.88", GLIBC, r"rsqrt.*need CUDA 13\.2"),
        (
            "12.4.131",
            "error: #error -- unsupported GNU version! gcc versions later than 13",
            "older compiler",
        ),
        ("11.8.89", "", "need CUDA 12 or later"),
    ],
)
def test_each_fault_is_named_with_its_cure(machine, version, complaint, cure):
    home = machine.toolkit(version, complaint)
    with pytest.raises(BuildError, match=rf"{home}/bin/nvcc \(CUDA {version}\): .*{cure}"):
        chosen_home()


def test_a_missing_toolkit_says_what_to_install(machine):
    machine.has(torch_cuda="13.2")
    machine.patch.setenv("CUDA_HOME", str(machine.folder))
    with pytest.raises(BuildError, match=r"(?s)CUDA_HOME=.*pip install 'cuda-toolkit\[.*\]==13\.2\.\*'"):
        chosen_home()


@pytest.mark.parametrize(
    ("own", "of_gxx", "order"),
    [
        (31, 30, ["g++", "cxx"]),  # as with conda's nvcc beside pip's torch
        (30, 30, ["cxx"]),
        (29, 30, ["cxx"]),
        (32, 31, ["cxx"]),
    ],
)
def test_a_compiler_that_is_later_than_the_loaded_library_gives_way(machine, own, of_gxx, order):
    def libstdcxx(latest):
        path = machine.folder / f"libstdc++.so.{latest}"
        path.write_text("".join(f"GLIBCXX_3.4.{number}\0" for number in range(latest + 1)))
        return str(path)

    def compiler_with(latest):
        return compiler(machine.folder, f"echo '{libstdcxx(latest)}'; exit")

    assert b"GLIBCXX_3.4.21" in toolchain._symbol_versions(toolchain._loaded_libstdcxx())
    machine.toolkit("13.0.88")
    compiler_with(of_gxx).rename(machine.folder / "g++")
    machine.patch.setenv("PATH", str(machine.folder))
    machine.patch.setenv("CXX", compiler_with(own).name)
    machine.patch.setattr(toolchain, "_loaded_libstdcxx", lambda: libstdcxx(30))
    found = [compilers.cxx for compilers in toolchain.find_toolchains(with_cuda=True)]
    assert found == [str(machine.folder / name) for name in order]


def test_a_library_that_needs_a_later_libstdcxx_says_so(tmp_path):
    (tmp_path / "versions").write_text("GLIBCXX_3.4.999 { later; };")
    for source, flags in (
        ("int later;", "-o later.so -Wl,-soname,libstdc++.so.6,--version-script=versions"),
        ("extern int later; int f() { return later; }", "-o user.so -x none later.so"),
    ):
        command = f"g++ -shared -fPIC -nostdlib -x c - {flags}".split()
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    with pytest.raises(BuildError, match=r"GLIBCXX_3\.4\.999.*set CXX.*LD_PRELOAD"):
        fallback.attempt_load(lambda: torch.ops.load_library(tmp_path / "user.so"), strict=True)


def test_cxx_may_hold_a_launcher_and_flags(machine):
    home, launcher = machine.toolkit("13.0.88"), machine.folder / "ccache"
    launcher.write_text(f"""#!/bin/sh\necho "$@" >> '{machine.folder}/launched'\nexec "$@"\n""")
    launcher.chmod(0o755)
    machine.patch.setenv("PATH", str(machine.folder), prepend=":")
    machine.patch.setenv("CXX", "ccache g++ -DCHOSEN=1")
    assert ctypes.CDLL(library()).answer() == 42
    assert "g++ -DCHOSEN=1 " in (machine.folder / "launched").read_text()
    assert "/g++ -Xcompiler=-DCHOSEN=1 " in (home / "calls").read_text(), "nvcc takes the compiler alone"
    machine.patch.setenv("CXX", "g++ -DCHOSEN=1")
    assert build.choose_build(["top"], Target((90,)))[1] is None, "a launcher changes no result"


def test_the_path_in_cxx_may_hold_a_space(machine):
    (folder := machine.folder / "my tools").mkdir()
    machine.patch.setenv("CXX", str(compiler(folder, "")))
    assert toolchain.find_cxx() == str(folder / "cxx")


def test_a_missing_launcher_is_named(machine):
    machine.patch.setenv("CXX", "no-such-launcher g++")
    with pytest.raises(BuildError, match="no-such-launcher"):
        library()


def chosen_target(machine, gpu):
    machine.has(gpu, driver=(13, 0))
    return build.choose_build(["top"], present_gpus(), [gpu])[0].target


@pytest.mark.parametrize(
    ("gpu", "target"), [(107, Target((103,))), (121, Target((120,))), (130, Target((120,), ptx=(120,)))]
)
def test_a_gpu_that_nvcc_does_not_know_gets_the_nearest_code_that_runs(machine, gpu, target):
    machine.toolkit("13.0.88")
    assert chosen_target(machine, gpu) == target
    library(present_gpus(), [gpu])
    assert build.choose_build(["top"], present_gpus(), [gpu])[1] is None


def test_a_toolkit_that_knows_the_gpu_comes_first(machine):
    machine.toolkit("13.0.88")
    machine.toolkit("13.4.92", known="90 107")
    assert chosen_target(machine, 107) == Target((107,))


@pytest.mark.parametrize(
    ("version", "target"), [("13.0.88", Target((80,), ptx=(80,))), ("13.2.86", Target((90,)))]
)
def test_ptx_that_the_driver_cannot_compile_gives_way_to_machine_code(machine, version, target):
    machine.toolkit(version)
    machine.patch.setenv("TORCH_CUDA_ARCH_LIST", "8.0+PTX")
    library(Target((80,), ptx=(80,)))  # as an image would hold it
    assert chosen_target(machine, 90) == target


def test_nor_is_such_ptx_taken_from_the_cache(machine):
    machine.toolkit("13.2.86")
    ptx, native = library(Target((80,), ptx=(80,))), library(Target((90,)))
    machine.lose_compilers()
    for driver, expected in (((13, 2), ptx), ((13, 0), native)):
        machine.has(90, driver=driver)
        assert library(Target((80,), ptx=(80,)), [90]) == expected
