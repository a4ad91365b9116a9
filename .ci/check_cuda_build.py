"""Compiles every kernel for sm_80 and sm_90, fails on register spills, and loads the extensions.

The float32 layer kernels are compiled for sm_86 too: on consumer GPUs they sum in pairs of floats.
"""

import re
import sys

from fusedbn.extensions import loader
from fusedbn.extensions.build import Target, build_extensions
from fusedbn.extensions.catalogue import EXTENSIONS, VARIANTS


def main() -> None:
    VARIANTS["kernels/launch.cu"] = [
        flags + " -gencode=arch=compute_86,code=sm_86" * ("-DFUSEDBN_SCALAR=float" in flags.split())
        for flags in VARIANTS["kernels/launch.cu"]
    ]
    target = Target((80, 90), nvcc_flags=("-Xptxas=-v,--warn-on-spills,--warning-as-error",))
    libraries = build_extensions(list(EXTENSIONS), target)
    log = (libraries[0].parent / "build.log").read_text()
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    if not spills or any(spills):
        sys.exit(f"expected kernels without register spills, but the compiler reported {spills}")
    if "for 'sm_86'" not in log:
        sys.exit("no kernel was compiled for sm_86")
    loader.Backend.target = target
    for name in EXTENSIONS:
        loader.load_extension(name)
    print(f"{len(spills)} kernels compiled without spills; {len(libraries)} extensions loaded")


if __name__ == "__main__":
    main()
