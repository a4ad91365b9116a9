"""Decides whether the CUDA kernels serve a call, and loads their extension at the first one."""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn import _torch
from fusedbn._ops.operands import Operands
from fusedbn.extensions.fallback import attempt_load
from fusedbn.extensions.loader import OPS, Backend, load_extension
from fusedbn.extensions.sources import NAMESPACE
from fusedbn.extensions.targets import check_gpu

Functions = Mapping[str, Callable[..., Any]]

OUTCOMES: dict[str | int, bool] = {}  # for each extension, and each GPU
FAKE_KERNELS: dict[str, Functions] = {}  # of each extension, built or not
# Kept with the operators and not in this module, since an exported file may be run twice in one process.
_registered: dict[str, torch.library.Library] = vars(OPS).setdefault("_fusedbn_registered", {})


def _attempt(subject: str | int, step: Callable[[], None]) -> bool:
    strict = os.environ.get("FUSEDBN_STRICT", "0") not in ("", "0")
    OUTCOMES[subject] = attempt_load(step, strict)
    return OUTCOMES[subject]


def lazy_extension(name: str, fakes: Functions, in_python: Functions | None = None) -> Callable[[], bool]:
    """A function that says whether the extension can be used. Its first call builds and loads it.

    `fakes` are the fake kernels of the extension's operators, and `in_python` the operators that it declares
    but leaves to Python.
    """
    FAKE_KERNELS[name] = fakes

    def load() -> None:
        if name in _registered:
            return
        path = load_extension(name)
        if not _registered:
            # The planner must know of collectives, also in backward and in compiled graphs.
            kernels = ctypes.CDLL(str(path))
            _torch.watch_process_group(kernels.note_process_group)
        library = torch.library.Library(NAMESPACE, "FRAGMENT")  # the registrations last as long as it does
        for operator, fake in fakes.items():
            checked = _refusing_mixed_devices(fake, getattr(OPS, operator).default)
            torch.library.register_fake(f"{NAMESPACE}::{operator}", checked, lib=library)
        for operator, function in (in_python or {}).items():
            library.impl(operator, function, "CompositeImplicitAutograd")
        _registered[name] = library

    @_torch.constant_under_compile  # torch.compile calls it, and does not trace the build
    def is_available() -> bool:
        return OUTCOMES[name] if name in OUTCOMES else _attempt(name, load)

    return is_available


@_torch.constant_under_compile
def _gpu_suits(device: int) -> bool:
    return OUTCOMES[device] if device in OUTCOMES else _attempt(device, lambda: check_gpu(device))


def is_foreign(input: Tensor) -> bool:
    """Whether only PyTorch's own operators know this kind of tensor, as with a DTensor."""
    kind = type(input)
    return input.layout != torch.strided or (kind is not Tensor and _torch.overrides_operators(kind))


def is_transformed_or_foreign(input: Tensor) -> bool:
    """Whether a tensor subclass, a transform or an exporter has to see PyTorch's own operators."""
    return (
        is_foreign(input)
        or _torch.functorch_is_active()
        or _torch.forward_ad_is_active()
        or _torch.is_exporting()
    )


def kernels_serve(input: Tensor, is_available: Callable[[], bool]) -> bool:
    """False where ATen operations must serve: no kernels, no data, or a transform that sees only those."""
    return (
        (input.is_cpu if Backend.on_cpu else input.is_cuda)
        and input.numel() != 0
        and not is_transformed_or_foreign(input)
        and (Backend.on_cpu or _gpu_suits(input.device.index))
        and is_available()
    )


def _named_tensors(names: list[str], arguments: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
    for place, value in enumerate(arguments):
        name = names[place] if place < len(names) else f"argument {place}"
        if isinstance(value, list):  # the operands, or flags
            yield from _named_tensors(list(Operands._fields), value)
        elif isinstance(value, Tensor):
            yield name.replace("running_spread", "running_var or running_std"), value


def _refusing_mixed_devices(fake: Callable[..., Any], operator: Any) -> Callable[..., Any]:
    """One meta argument sends a call to the fake, which must not answer real input with empty memory."""

    def checked(*arguments: Any) -> Any:
        tensors = dict(_named_tensors(_torch.argument_names(operator), arguments))
        on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
        if 0 < len(on_meta) < len(tensors):
            raise RuntimeError(f"{on_meta[0]} is on the meta device, but other arguments are not")
        return fake(*arguments)

    return checked
