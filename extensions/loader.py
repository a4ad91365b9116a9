"""Loads an extension's operators into this process."""

import contextlib
from pathlib import Path

import torch

from fusedbn.extensions.build import build_extensions, choose_build
from fusedbn.extensions.errors import BuildError
from fusedbn.extensions.sources import NAMESPACE
from fusedbn.extensions.targets import Target, present_gpus, usable_gpus

OPS = getattr(torch.ops, NAMESPACE)

_loaded: dict[str, Path] = {}


class Backend:
    """Where the kernels run. The tests put an emulator here, which serves CPU tensors."""

    on_cpu = False
    target: Target | None = None


def _wanted() -> tuple[Target, list[int]]:
    return (Backend.target, []) if Backend.target else (present_gpus(), usable_gpus())


def load_extension(name: str) -> Path:
    """Builds the extension if the cache lacks it, and returns its library. Loading it again does nothing."""
    if name not in _loaded:
        (library,) = build_extensions([name], *_wanted())
        torch.ops.load_library(str(library))
        _loaded[name] = library
    return _loaded[name]


def is_built(name: str) -> bool:
    with contextlib.suppress(BuildError):
        return choose_build([name], *_wanted())[0].has([name])
    return False
