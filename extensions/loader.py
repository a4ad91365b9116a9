"""Loads an extension into this process, once."""

import os

import torch

from fusedbn.extensions.build import Target, build_extensions, library_path, present_gpus
from fusedbn.extensions.fakes import register_fakes
from fusedbn.extensions.fallback import attempt_load
from fusedbn.extensions.higher_order import register_differentiable_backward
from fusedbn.extensions.sources import NAMESPACE
from fusedbn.extensions.tracing import is_exporting

OPS = getattr(torch.ops, NAMESPACE)


class Backend:
    """Where the kernels run. The tests put an emulator here, which serves CPU tensors."""

    on_cpu = False
    target: Target | None = None


_outcomes: dict[str, bool] = {}
# Kept with the operators and not in this module, since an exported file may be run twice in one process.
_registered: dict[str, object] = vars(OPS).setdefault("_fusedbn_registered", {})


def load_extension(name: str) -> None:
    if name in _registered:
        return
    target = Backend.target or present_gpus()
    (library,) = build_extensions([name], target)
    torch.ops.load_library(str(library))
    if not _registered:
        register_fakes("core")
        _registered["core"] = register_differentiable_backward()  # it lasts as long as this object
    register_fakes(name)
    if name == "gemm_scale_bn" and target.architectures:
        register_fakes("split_gemm")
    _registered[name] = library


def is_built(name: str) -> bool:
    return library_path(name, Backend.target or present_gpus()).is_file()


def available(name: str) -> bool:
    """Whether the operators of this extension can be called. The first call builds and loads it."""
    outcome = _outcomes.get(name)
    if outcome is None:
        strict = os.environ.get("FUSEDBN_STRICT", "0") not in ("", "0")
        outcome = _outcomes[name] = attempt_load(load_extension, name, strict)
    return outcome


# What torch.compiler.assume_constant_result does, without the second that importing the compiler takes:
# torch.compile calls this function instead of tracing the build.
available._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kernels_serve(input: torch.Tensor, extension: str) -> bool:
    """False where ATen operations must serve: no kernels, no data, or a transform that sees only those."""
    return (
        (input.is_cpu if Backend.on_cpu else input.is_cuda)
        and input.numel() != 0
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not is_exporting()
        and available(extension)
    )
