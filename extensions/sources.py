"""The C++ sources and the namespace that they are compiled into. An exported file replaces this module."""

import functools
from pathlib import Path

NAMESPACE = "fusedbn"
# In exported files it does. They hold different parts of the sources, and can still share a build.
NAMESPACE_TELLS_SOURCES = False


@functools.cache
def read_sources() -> dict[str, str]:
    """The text of every source file, by its path under csrc/."""
    root = Path(__file__).resolve().parent / "csrc"
    paths = sorted(path for path in root.rglob("*") if path.suffix in (".h", ".cuh", ".cpp", ".cu"))
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}
