"""Loads an extension's operators into this process."""

import torch

from fusedbn.extensions.build import Target, build_extensions, library_path, present_gpus
from fusedbn.extensions.sources import NAMESPACE

OPS = getattr(torch.ops, NAMESPACE)


class Backend:
    """Where the kernels run. The tests put an emulator here, which serves CPU tensors."""

    on_cpu = False
    target: Target | None = None


def load_extension(name: str) -> None:
    """Builds the extension if the cache lacks it. Loading it again does nothing."""
    (library,) = build_extensions([name], Backend.target or present_gpus())
    torch.ops.load_library(str(library))


def is_built(name: str) -> bool:
    return library_path(name, Backend.target or present_gpus()).is_file()
