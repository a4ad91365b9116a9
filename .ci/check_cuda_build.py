"""Runs fusedbn-build with no GPU, fails on register spills and on ptxas's fault with wgmma, and loads the
result with no compiler.

An architecture takes minutes, so the units of a file are compiled for sm_80 and for sm_90 in turn.
With --all, each is compiled for both.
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


def architectures_of(path: str, macros: str) -> tuple[int, ...]:
    """Every element type, direction and depth meets both sm_80 and sm_90."""
    scalar, _, rest = macros.removeprefix("-DFUSEDBN_SCALAR=").partition(" ")
    if path not in VARIANTS:
        return (75, 80, 90)
    kinds = list(dict.fromkeys(other.partition(" ")[2] for other in VARIANTS[path]))
    in_turn = (80,) if (kinds.index(rest) + (scalar in ("Half", "double"))) % 2 else (90,)
    consumer = (86,) if scalar == "float" else ()  # which sums it in pairs of floats
    return ((80, 90) if "--all" in sys.argv else in_turn) + consumer


def spread_units_over_architectures() -> None:
    units = {
        path: [
            " ".join([macros, *build.architecture_flags(Target(architectures_of(path, macros)))])
            for macros in VARIANTS.get(path, [""])
        ]
        for path in build.compiled_sources(list(EXTENSIONS))
        if path.endswith(".cu")
    }
    VARIANTS.update(units)
    build.architecture_flags = lambda target: []


def main() -> None:
    spread_units_over_architectures()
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
    wgmma_fault.check(sorted((libraries[0].parent / "fusions/conv1x1").glob("launch.cu.*.o")), tools)
    print(f"{len(spills)} kernels compiled without spills; {len(libraries)} extensions loaded")


if __name__ == "__main__":
    main()
