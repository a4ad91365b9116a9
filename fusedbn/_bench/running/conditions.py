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
from fusedbn._bench.suites.problems import Problem
from fusedbn._bench.suites.user_files import Batch
from fusedbn._torch import BatchNormBase

# Of the reference's output against float64, by its type's bytes. Beyond it, rounding would hide a fault.
_MOST_ERROR = {4: 3e-3, 2: 5e-2}
# BatchNorm over two or three values turns any rounding into another result.
_STEADY_BATCH = 16
# It shows only where those values nearly coincide, so one draw can miss it.
_DRAWS_BY_BATCH = {2: 12, 3: 12}
# Values that differ by little more than their rounding do the same, unless eps outweighs their variance.
# The samples then become so alike that their gradients cancel, and those cannot be judged.
_STEADY_EPS = 0.1
_ROW_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Judged(Problem):
    def __init__(
        self, problem: Problem, batch: int | None, eps: float | None = None, channels_last: bool = False
    ) -> None:
        super().__init__(problem.path)
        self.batch = Batch(batch, batch) if batch else problem.batch
        self.eps, self.channels_last = eps, channels_last

    def adjusted(self, model: nn.Module) -> nn.Module:
        """For the reference and the file alike. With dropout, they would draw different masks."""
        for layer in model.modules():
            if "Dropout" in type(layer).__name__ and type(layer).__module__.startswith("torch.nn."):
                layer.p = 0.0  # type: ignore[assignment]
            if self.eps and isinstance(layer, BatchNormBase):
                layer.eps = self.eps
        return model

    def reference(self, case: Case) -> nn.Module:
        model = self.adjusted(super().reference(case))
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
    case = dataclasses.replace(case, task=Judged(problem, batch))
    if case.differentiable and (refusal := _why_no_backward(case, seed)):
        notes.append(f"checked forward only, since its own backward raises {refusal}")
        case = dataclasses.replace(case, gradients=False)
    own_batch, eps = getattr(problem.load(), "batch_size", 0), None
    is_small = not batch and 0 < own_batch < _STEADY_BATCH
    draws = _DRAWS_BY_BATCH.get(own_batch, 1)
    if is_small and case.dtype.itemsize in _MOST_ERROR and _is_unsteady(case, seed, draws):
        batch, eps = (_STEADY_BATCH, None) if case.dtype == torch.float32 else (None, _STEADY_EPS)
        change = f"at a batch of {batch}" if batch else f"forward only, with an eps of {eps}"
        notes.append(f"checked {change}, since with its own PyTorch is far from float64")
        case = dataclasses.replace(
            case, task=Judged(problem, batch, eps), gradients=case.gradients and not eps
        )
    moved = dataclasses.replace(case, task=Judged(problem, batch, eps, channels_last=True))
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
def _is_unsteady(case: Case, seed: int, draws: int) -> bool:
    model, comparison = case.build(case.reference, seed), Comparison("training", "output")
    for _ in range(draws):
        inputs = case.inputs(Data.VARIED)
        assign(model, {name: random_parameter(parameter) for name, parameter in model.named_parameters()})
        exact = case.run(copy.deepcopy(model).double(), widened(inputs))
        for output, wide in zip(case.run(model, inputs), exact, strict=True):
            comparison.add(output, output, wide)
    return comparison.relative(comparison.reference_error).rms > _MOST_ERROR[case.dtype.itemsize]


def _why_no_backward(case: Case, seed: int) -> str | None:
    """Some problems overwrite a tensor that their own backward needs."""
    on_meta = dataclasses.replace(case, device=torch.device("meta"))
    try:
        outputs = on_meta.run(on_meta.build(on_meta.reference, seed), on_meta.inputs(Data.UNIFORM))
        torch.autograd.backward([output.sum() for output in outputs if output.requires_grad])
    except Exception as error:  # Whatever else it is, the check will meet it.
        return results.brief(error).partition(": [")[0] if "inplace operation" in str(error) else None
    return None
