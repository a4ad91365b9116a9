"""Compiles every kernel for sm_80 and sm_90, fails on register spills, and loads the extensions."""

import re
import sys

from fusedbn.extensions import loader
from fusedbn.extensions.build import EXTENSIONS, Target, build_extensions


def main() -> None:
    target = Target((80, 90), nvcc_flags=("-Xptxas=-v,--warn-on-spills,--warning-as-error",))
    libraries = build_extensions(list(EXTENSIONS), target)
    log = (libraries[0].parent / "build.log").read_text()
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
    if not spills or any(spills):
        sys.exit(f"expected kernels without register spills, but the compiler reported {spills}")
    loader.Backend.target = target
    for name in EXTENSIONS:
        loader.load_extension(name)
    print(f"{len(spills)} kernels compiled without spills; {len(libraries)} extensions loaded")


if __name__ == "__main__":
    main()
