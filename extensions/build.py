"""Builds an extension on first use, in a cache folder named after everything that went into it."""

import contextlib
import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fusedbn.extensions.catalogue import CORE, EXTENSIONS, NEEDS_NVCC, VARIANTS
from fusedbn.extensions.sources import NAMESPACE, read_sources
from fusedbn.extensions.toolchain import BuildError, find_cuda, find_cxx, find_ninja


class Target(NamedTuple):
    """What to build for. With no architectures, the C++ compiler builds the kernels with `flags`."""

    architectures: tuple[int, ...]
    flags: tuple[str, ...] = ()  # for every compiler
    nvcc_flags: tuple[str, ...] = ()


def present_gpus() -> Target:
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    return Target(tuple(sorted(10 * major + minor for major, minor in capabilities)))


def _cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedbn")
    return Path(os.environ.get("FUSEDBN_CACHE") or default).absolute()


def library_path(name: str, target: Target) -> Path:
    recipe = (
        read_sources(),
        NAMESPACE,
        target,
        torch.__version__,
        torch.__file__,
        CORE,
        EXTENSIONS,
        VARIANTS,
    )
    return _cache_root() / hashlib.sha256(repr(recipe).encode()).hexdigest()[:16] / f"{name}.so"


def extensions_for(target: Target) -> list[str]:
    return [name for name in EXTENSIONS if target.architectures or name not in NEEDS_NVCC]


def compiled_sources(names: Sequence[str]) -> list[str]:
    """The files that are handed to a compiler to build these extensions for a GPU."""
    return [*CORE, *(path for name in names for path in EXTENSIONS[name])]


def _words(words: Sequence[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _ninja_rules(target: Target) -> list[str]:
    from torch.utils import cpp_extension  # slow to import, and only a build needs it

    cxx = find_cxx()
    shared = ["-std=c++20", "-Icsrc", f"-Dfusedbn={NAMESPACE}", *target.flags]
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    headers = [f"-isystem{path}" for path in cpp_extension.include_paths()]
    torch_libraries = cpp_extension.library_paths()[0]
    link = [
        f"-L{torch_libraries}",
        "-ldl",
        "-lc10",
        "-ltorch_cpu",
        "-Wl,-rpath,$ORIGIN",
        "-Wl,--no-undefined",
    ]
    kernel_compiler = [cxx, "-x", "c++", "-O1", "-fPIC", "-ffp-contract=off"]
    if target.architectures:
        nvcc, runtime = find_cuda()
        # Hopper's tensor-core instructions need the "a" target.
        codes = ["90a" if number == 90 else str(number) for number in target.architectures]
        kernel_compiler = [str(nvcc), "-ccbin", cxx, "-O3", "-Xcompiler=-fPIC", *target.nvcc_flags]
        kernel_compiler += ["--expt-relaxed-constexpr"]  # kernels and planners share constexpr functions
        kernel_compiler += [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
        link += [str(runtime), f"-Wl,-rpath,{runtime.parent}"]
    return [
        f"rule cpp\n  command = {_words([cxx, '-O2', '-fPIC', abi, *shared, *headers])} -c $in -o $out",
        f"rule cu\n  command = {_words([*kernel_compiler, *shared])} $unit -c $in -o $out",
        # The rename means that a library which exists is whole, even after a killed build.
        f"rule link\n  command = {_words([cxx])} -shared $in {_words(link)} -Wl,-soname,$out -o $out.part"
        " && mv $out.part $out",
    ]


def _ninja_file(target: Target) -> str:
    core = f"{NAMESPACE}_core"
    libraries = {core: CORE} | {name: EXTENSIONS[name] for name in extensions_for(target)}
    lines = _ninja_rules(target)
    for name, paths in libraries.items():
        inputs = [] if name == core else [f"{core}.so"]
        for path in paths:
            for index, macros in enumerate(VARIANTS.get(path, [""])):
                inputs.insert(0, f"{path}.{index}.o")
                lines.append(f"build {inputs[0]}: {path.rpartition('.')[2]} csrc/{path}\n  unit = {macros}")
        lines.append(f"build {name}.so: link {' '.join(inputs)}")
    return "\n".join(lines) + "\n"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise BuildError(f"cannot write to {folder}; set FUSEDBN_CACHE to a writable folder")
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # released by the system however its holders end
        yield lock.fileno()


def build_extensions(names: Sequence[str], target: Target) -> list[Path]:
    """The libraries of these extensions, built if they are not yet."""
    libraries = [library_path(name, target) for name in names]
    if all(library.is_file() for library in libraries):
        return libraries
    folder = libraries[0].parent
    with _locked(folder) as lock:
        for path, text in read_sources().items():
            copy = folder / "csrc" / path
            if not copy.is_file() or copy.read_text("utf-8") != text:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(text, "utf-8")
        (folder / "build.ninja").write_text(_ninja_file(target), "utf-8")
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        command = [find_ninja(), "-j", jobs, *(library.name for library in libraries)]
        if sys.stderr is not None and sys.stderr.isatty():
            print(f"fusedbn: building {', '.join(names)} (once; up to a few minutes)", file=sys.stderr)
        # ninja inherits the lock, so that one which outlives this process still keeps others out.
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, pass_fds=[lock])
        log = folder / "build.log"
        log.write_text(result.stdout + result.stderr, "utf-8")
    if result.returncode != 0:
        errors = [line for line in result.stdout.splitlines() if "error" in line.lower()]
        raise BuildError(
            f"the build failed; it needs g++ 10 or later and a CUDA toolkit that matches PyTorch's "
            f"(set CXX and CUDA_HOME). The whole output is in {log}\n" + "\n".join(errors[:8])
        )
    return libraries
