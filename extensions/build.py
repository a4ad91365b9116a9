"""Finds an extension in the cache, or builds it there."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fusedbn.extensions.cache import Build, builds_of, cache_root, digest_of, is_writable, locked, unwritable
from fusedbn.extensions.catalogue import CORE, EXTENSIONS, NEEDS_NVCC, VARIANTS
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.sources import NAMESPACE, NAMESPACE_TELLS_SOURCES, read_sources
from fusedbn.extensions.targets import HOPPER, WGMMA_TESTED, Target, matrix_instructions, present_gpus
from fusedbn.extensions.toolchain import (
    Toolchain,
    driver_takes_ptx_of,
    error_lines,
    find_ninja,
    find_toolchains,
    known_architectures,
    no_toolchain,
    trial_objection,
    version_objection,
)

__all__ = ["Target", "build_extensions", "choose_build", "compiled_sources", "extensions_for", "present_gpus"]

# Is told how many steps are done, and how many there are.
Progress = Callable[[int, int], None]

_FLAGS = {
    "all": ["-std=c++20", "-Icsrc", f"-Dfusedbn={NAMESPACE}"],
    "host": ["-O2", "-fPIC", "-DNDEBUG"],  # as PyTorch is built: its headers' classes depend on it
    "nvcc": ["-O3", "-Xcompiler=-fPIC", "--expt-relaxed-constexpr"],  # kernels call the planners' constexpr
    "emulated": ["-x", "c++", "-O1", "-fPIC", "-ffp-contract=off"],
    "link": ["-ldl", "-lc10", "-ltorch_cpu", "-Wl,-rpath,$ORIGIN", "-Wl,--no-undefined"],
}


def extensions_for(target: Target) -> list[str]:
    return [name for name in EXTENSIONS if target.architectures or name not in NEEDS_NVCC]


def compiled_sources(names: Sequence[str]) -> list[str]:
    """The files that are handed to a compiler to build these extensions for a GPU."""
    return [*CORE, *(path for name in names for path in EXTENSIONS[name])]


def recipe_of(target: Target) -> str:
    """It holds no path, so that a cache can be moved to another machine."""
    sources = () if NAMESPACE_TELLS_SOURCES else (read_sources(), CORE, EXTENSIONS, VARIANTS)
    flags = _FLAGS, WGMMA_TESTED, target.flags, target.nvcc_flags, bool(target.architectures)
    pytorch = torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    return digest_of((sources, flags, pytorch, torch.version.cuda, platform.machine()))


def _candidates(target: Target, gpus: Sequence[int]) -> list[tuple[Toolchain, Target]]:
    """Each toolchain with what it would build. Those that know every wanted architecture come first."""
    exact: list[tuple[Toolchain, Target]] = []
    nearest: list[tuple[Toolchain, Target]] = []
    for toolchain in find_toolchains(with_cuda=bool(target.architectures)):
        wanted = known = target
        if toolkit := toolchain.toolkit:
            ptx_runs = not gpus or driver_takes_ptx_of(toolkit.version)
            wanted = target if ptx_runs else target.without_ptx_on(gpus)
            known = wanted.nearest_among(known_architectures(toolkit), ptx_runs)
        (exact if known == wanted else nearest).append((toolchain, known))
    return exact + nearest


def _runs_on(build: Build, gpus: Sequence[int]) -> bool:
    code = build.target if driver_takes_ptx_of(build.cuda) else build.target._replace(ptx=())
    return all(map(code.code_for, gpus))


def choose_build(
    names: Sequence[str], target: Target, gpus: Sequence[int] = ()
) -> tuple[Build, Toolchain | None]:
    """The build that holds these extensions, or else the one to make and the compilers to make it with.

    The first compilers that work decide. Where nothing can be built, another compiler's build serves, and
    failing that any build that runs on `gpus`.
    """
    recipe = recipe_of(target)
    finished = [build for build in builds_of(recipe) if build.has(names) and _runs_on(build, gpus)]
    objections = {}
    for toolchain, possible in _candidates(target, gpus):
        toolkit = toolchain.toolkit
        wanted = Build(
            recipe, possible, digest_of(toolchain.identity), toolkit.version[:2] if toolkit else ()
        )
        same = [it for it in finished if it.compilers == wanted.compilers and it.target.includes(possible)]
        if toolkit and (objection := version_objection(toolkit)):
            objections[toolkit] = objection
        elif same:
            return same[0], None
        elif not is_writable(wanted.folder):
            continue
        elif toolkit and (objection := trial_objection(toolchain, max(possible.architectures))):
            objections[toolkit] = objection
        else:
            return wanted, toolchain
    suitable = [build for build in finished if build.target.includes(target)] or (finished if gpus else [])
    if suitable:
        return max(suitable, key=lambda it: [it.target.code_for(gpu) or 0 for gpu in gpus]), None
    raise no_toolchain(objections) if is_writable(cache_root()) else unwritable(cache_root())


def build_extensions(
    names: Sequence[str], target: Target, gpus: Sequence[int] = (), progress: Progress | None = None
) -> list[Path]:
    """The libraries of these extensions, built if they are not yet."""
    build, toolchain = choose_build(names, target, gpus)
    if "conv1x1" in names and _lacks_wgmma(build):
        first, last, own = (".".join(map(str, version)) for version in (*WGMMA_TESTED, build.cuda))
        warnings.warn(
            f"fusedbn's 1x1 convolutions use mma.sync on Hopper, since the faster wgmma is tested with CUDA "
            f"{first} to {last}, and not with {own}. Set CUDA_HOME to one of those, or upgrade fusedbn.",
            RuntimeWarning,
            stacklevel=1,
        )
    if toolchain is not None:
        if progress is None and sys.stderr is not None and sys.stderr.isatty():
            print(f"fusedbn: building {', '.join(names)} (once; up to a few minutes)", file=sys.stderr)
        with locked(build.folder):
            if not build.has(names):  # another process may have held the lock
                _write_inputs(build, toolchain)
                _run_ninja(build.folder, build.libraries(names), progress)
    return build.libraries(names)


def _lacks_wgmma(build: Build) -> bool:
    return HOPPER in build.target.architectures and matrix_instructions(HOPPER, build.cuda) != "wgmma"


def architecture_flags(target: Target) -> list[str]:
    # Hopper's tensor-core instructions need the "a" target, whose code runs on no later GPU.
    codes = ["90a" if number == HOPPER else str(number) for number in target.architectures]
    machine_code = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    return machine_code + [f"-gencode=arch=compute_{number},code=compute_{number}" for number in target.ptx]


def _words(words: Sequence[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _rule(name: str, command: str) -> str:
    # A file that exists is whole, even if the compilers of a killed build are still writing their own.
    return f"rule {name}\n  command = {command} -o $out.$$$$ && mv $out.$$$$ $out\n  description = $out"


def _ninja_rules(build: Build, toolchain: Toolchain) -> list[str]:
    from torch.utils import cpp_extension  # slow to import, and only a build needs it

    target, cxx, toolkit = build.target, toolchain.host_command, toolchain.toolkit
    shared = [*_FLAGS["all"], *target.flags]
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    headers = [f"-isystem{path}" for path in cpp_extension.include_paths()]
    link = [f"-L{cpp_extension.library_paths()[0]}", *_FLAGS["link"]]
    kernel_compiler = [*cxx, *_FLAGS["emulated"]]
    if toolkit:
        kernel_compiler = [*toolchain.nvcc_command, *_FLAGS["nvcc"], *target.nvcc_flags]
        kernel_compiler += architecture_flags(target) + ["-DFUSEDBN_WITHOUT_WGMMA"] * _lacks_wgmma(build)
        link.append(toolkit.runtime.name)
    return [
        _rule("cpp", f"{_words([*cxx, *_FLAGS['host'], abi, *shared, *headers])} -c $in"),
        _rule("cu", f"{_words([*kernel_compiler, *shared])} $unit -c $in"),
        _rule("link", f"{_words(cxx)} -shared $in {_words(link)} -Wl,-soname,$out"),
    ]


def _ninja_file(build: Build, toolchain: Toolchain) -> str:
    core = f"{NAMESPACE}_core"
    libraries = {core: CORE} | {name: EXTENSIONS[name] for name in extensions_for(build.target)}
    lines = _ninja_rules(build, toolchain)
    for name, paths in libraries.items():
        inputs = [] if name == core else [f"{core}.so"]
        for path in paths:
            for index, macros in enumerate(VARIANTS.get(path, [""])):
                inputs.insert(0, f"{path}.{index}.o")
                lines.append(f"build {inputs[0]}: {path.rpartition('.')[2]} csrc/{path}\n  unit = {macros}")
        lines.append(f"build {name}.so: link {' '.join(inputs)}")
    return "\n".join(lines) + "\n"


def _write_inputs(build: Build, toolchain: Toolchain) -> None:
    folder = build.folder
    for path, text in read_sources().items():
        copy = folder / "csrc" / path
        if not copy.is_file() or copy.read_text("utf-8") != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, "utf-8")
    # With the CUDA runtime beside them, the libraries need no toolkit to load.
    if toolchain.toolkit and not (runtime := folder / toolchain.toolkit.runtime.name).is_file():
        os.replace(shutil.copyfile(toolchain.toolkit.runtime, folder / "runtime.part"), runtime)
    (folder / "build.ninja").write_text(_ninja_file(build, toolchain), "utf-8")


def _run_ninja(folder: Path, libraries: Sequence[Path], progress: Progress | None) -> None:
    program = find_ninja()
    if program is None:
        raise BuildError("ninja was not found; run `pip install ninja`")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not jobs.isdecimal():
        raise BuildError(f"MAX_JOBS must be a whole number, got {jobs!r}")
    log = folder / "build.log"
    with (
        open(log, "wb", buffering=0) as output,
        subprocess.Popen(
            [program, "-j", jobs, *(library.name for library in libraries)],
            cwd=folder,
            env={**os.environ, "NINJA_STATUS": "[%f/%t] "},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as ninja,
    ):
        for line in ninja.stdout or ():
            output.write(line)
            if progress and (steps := re.match(rb"\[(\d+)/(\d+)\] ", line)):
                progress(int(steps[1]), int(steps[2]))
    if ninja.returncode != 0:
        text = log.read_text("utf-8", "replace")
        cause = "; a compiler was killed, perhaps for want of memory: lower MAX_JOBS" * ("Killed" in text)
        summary = f"the build failed{cause}. The whole output is in {log}"
        raise BuildError("\n".join([summary, *error_lines(text)[:8]]))
