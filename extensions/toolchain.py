"""Finds the compilers, tries them, and says how to get one that works."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from fusedbn.extensions.errors import BuildError

_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_TRIAL = """
#if __cplusplus < 202002L
#error the C++ compiler lacks C++20
#endif
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cmath>
#include <string>
__global__ void trial(float* x) { *x = sqrtf(*x); }
"""
# By what the compilers say of the trial.
_CURES = {
    "exception specification is incompatible": (
        "This CUDA is too old for this glibc: 2.42 and later need CUDA 13.2. To leave PyTorch's own CUDA as "
        "it is, run `pip install --target DIR 'cuda-toolkit[nvcc,cccl]>=13.2'` and set "
        "CUDA_HOME=DIR/nvidia/cu13"
    ),
    r"unsupported (GNU|clang) version": "Set CXX to an older compiler, or use a later toolkit",
    r"lacks C\+\+20": "Set CXX to g++ 10 or later",
    "Unsupported gpu architecture": "Use a toolkit that knows this architecture",
    r"Unsupported \.version|headers are incompatible|No such file|not found": (
        "Parts of this toolkit are missing, or are of different versions"
    ),
}


class CudaToolkit(NamedTuple):
    home: Path
    nvcc: Path
    runtime: Path  # libcudart.so.N
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.nvcc} (CUDA {'.'.join(map(str, self.version))})"


class Toolchain(NamedTuple):
    cxx: str
    toolkit: CudaToolkit | None
    identity: str  # changes with whatever changes the compilers' output, but not with where they lie
    launcher: tuple[str, ...] = ()  # what CXX puts before the compiler, such as ccache
    cxx_flags: tuple[str, ...] = ()  # and after it

    @property
    def host_command(self) -> list[str]:
        return [*self.launcher, self.cxx, *self.cxx_flags]

    @property
    def nvcc_command(self) -> list[str]:
        assert self.toolkit is not None
        return [
            str(self.toolkit.nvcc),
            "-ccbin",
            self.cxx,
            *(f"-Xcompiler={flag}" for flag in self.cxx_flags),
        ]


def _output_of(*command: str | Path) -> str:
    with contextlib.suppress(OSError):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        return result.stdout + result.stderr
    return ""


def _loaded_libstdcxx() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(rb"/.*/libstdc\+\+\.so.*", Path("/proc/self/maps").read_bytes()):
            return os.fsdecode(found[0])
    return ""


def _symbol_versions(library: str) -> set[bytes]:
    with contextlib.suppress(OSError):
        return set(re.findall(rb"GLIBCXX_[\d.]+", Path(library).read_bytes()))
    return set()


def _outruns_libstdcxx(cxx: str) -> bool:
    """Whether its C++ library is later than the one in this process, so that what it builds may not load."""
    own = _output_of(cxx, "-print-file-name=libstdc++.so").strip()
    return _symbol_versions(own) > _symbol_versions(_loaded_libstdcxx())


def _host_toolchain(command: str) -> Toolchain | None:
    """As make reads CXX: any launcher, the compiler, and any flags. None if a program is missing."""
    words = [command]
    if not shutil.which(command):  # A path may hold spaces.
        with contextlib.suppress(ValueError):
            words = shlex.split(command)
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    path = shutil.which(programs[-1]) if programs and shutil.which(programs[0]) else None
    if path is None:
        return None
    launcher, (name, *flags) = programs[:-1], words[len(programs) - 1 :]
    identity = f"{name} {flags}: {version_of(path)}"
    return Toolchain(os.path.abspath(path), None, identity, tuple(launcher), tuple(flags))


def _host_toolchains() -> list[Toolchain]:
    """In the order in which they are tried.

    conda's nvcc sets CXX to a g++ of its own, while pip's torch loads the system's older C++ library.
    """
    command = os.environ.get("CXX", "").strip() or "g++"
    hosts = [chosen := _host_toolchain(command)]
    if chosen and command != "g++" and _outruns_libstdcxx(chosen.cxx) and not _outruns_libstdcxx("g++"):
        hosts.insert(0, _host_toolchain("g++"))
    return list(filter(None, hosts))


def find_cxx() -> str | None:
    return next((host.cxx for host in _host_toolchains()), None)


def find_ninja() -> str | None:
    # Beside the interpreter too, for a virtual environment that is not activated.
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which("ninja", path=places)


def version_of(program: str) -> str:
    return _output_of(program, "--version").partition("\n")[0]


def _torch_cuda() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.version.cuda or "")))[:2]


def driver_cuda() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports, if there is a GPU."""
    number = ctypes.c_int()
    if torch.cuda.is_available():
        with contextlib.suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def driver_takes_ptx_of(cuda: tuple[int, ...]) -> bool:
    """A driver runs the machine code of a later minor version of CUDA, but cannot compile its PTX."""
    driver = driver_cuda()
    return driver is None or cuda[:2] <= driver


@functools.cache
def known_architectures(toolkit: CudaToolkit) -> frozenset[int]:
    listed = _output_of(toolkit.nvcc, "--list-gpu-code")
    return frozenset(map(int, re.findall(r"^sm_(\d+)$", listed, re.MULTILINE)))


def _toolkit_at(home: Path) -> CudaToolkit | None:
    nvcc = home / "bin" / "nvcc"
    if os.path.basename(real := os.path.realpath(nvcc)) == "nvcc":
        nvcc = Path(real)  # through a link, as conda makes one, it would not find its headers
    found = os.path.isfile(nvcc) and re.search(r"V(\d+)\.(\d+)\.(\d+)", _output_of(nvcc, "--version"))
    if not found:
        return None
    folders = ("lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")
    runtimes = [home / folder / f"libcudart.so.{found[1]}" for folder in folders]
    runtime = next(filter(os.path.isfile, runtimes), None)
    return CudaToolkit(home, nvcc, runtime, tuple(map(int, found.groups()))) if runtime else None


def _usual_homes() -> list[Path]:
    homes = [home for entry in sys.path for home in sorted(Path(entry, "nvidia").glob("cu[0-9]*"))]
    if nvcc := shutil.which("nvcc"):
        # It may be a wrapper script, so ask it where it lives.
        steps = _output_of(nvcc, "--dryrun", "-E", "x.cu")
        homes += map(Path, re.findall(r"^#\$ TOP=(.+)$", steps, re.MULTILINE))
        homes.append(Path(nvcc).resolve().parent.parent)
    return [*homes, Path(sys.prefix), *sorted(Path("/usr/local").glob("cuda*")), Path("/opt/cuda")]


def _chosen_home() -> Path | None:
    chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(chosen).resolve() if chosen else None


def find_toolkits() -> list[CudaToolkit]:
    """In the order in which they are tried: CUDA_HOME's, then those nearest to PyTorch's version."""
    chosen, wanted = _chosen_home(), _torch_cuda()
    homes = dict.fromkeys(home.resolve() for home in [chosen, *_usual_homes()] if home)
    toolkits: dict[Path, CudaToolkit] = {}
    for toolkit in filter(None, map(_toolkit_at, homes)):
        toolkits.setdefault(toolkit.nvcc, toolkit)
    return sorted(
        toolkits.values(),
        key=lambda it: (it.home != chosen, it.version[:1] != wanted[:1], it.version[:2] != wanted),
    )


def version_objection(toolkit: CudaToolkit) -> str | None:
    """The kernels bring their own CUDA runtime, so it is the driver that limits the version."""
    major, driver, wanted = toolkit.version[0], driver_cuda(), _torch_cuda()
    if major < 12:
        return "the kernels need CUDA 12 or later"
    if driver and major > driver[0]:
        return f"the driver supports only CUDA {driver[0]}"
    if not driver and wanted and major > wanted[0] and toolkit.home != _chosen_home():
        return (
            f"PyTorch is built for CUDA {wanted[0]}, so the driver may be too old for it. "
            "Name it in CUDA_HOME to use it all the same"
        )
    return None


def find_toolchains(with_cuda: bool) -> list[Toolchain]:
    hosts = _host_toolchains()
    if not with_cuda or not hosts:
        return hosts
    flags, toolkits = [os.environ.get(name, "") for name in _NVCC_VARIABLES], find_toolkits()
    return [
        host._replace(toolkit=toolkit, identity=f"{host.identity}; nvcc {toolkit.version} {flags}")
        for host in hosts
        for toolkit in toolkits
    ]


@functools.cache
def trial_objection(toolchain: Toolchain, architecture: int) -> str | None:
    """Why a small kernel does not compile, if it does not. It takes a second or two."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text(_TRIAL)
        flags = ["-std=c++20", f"-arch=sm_{architecture}", "-cubin"]
        made = Path(folder, "trial.cubin")
        output = _output_of(*toolchain.nvcc_command, *flags, Path(folder, "trial.cu"), "-o", made)
        if made.is_file():
            return None
    cause = [*error_lines(output), *output.splitlines(), "it cannot compile a small kernel"][0]
    cures = [cure for sign, cure in _CURES.items() if re.search(sign, output)]
    return ". ".join([cause.rstrip(". "), *cures[:1]])


def error_lines(output: str) -> list[str]:
    return [line.strip() for line in output.splitlines() if re.search(r"\b(error|fatal) *:", line, re.I)]


def no_toolchain(objections: dict[CudaToolkit, str]) -> BuildError:
    """Says what is wrong with each toolkit that was found, and how to get another."""
    if find_cxx() is None:
        named = f" as CXX={command!r}" if (command := os.environ.get("CXX")) else ""
        return BuildError(f"no C++ compiler was found{named}; install g++ 10 or later, or set CXX")
    lines = ["no CUDA compiler that was found works" if objections else "nvcc was not found"]
    chosen = _chosen_home()
    if chosen and not _toolkit_at(chosen):
        lines.append(f"- CUDA_HOME={chosen} holds no bin/nvcc and libcudart")
    lines += [f"- {toolkit}: {objection}" for toolkit, objection in objections.items()]
    major, minor = _torch_cuda() or (13, 0)
    if major >= 13:
        cure = f"run `pip install 'cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]=={major}.{minor}.*'`"
    else:  # PyPI's packages of CUDA 12 hold no nvcc
        cure = f"run `conda install -c conda-forge cuda-nvcc={major}.{minor}`"
    lines.append(f"To get one that suits this PyTorch, {cure}, or point CUDA_HOME at NVIDIA's toolkit.")
    return BuildError("\n".join(lines))
