"""Keeps a training step right when it is run again for backward, after the running statistics have moved.

That happens under activation checkpointing, and where torch.compile recomputes values to save memory.
BatchNorm's output does not depend on the running statistics, so its recomputation only must not read them.
Renorm's does, so its recomputation is given the statistics that the first run started from.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from fusedbn._norm.portable import move_running_stats
from fusedbn._norm.source import Source
from fusedbn._ops.checks import check_running_stats, real_type
from fusedbn._ops.compiling import compiler_may_recompute, is_compiling, kept_for_backward
from fusedbn._ops.dispatch import is_foreign
from fusedbn._ops.operands import Operands, Running, replaced
from fusedbn._ops.wide_math import widen
from fusedbn._torch import activation_memory_budget, checkpoint_regions, outside_compile
from fusedbn.extensions.loader import OPS
from fusedbn.extensions.sources import NAMESPACE

# A training call, with everything given but its buffers.
Step = Callable[[Running], Any]

# For each checkpointed region, the buffers as each of its Renorm calls found them, in order.
_first_runs: WeakKeyDictionary[Any, list[list[Tensor]]] = WeakKeyDictionary()
# For each recomputation, those that it has yet to use.
_remaining: WeakKeyDictionary[Any, Iterator[list[Tensor]]] = WeakKeyDictionary()
_TRACKER = ModuleTracker()  # It says whether backward is running.


def are_numbers(*settings: object) -> bool:
    return all(setting is None or isinstance(setting, (int, float)) for setting in settings)


def moving(step: Callable[[Operands, Source], Any], operands: Operands, source: Source) -> Any:
    """`step(operands, source)`, which moves the buffers if it trains."""
    running, input = source.running, operands.input
    if not source.training or running.mean is None or not (source.limits or is_compiling()):
        return step(operands, source)
    # A graph cannot hand a momentum that is a tensor to an operator either.
    if not source.limits and not compiler_may_recompute() and are_numbers(running.momentum):
        return step(operands, source)
    if is_compiling() and operands.projection is None:  # The step is given copies, which hide a bad buffer.
        check_running_stats(input, running, True, source.is_renorm())
    run = _renorm_step if source.limits else _step_then_move
    return run(lambda buffers: step(operands, replaced(source, running=buffers)), running, input)


def _step_then_move(step: Step, running: Running, input: Tensor) -> Any:
    """BatchNorm's step on buffers of its own, which it fills with the batch's statistics."""
    assert running.mean is not None
    mean, spread = (torch.full_like(running.mean, value, dtype=real_type(input)) for value in (0, -1))
    output = step(Running(mean, spread, None, 1.0))
    if running.counter is not None:
        running.counter.add_(1)
    # Ranks that hold fewer than two values between them leave the variance as it was.
    move_running_stats(running, widen(mean, input), widen(spread, input), only_if=spread != -1)
    return output


def _renorm_step(step: Step, running: Running, input: Tensor) -> Any:
    """Renorm's step. Run again, it gives the same output and leaves the buffers alone."""
    buffers = [buffer for buffer in running[:3] if isinstance(buffer, Tensor)]
    if not is_compiling():
        recalled = _recall(buffers)
        return step(running if recalled is None else _running_from(recalled, running.momentum))

    # With no memory to spare, the compiler keeps nothing but a graph's inputs.
    outside = activation_memory_budget() == 0 or is_foreign(input)
    take = _snapshot_outside_graph if outside else OPS._saved_snapshot.default
    *before, is_first_run = take(buffers)
    copies = [tensor.to(real_type(input), copy=True) for tensor in before[:2]]
    output = step(_running_from(copies + [counter.clone() for counter in before[2:]], 1.0))
    if running.counter is not None:
        running.counter.add_(is_first_run.to(running.counter))
    move_running_stats(running, widen(copies[0], input), widen(copies[1], input), only_if=is_first_run)
    return output


def _running_from(buffers: list[Tensor], momentum: float | None) -> Running:
    return Running(buffers[0], buffers[1], buffers[2] if len(buffers) > 2 else None, momentum)


def _recall(buffers: Sequence[Tensor]) -> list[Tensor] | None:
    """In a recomputation, copies of the buffers as its first run found them. Otherwise None."""
    recalled, starting = None, []
    for region, recomputation in checkpoint_regions():
        if recomputation is not None:
            recalled = next(_remaining.setdefault(recomputation, iter(_first_runs.get(region, []))), None)
            if recalled is None or [t.shape for t in recalled] != [t.shape for t in buffers]:
                raise RuntimeError("under checkpointing, Renorm is called otherwise than in forward")
            break
        starting.append(region)
    if recalled is None and _TRACKER.is_bw:
        raise RuntimeError(
            "a Batch Renormalization layer is run in training mode during backward, as reentrant activation "
            "checkpointing does. Its running statistics have moved since forward, so the gradients would be "
            "wrong. Use torch.utils.checkpoint.checkpoint(..., use_reentrant=False)."
        )
    if recalled is None and not starting:
        return None
    # Both runs make these copies, since selective checkpointing pairs their operations.
    copies = [tensor.clone() for tensor in recalled or buffers]
    for region in starting:
        _first_runs.setdefault(region, []).append(recalled or copies)
    return None if recalled is None else copies


def _snapshot(buffers: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the buffers as this call's first run finds them, and whether this is that run."""
    recalled = _recall(buffers)
    is_first_run = buffers[0].new_full((), recalled is None, dtype=torch.bool)
    return [*(recalled or (buffer.clone() for buffer in buffers)), is_first_run]


_snapshot_outside_graph = outside_compile(_snapshot)


def _fake_snapshot(buffers: Sequence[Tensor]) -> list[Tensor]:
    return [*map(torch.empty_like, buffers), buffers[0].new_empty((), dtype=torch.bool)]


def _snapshot_under_vmap(_: Any, dims: Any, buffers: list[Tensor]) -> tuple[list[Tensor], list[int | None]]:
    return OPS._snapshot.default(buffers), [*dims[0], None]


def _saved_snapshot(buffers: list[Tensor]) -> list[Tensor]:
    with kept_for_backward():
        return OPS._snapshot.default(buffers)


def _define_operators() -> None:
    """The snapshot is an operator so that a compiled function, too, looks for a checkpoint around it."""
    if hasattr(OPS, "_snapshot"):  # an exported file may be run twice
        return
    opaque, saved = f"{NAMESPACE}::_snapshot", f"{NAMESPACE}::_saved_snapshot"
    for name in (opaque, saved):
        torch.library.define(name, "(Tensor[] buffers) -> Tensor[]")
    torch.library.impl(opaque, "CompositeExplicitAutograd", _snapshot)
    torch.library.impl(opaque, "Meta", _fake_snapshot)
    torch.library.register_vmap(opaque, _snapshot_under_vmap)
    torch.library.impl(saved, "CompositeImplicitAutograd", _saved_snapshot)
    torch.library.impl(saved, "FuncTorchBatchedDecomposition", _saved_snapshot)


_define_operators()
