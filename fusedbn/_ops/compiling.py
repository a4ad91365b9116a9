"""Whether the operators are being traced for a compiler, and so must take the form that suits one."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import CheckpointPolicy

from fusedbn import _torch
from fusedbn.extensions.sources import read_sources

# While a call of the backend's is traced: whether it is inside a checkpoint.
_in_checkpoint: ContextVar[bool | None] = ContextVar("in_checkpoint", default=None)


def is_compiling() -> bool:
    return torch.compiler.is_compiling() or _in_checkpoint.get() is not None


def is_real(tensor: Tensor) -> bool:
    """False for the tensors that a compiler traces with."""
    return type(tensor) in (Tensor, nn.Parameter)


@_torch.constant_under_compile
def compiler_may_recompute() -> bool:
    return bool(_in_checkpoint.get()) or _torch.activation_memory_budget() < 1 or _torch.compiling_a_region()


@contextlib.contextmanager
def as_compiling(in_checkpoint: bool = False) -> Iterator[None]:
    """For the backend's calls. In older releases, torch.compiler.is_compiling() is false while they run."""
    with contextlib.ExitStack() as stack:  # It is in exported files, where KernelBench refuses a try block.
        stack.callback(_in_checkpoint.reset, _in_checkpoint.set(in_checkpoint))
        yield


def nodes_traced() -> list[fx.Node]:
    """Those of the graph that AOTAutograd is recording, if it is."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    tracing = get_proxy_mode()
    return [] if tracing is None else list(tracing.tracer.graph.nodes)


@contextlib.contextmanager
def kept_for_backward() -> Iterator[None]:
    """Tells the compiler not to run these operations again for backward, even in a checkpointed region."""
    known = len(nodes_traced())
    yield
    for node in nodes_traced()[known:]:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


@contextlib.contextmanager
def computed_again_for_backward() -> Iterator[None]:
    """Tells Inductor to keep no result of these operations. A checkpoint's own policy comes first."""
    known = len(nodes_traced())
    yield
    for node in nodes_traced()[known:]:
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def ask_for_format(output: Tensor) -> None:
    """Inductor then writes the gradient as the kernel reads it, and saves the kernel a copy."""
    if output.requires_grad:
        memory_format = _torch.suggest_memory_format(output)
        output.register_hook(lambda dy: None if dy is None else dy.contiguous(memory_format=memory_format))


@_torch.constant_under_compile
def source_digest() -> str:
    """For the keys of PyTorch's caches. Not the version, which a checkout keeps while its code changes."""
    return _digest_of_sources()


@functools.cache
def _digest_of_sources() -> str:
    package = Path(inspect.getfile(is_real)).resolve().parent.parent  # An exported file has no __file__.
    patterns = ("_torch.py", "_fusions/*.py", "_graph/*.py", "_norm/*.py", "_ops/*.py")
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(repr(([path.read_bytes() for path in paths], read_sources())).encode()).hexdigest()
