"""Loads a user's Python file as a module."""

import codecs
import functools
import importlib.util
import linecache
import sys
import uuid
from pathlib import Path
from types import ModuleType

import torch


def load_file(path: Path, *required: str) -> ModuleType:
    """Runs the file, once per process, and checks that it defines the `required` names."""
    module = _execute(path.resolve(), _decode(path.read_bytes()))
    missing = [name for name in required if not hasattr(module, name)]
    if missing:
        raise ImportError(f"{path.name} does not define {' or '.join(missing)}")
    return module


def _decode(raw: bytes) -> str:
    """Windows editors and shells also write UTF-16 and code page 1252."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16").replace("\r\n", "\n")
    try:
        return importlib.util.decode_source(raw)
    except (SyntaxError, UnicodeDecodeError):
        return raw.decode("cp1252", errors="replace").replace("\r\n", "\n")


@functools.cache
def _execute(path: Path, text: str) -> ModuleType:
    module = ModuleType(f"fusedbn_user_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    # Triton reads its kernels' source through linecache, which would decode the file by itself.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    # The caller may be building a model on the GPU; the file's top level should not notice.
    with torch.device("cpu"), torch.random.fork_rng(devices=_devices_in_use()):
        exec(compile(text, str(path), "exec"), module.__dict__)
    return module


def _devices_in_use() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
