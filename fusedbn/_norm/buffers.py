"""What a training step does with the running statistics, in ATen operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.operands import Running
from fusedbn._torch import functorch_is_active


def renorm_corrections(
    running: Running, mean: Tensor, std: Tensor, limits: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """r and d. The counter has already counted this batch."""
    assert running.mean is not None and running.spread is not None
    rmax, dmax = torch.full_like(std, limits[0]), torch.full_like(std, limits[1])
    if len(limits) > 2 and running.counter is not None:
        step, (warmup, rmax_step, dmax_step) = _batches_seen(running.counter, std) - 1, limits[2:]
        rmax = 1 + (rmax - 1) * _progress(step, warmup, rmax_step)
        dmax = dmax * _progress(step, warmup, dmax_step)
    r = (std / running.spread).clamp(rmax.reciprocal(), rmax)
    return r, ((mean - running.mean) / running.spread).clamp(-dmax, dmax)


def _batches_seen(counter: Tensor, like: Tensor) -> Tensor:
    """For each channel. An ensemble that is folded into the channels has a counter for each member."""
    seen = counter.to(like.dtype)
    return seen if seen.dim() == 0 else seen.repeat_interleave(like.size(0) // seen.size(0))


def _progress(step: Tensor, start: float, end: float) -> Tensor:
    return (step >= end).to(step.dtype) if start == end else ((step - start) / (end - start)).clamp(0, 1)


def move_running_stats(running: Running, mean: Tensor, spread: Tensor, only_if: Tensor | None = None) -> None:
    """Moves the buffers toward a batch's statistics. The counter has already counted that batch."""
    if running.mean is None or running.spread is None:
        return
    factor: Any = 0.0 if running.momentum is None else running.momentum
    if isinstance(factor, Tensor):
        factor = factor.to(mean.dtype)
    if running.momentum is None and running.counter is not None:
        factor = _batches_seen(running.counter, mean).reciprocal()
    traced = is_compiling() or functorch_is_active()
    for buffer, target in ((running.mean, mean), (running.spread, spread)):
        moved = buffer.to(target.dtype) * (1 - factor) + target * factor
        moved = moved if only_if is None else moved.where(only_if, buffer)
        # PyTorch leaves the version of these buffers alone.
        (buffer if traced else buffer.data).copy_(moved)
