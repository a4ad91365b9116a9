"""`fusedbn-build`: compiles the kernels ahead of time, or prints what a bug report needs."""

import argparse
import contextlib
import logging
import os
import platform
import sys
import time
from collections.abc import Iterator, Sequence

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import fusedbn
from fusedbn.extensions import build, cache, targets, toolchain
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.targets import Target

_VARIABLES = ("FUSEDBN_", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "NVCC_")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fusedbn-build",
        description="Compiles all of fusedbn's kernels into the cache: for the architectures in "
        "TORCH_CUDA_ARCH_LIST (such as '8.0;8.6;9.0'), or else for the GPUs present.",
        epilog="FUSEDBN_CACHE names the cache, CUDA_HOME and CXX the compilers, "
        "and MAX_JOBS how many run at once.",
    )
    parser.add_argument(
        "--info",
        action="store_true",
        help="build nothing; print the PyTorch, GPUs, compilers and builds found, and their instructions",
    )
    args = parser.parse_args(argv)
    # With no GPU it names a CUDA_HOME, which need not be the one in use.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: record.levelno > logging.WARNING)
    try:
        if args.info:
            for subject, finding in _findings():
                print(f"{subject:<13}{finding}")
        else:
            _build_everything()
    except (BuildError, OSError) as error:
        print(f"{parser.prog}: cannot build the kernels: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _target() -> Target:
    targets.check_platform()
    listed, unknown = targets.listed_target()
    if unknown:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST holds {unknown[0]!r}; its entries look like 8.6 or 9.0+PTX")
    if listed.architectures:
        return listed
    oldest = targets.dotted(targets.OLDEST)
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() not in ("", "native"):
        raise BuildError(f"TORCH_CUDA_ARCH_LIST holds no architecture of {oldest} or later")
    if not targets.usable_gpus():
        raise BuildError(
            f"there is no GPU of compute capability {oldest} or later; "
            "name those to build for, as in TORCH_CUDA_ARCH_LIST='8.0;9.0'"
        )
    return targets.present_gpus()


def _spelt(target: Target) -> str:
    return ";".join(targets.dotted(arch) + "+PTX" * (arch in target.ptx) for arch in target.architectures)


def _build_everything() -> None:
    target, start = _target(), time.monotonic()
    names = build.extensions_for(target)
    if torch.version.cuda is None:
        print("This PyTorch has no CUDA, and a build serves only the PyTorch that it was made with.")
    chosen, compilers = build.choose_build(names, target)
    if compilers is None:
        print(f"Already built for {_spelt(chosen.target)}, in {chosen.folder}")
        return
    print(f"Building for {_spelt(chosen.target)} with {compilers.toolkit} and {compilers.cxx}", flush=True)
    with _progress() as progress:
        build.build_extensions(names, target, progress=progress)
    print(f"Built in {time.monotonic() - start:.0f} s, in {chosen.folder}")


@contextlib.contextmanager
def _progress() -> Iterator[build.Progress]:
    """A bar on a terminal, and a line for each step in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: print(f"[{done}/{total}]", file=sys.stderr, flush=True)
        return
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _findings() -> Iterator[tuple[str, str]]:
    yield "fusedbn", f"{fusedbn.__version__} in {os.path.dirname(fusedbn.__file__)}"
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    backend = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'none'}"
    yield "torch", f"{torch.__version__}, {backend}"
    driver = toolchain.driver_cuda()
    yield "driver", f"CUDA {driver[0]}.{driver[1]}" if driver else "none"
    for index in range(torch.cuda.device_count()):
        capability = targets.dotted(targets.capability_of(index))
        yield f"cuda:{index}", f"{torch.cuda.get_device_name(index)}, compute capability {capability}"
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLES) or name in ("CXX", "MAX_JOBS"):
            yield "setting", f"{name}={value}"
    try:
        target = _target()
        yield "target", _spelt(target)
    except BuildError as error:
        target = Target((targets.OLDEST, targets.HOPPER))
        yield "target", f"none: {error}"
    yield from _compilers(target)
    root = cache.cache_root()
    yield "cache", f"{root} ({'writable' if cache.is_writable(root) else 'read-only'})"
    for found in cache.builds_of(build.recipe_of(target)):
        names = [name for name in build.extensions_for(target) if found.has([name])]
        yield "built", f"{_spelt(found.target)}: {', '.join(names) or 'nothing'} ({found.folder.name})"
        yield "", _instructions(found.target.architectures, found.cuda)


def _instructions(architectures: Sequence[int], cuda: tuple[int, ...]) -> str:
    used = {targets.dotted(sm): targets.matrix_instructions(sm, cuda) or "cuDNN" for sm in architectures}
    return "1x1 convolutions use " + ", ".join(f"{kind} on {sm}" for sm, kind in used.items())


def _compilers(target: Target) -> Iterator[tuple[str, str]]:
    for subject, program in (("C++", toolchain.find_cxx()), ("ninja", toolchain.find_ninja())):
        yield subject, f"{program}, {toolchain.version_of(program)}" if program else "none"
    paired = {found.toolkit: found for found in reversed(toolchain.find_toolchains(with_cuda=True))}
    toolkits = toolchain.find_toolkits()
    for toolkit in toolkits:
        possible = target.nearest_among(toolchain.known_architectures(toolkit), ptx_runs=True).architectures
        verdict = toolchain.version_objection(toolkit)
        if verdict is None and toolkit in paired:
            works = f"works; {_instructions(possible, toolkit.version)}"
            verdict = toolchain.trial_objection(paired[toolkit], max(possible)) or works
        yield "nvcc", f"{toolkit}: {verdict or 'not tried'}"
    if not toolkits:
        yield "nvcc", "none"


if __name__ == "__main__":
    raise SystemExit(main())
