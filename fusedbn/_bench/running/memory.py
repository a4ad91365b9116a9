"""Whether a job fits in a device's memory, and giving memory back between jobs."""

import gc
import os
from pathlib import Path

import torch


def lack_of_memory(needed: int, device: torch.device) -> str | None:
    """Says why so many bytes cannot be had, without allocating anything."""
    free = _available(device)
    if needed <= free:
        return None
    return f"needs about {needed / 2**30:,.1f} GiB to be checked; {device} has {free / 2**30:.1f} GiB"


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        # A full collection takes longer than most cases do, and only large tensors are worth one.
        if torch.cuda.memory_allocated() > 1 << 30:
            gc.collect()
        torch.cuda.empty_cache()


def _available(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(installed, int(limit)) if limit.isdigit() else installed
