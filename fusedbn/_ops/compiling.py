"""Whether the operators are being traced for a compiler, and so must take the form that suits one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from fusedbn import _torch

# While a call of the backend's is traced: whether it is inside a checkpoint.
_in_checkpoint: ContextVar[bool | None] = ContextVar("in_checkpoint", default=None)


def is_compiling() -> bool:
    return torch.compiler.is_compiling() or _in_checkpoint.get() is not None


@_torch.constant_under_compile
def compiler_may_recompute() -> bool:
    return bool(_in_checkpoint.get()) or _torch.activation_memory_budget() < 1 or _torch.compiling_a_region()


@contextlib.contextmanager
def as_compiling(in_checkpoint: bool = False) -> Iterator[None]:
    """For the backend's calls. In older releases, torch.compiler.is_compiling() is false while they run."""
    with contextlib.ExitStack() as stack:  # It is in exported files, where KernelBench refuses a try block.
        stack.callback(_in_checkpoint.reset, _in_checkpoint.set(in_checkpoint))
        yield


def ask_for_format(output: Tensor) -> None:
    """Inductor then writes the gradient as the kernel reads it, and saves the kernel a copy."""
    if output.requires_grad:
        memory_format = _torch.suggest_memory_format(output)
        output.register_hook(lambda dy: None if dy is None else dy.contiguous(memory_format=memory_format))
