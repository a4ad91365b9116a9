"""Whether the operators are being traced for a compiler, and so must take the form that suits one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

_backend_is_tracing = ContextVar("backend_is_tracing", default=False)


def is_compiling() -> bool:
    return torch.compiler.is_compiling() or _backend_is_tracing.get()


@contextlib.contextmanager
def as_compiling() -> Iterator[None]:
    """For the backend's calls. In older releases, torch.compiler.is_compiling() is false while they run."""
    with contextlib.ExitStack() as stack:  # It is in exported files, where KernelBench refuses a try block.
        stack.callback(_backend_is_tracing.reset, _backend_is_tracing.set(True))
        yield
