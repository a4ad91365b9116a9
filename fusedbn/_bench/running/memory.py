"""Whether a job fits in a device's memory, and giving memory back between jobs."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch


def lack_of_memory(needed: int, device: torch.device, free: int | None = None) -> str | None:
    """Says why so many bytes cannot be had, without allocating anything."""
    free = available_memory(device) if free is None else free
    if needed <= free:
        return None
    return f"needs about {needed / 2**30:,.1f} GiB to be checked; {device} has {free / 2**30:.1f} GiB"


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        # A full collection takes longer than most cases do, and only large tensors are worth one.
        if torch.cuda.memory_allocated() > 1 << 30:
            gc.collect()
        torch.cuda.empty_cache()


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(installed, int(limit)) if limit.isdigit() else installed


class Allowance:
    """Bytes that several jobs share. One that wants more than there is runs alone."""

    def __init__(self, total: int) -> None:
        self.total = self._shared = total
        self._taken = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taking(self, wanted: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + wanted <= self._shared)
            self._taken += wanted
        try:
            yield
        finally:
            with self._changed:
                self._taken -= wanted
                self._changed.notify_all()

    def set_aside(self, kept: int) -> None:
        """For bytes that a job keeps between its turns. A negative number gives them back."""
        with self._changed:
            self._shared -= kept
            self._changed.notify_all()
