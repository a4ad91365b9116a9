"""The conditions in which a written file is judged: those in which a difference can only be its own fault."""

import copy
import dataclasses

import torch
from torch import nn

from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.random_state import random_parameter
from fusedbn._bench.checking.stepping import assign, widened
from fusedbn._bench.reporting import results
from fusedbn._bench.suites.case import Case, Data
from fusedbn._bench.suites.problems import Problem, without_dropout
from fusedbn._bench.suites.user_files import Batch

# Of the reference's output, relative to float64. Beyond it, rounding would hide a fault.
_MOST_ERROR = 3e-3
# BatchNorm over two or three values turns any rounding into another result.
_STEADY_BATCH = 16
_ROW_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Judged(Problem):
    def __init__(self, problem: Problem, channels_last: bool, batch: int | None = None) -> None:
        super().__init__(problem.path)
        self.batch = Batch(batch, batch) if batch else problem.batch
        self.channels_last = channels_last

    def reference(self, case: Case) -> nn.Module:
        model = without_dropout(super().reference(case))
        for weight in model.parameters() if self.channels_last else ():
            if weight.dim() in _ROW_FORMATS:
                weight.data = weight.data.to(memory_format=_ROW_FORMATS[weight.dim()])
        return model


def judged_case(case: Case, seed: int, batch: int | None, channels_last: bool) -> tuple[Case, list[str]]:
    """The case to check, and notes on how it differs.

    With `batch`, the problem's own is too large for the memory. With `channels_last` the file runs its
    convolutions so. The reference then does too, since their error depends on the kernel that cuDNN picks.
    """
    assert isinstance(case.task, Problem)
    problem, notes = case.task, [f"checked at a batch of {batch}, to fit in memory"] * bool(batch)
    case = dataclasses.replace(case, task=_Judged(problem, False, batch))
    if case.differentiable and (refusal := _why_no_backward(case, seed)):
        notes.append(f"checked forward only, since its own backward raises {refusal}")
        case = dataclasses.replace(case, gradients=False)
    is_small = not batch and 0 < getattr(problem.load(), "batch_size", 0) < _STEADY_BATCH
    if is_small and case.dtype == torch.float32 and _is_unsteady(case, seed):
        batch = _STEADY_BATCH
        notes.append(f"checked at a batch of {batch}, since at its own PyTorch is far from float64")
        case = dataclasses.replace(case, task=_Judged(problem, False, batch))
    moved = dataclasses.replace(case, task=_Judged(problem, True, batch))
    return moved if channels_last and _runs(moved, seed) else case, notes


@torch.no_grad()
def _runs(case: Case, seed: int) -> bool:
    """A `view` may need contiguous tensors."""
    try:
        case.run(case.build(case.reference, seed), case.inputs(Data.UNIFORM))
    except RuntimeError:
        return False
    return True


@torch.no_grad()
def _is_unsteady(case: Case, seed: int) -> bool:
    model, inputs = case.build(case.reference, seed), case.inputs(Data.VARIED)
    assign(model, {name: random_parameter(parameter) for name, parameter in model.named_parameters()})
    exact, comparison = (
        case.run(copy.deepcopy(model).double(), widened(inputs)),
        Comparison("training", "output"),
    )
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
