"""Runs fusedbn-build with no GPU, fails on register spills and on two faults of ptxas, and loads the result
with no compiler.

An architecture takes minutes, so the units of a file are compiled for sm_80 and for sm_90 in turn. Where a
file has units for several sizes, each size is compiled for one 16-bit type, and only parsed for the other.
With --all, every unit is compiled for both architectures.
"""

import os
import re
import sys

import wgmma_fault

from fusedbn import _build_command
from fusedbn.extensions import build, loader, toolchain
from fusedbn.extensions.catalogue import EXTENSIONS, VARIANTS
from fusedbn.extensions.targets import Target

TARGET = Target((90,))  # in name only: each unit is given its own flags
# ptxas takes the predicate of this instruction for "the result equals the limit", which it is not.
_CLAMP_WITH_PREDICATE = re.compile(r"VIMNMX\S*\.RELU R\d+, P\d.*")


def architectures_of(path: str, macros: str) -> tuple[int, ...]:
    scalar, _, rest = macros.removeprefix("-DFUSEDBN_SCALAR=").partition(" ")
    if path not in VARIANTS:
        return (75, 80, 90)
    consumer = (86,) if scalar == "float" else ()  # which sums it in pairs of floats
    if "--all" in sys.argv:
        return (80, 90, *consumer)
    if path.startswith("fusions/"):  # Only the layer's kernel has loops over such pairs.
        consumer = ()
    kinds = list(dict.fromkeys(other.partition(" ")[2] for other in VARIANTS[path]))
    is_odd = kinds.index(rest) % 2 == 1
    if scalar in ("Half", "BFloat16") and len(kinds) > 1:
        return () if is_odd != (scalar == "Half") else (80,) if is_odd else (90,)
    return (80 if is_odd != (scalar in ("Half", "double")) else 90, *consumer)


def flags_for(architectures: tuple[int, ...]) -> list[str]:
    return (
        build.architecture_flags(Target(architectures))
        if architectures
        else ["-arch=sm_90a", "-fdevice-syntax-only"]
    )


def spread_units_over_architectures() -> list[str]:
    """Gives the object files that will hold code for Hopper."""
    units = {
        path: {macros: architectures_of(path, macros) for macros in VARIANTS.get(path, [""])}
        for path in build.compiled_sources(list(EXTENSIONS))
        if path.endswith(".cu")
    }
    VARIANTS.update(
        {path: [" ".join([macros, *flags_for(own[macros])]) for macros in own] for path, own in units.items()}
    )
    build.architecture_flags = lambda target: []
    return [
        f"{path}.{index}.o"
        for path, own in units.items()
        for index, found in enumerate(own.values())
        if 90 in found
    ]


def main() -> None:
    for_hopper = spread_units_over_architectures()
    # Quicker, and the tests build the same code optimised. nvcc's -O is for the host's code alone.
    build._FLAGS["host"] = ["-O0", "-fPIC"]
    build._FLAGS["nvcc"] = ["-O0" if flag == "-O3" else flag for flag in build._FLAGS["nvcc"]]
    os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
    os.environ["NVCC_APPEND_FLAGS"] = "-Xptxas=-v,--warn-on-spills,--warning-as-error"
    if _build_command.main([]) != 0:
        sys.exit(1)
    tools = toolchain.find_toolkits()[0].nvcc.parent
    os.environ.update(PATH="", CXX="")
    loader.Backend.target = TARGET
    libraries = [loader.load_extension(name) for name in EXTENSIONS]
    log = (libraries[0].parent / "build.log").read_text()
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    if not spills or any(spills):
        sys.exit(f"expected kernels without register spills, but the compiler reported {spills}")
    if missing := [code for code in ("75", "80", "86", "90a") if f"for 'sm_{code}'" not in log]:
        sys.exit(f"no kernel was compiled for {missing}")
    objects = [libraries[0].parent / name for name in for_hopper if name.startswith("fusions/")]
    listing = "".join(wgmma_fault.disassemble(compiled, tools) for compiled in objects)
    wgmma_fault.check(listing)
    if found := _CLAMP_WITH_PREDICATE.findall(listing):
        sys.exit(f"a clamped integer is compared with its limit, which ptxas gets wrong: {found}")
    print(f"{len(spills)} kernels compiled without spills; {len(libraries)} extensions loaded")


if __name__ == "__main__":
    main()
