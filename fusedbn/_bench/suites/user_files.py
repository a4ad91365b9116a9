"""Loads a user's Python file as a module."""

import codecs
import functools
import hashlib
import importlib.machinery
import importlib.util
import linecache
import random
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

_BATCH_SIZE = re.compile(r"^batch_size *= *([^#;=\n]*[^#;=\s])(?= *(#|;|$))", re.MULTILINE)
_folders: list[str] = []  # of the files that this process has run


class Batch(NamedTuple):
    """Bounds for a problem's `batch_size`."""

    most: int
    least: int = 1


def load_file(path: Path, *required: str, batch: Batch | None = None) -> ModuleType:
    """Runs the file, once per process, and checks that it defines the `required` names."""
    module = _execute(path.resolve(), batch)
    missing = [name for name in required if not hasattr(module, name)]
    if missing:
        raise ImportError(f"{path.name} does not define {' or '.join(missing)}")
    return module


def read_file(path: Path, batch: Batch | None = None) -> str:
    """The file's text. With `batch`, its `batch_size` keeps to those bounds; every line keeps its number."""
    text = _decode(path.read_bytes())
    if batch is None:
        return text
    if not _BATCH_SIZE.search(text):
        raise ImportError(f"{path.name} has no line `batch_size = ...`, so its batch cannot be shrunk")
    return _BATCH_SIZE.sub(rf"batch_size = min({batch.most}, max({batch.least}, \1))", text)


def seed_everything(seed: int) -> None:
    """So that two processes which run the same code draw the same numbers."""
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _decode(raw: bytes) -> str:
    """Windows editors and shells also write UTF-16 and code page 1252."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16").replace("\r\n", "\n")
    try:
        return importlib.util.decode_source(raw)
    except (SyntaxError, UnicodeDecodeError):
        return raw.decode("cp1252", errors="replace").replace("\r\n", "\n")


@functools.cache
def _execute(path: Path, batch: Batch | None) -> ModuleType:
    text = read_file(path, batch)
    # The same name in every process, so that instances of its classes can be pickled between them.
    module = ModuleType(f"fusedbn_user_{hashlib.sha256(repr((path, batch)).encode()).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _import_from(str(path.parent))
    # Triton reads its kernels' source through linecache, which would decode the file by itself.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    seed_everything(0)
    try:
        with torch.set_grad_enabled(
            torch.is_grad_enabled()
        ):  # the harness decides this, whatever the file says
            exec(compile(text, str(path), "exec"), module.__dict__)
    except SystemExit as error:
        raise ImportError(f"{path.name} calls sys.exit({error.code!r}) when it is imported") from error
    return module


def _import_from(folder: str) -> None:
    """Lets a file import the modules beside it, even if an earlier file had others of the same names.

    Installed packages go first: a candidate named triton.py must not be what PyTorch imports.
    """
    installed = [entry for entry in sys.path if _holds_installed_packages(entry)]
    sys.path[:] = [*installed, folder, *(entry for entry in sys.path if entry not in (*installed, folder))]
    importlib.invalidate_caches()
    for top in {name.partition(".")[0] for name in sys.modules}:
        own = importlib.machinery.PathFinder.find_spec(top, [folder])
        if own and any(_comes_from(top, earlier) for earlier in _folders if earlier != folder):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
    _folders.append(folder)


def _holds_installed_packages(entry: str) -> bool:
    path = Path(entry)
    return path.name in ("site-packages", "dist-packages") or path.is_relative_to(
        Path(random.__file__).parent
    )


def _comes_from(top: str, folder: str) -> bool:
    spec = getattr(sys.modules.get(top), "__spec__", None)
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return top != "fusedbn" and any(str(Path(place).parent) == folder for place in places)
