"""Finds the compilers, and says how to get one that is missing."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded. The message gives the cause and the cure."""


class CudaToolkit(NamedTuple):
    nvcc: Path
    runtime: Path  # libcudart.so.N


def find_cxx() -> str:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None:
        raise BuildError("no C++ compiler was found; install g++ 10 or later, or set CXX")
    return compiler


def find_ninja() -> str:
    # Beside the interpreter too, for a virtual environment that is not activated.
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    ninja = shutil.which("ninja", path=places)
    if ninja is None:
        raise BuildError("ninja was not found; run `pip install ninja`")
    return ninja


def _toolkit_at(home: Path) -> CudaToolkit | None:
    folders = ("lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")
    runtimes = [path for folder in folders for path in sorted((home / folder).glob("libcudart.so.[0-9]*"))]
    nvcc = home / "bin" / "nvcc"
    return CudaToolkit(nvcc, runtimes[0]) if nvcc.is_file() and runtimes else None


def _homes_on_path() -> list[Path]:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        return []
    # It may be a wrapper script, so ask it where it lives.
    steps = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True).stderr
    return [
        *map(Path, re.findall(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)),
        Path(nvcc).resolve().parent.parent,
    ]


def find_cuda() -> CudaToolkit:
    """CUDA_HOME if it is set, else the compiler from PyPI, the one on PATH, or /usr/local/cuda."""
    chosen = os.environ.get("CUDA_HOME")
    homes = [Path(chosen)] if chosen else []
    if not chosen:
        homes += [Path(entry, "nvidia", "cu13").absolute() for entry in sys.path]
        homes += [*_homes_on_path(), Path("/usr/local/cuda")]
    for home in homes:
        if toolkit := _toolkit_at(home):
            return toolkit
    cause = f"CUDA_HOME={chosen} holds no bin/nvcc and libcudart" if chosen else "nvcc was not found"
    raise BuildError(
        f"{cause}; run `pip install 'cuda-toolkit[nvcc,cccl,cudart]==13.0.*'` with CUDA_HOME unset, "
        "or point CUDA_HOME at a CUDA toolkit"
    )
