"""Finds conditions in which a problem can be judged. A deep network amplifies rounding until none shows."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.random_state import random_parameter
from fusedbn._bench.checking.stepping import assign, widened
from fusedbn._bench.reporting import results
from fusedbn._bench.suites.case import Case, Data
from fusedbn._bench.suites.problems import Problem, without_dropout

# Of the reference's output, relative to float64. A few layers in TF32 stay below it.
_MOST_ERROR = 3e-3
# BatchNorm over two or three values turns any rounding into another result.
_STEADY_BATCH = 16


class Conditions(NamedTuple):
    case: Case
    without_tf32: bool
    notes: list[str]  # how they differ from the problem's own

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        cudnn: Any = torch.backends.cudnn
        with contextlib.ExitStack() as stack:
            for kind in (cudnn.conv, cudnn.rnn) if self.without_tf32 else ():
                stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
            yield


class _Judged(Problem):
    def reference(self, case: Case) -> nn.Module:
        return without_dropout(super().reference(case))


def conditions_for(case: Case, seed: int, batch: int | None) -> Conditions:
    """With `batch`, the problem's own is too large for the memory. Each change makes the check sharper."""
    assert isinstance(case.task, Problem)
    problem, bounds = case.task, case.task.batch
    notes = [f"checked at a batch of {batch}, to fit in memory"] * bool(batch)
    judged = dataclasses.replace(case, task=_Judged(problem.path, batch or (bounds and bounds.most) or None))
    if judged.differentiable and (refusal := _why_no_backward(judged, seed)):
        notes.append(f"checked forward only, since its own backward raises {refusal}")
        judged = dataclasses.replace(judged, gradients=False)
    found = Conditions(judged, False, notes)
    if case.dtype != torch.float32:
        return found
    if case.device.type == "cuda" and _is_unsteady(found, seed):
        found = Conditions(judged, True, [*notes, "checked without TF32, whose rounding it amplifies"])
    if (
        not batch
        and 0 < getattr(problem.load(), "batch_size", 0) < _STEADY_BATCH
        and _is_unsteady(found, seed)
    ):
        larger = dataclasses.replace(judged, task=_Judged(problem.path, _STEADY_BATCH, _STEADY_BATCH))
        note = f"checked at a batch of {_STEADY_BATCH}, since at its own PyTorch is far from float64"
        found = Conditions(larger, found.without_tf32, [*found.notes, note])
    return found


@torch.no_grad()
def _is_unsteady(conditions: Conditions, seed: int) -> bool:
    case, comparison = conditions.case, Comparison("training", "output")
    model, inputs = case.build(case.reference, seed), case.inputs(Data.VARIED)
    assign(model, {name: random_parameter(parameter) for name, parameter in model.named_parameters()})
    exact = case.run(copy.deepcopy(model).double(), widened(inputs))
    with conditions.applied():
        for output, wide in zip(case.run(model, inputs), exact, strict=True):
            comparison.add(output, output, wide)
    return comparison.relative(comparison.reference_error).rms > _MOST_ERROR


def _why_no_backward(case: Case, seed: int) -> str | None:
    """Some problems overwrite a tensor that their own backward needs."""
    on_meta = dataclasses.replace(case, device=torch.device("meta"))
    try:
        outputs = on_meta.run(on_meta.build(on_meta.reference, seed), on_meta.inputs(Data.UNIFORM))
        torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
    except Exception as error:  # Whatever else it is, the check will meet it.
        return results.brief(error).partition(": [")[0] if "inplace operation" in str(error) else None
    return None
