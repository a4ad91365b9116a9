"""Detects GPU work that is not ordered with the caller's stream, which a timer would not see."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._bench.checking.compare import norms_of
from fusedbn._bench.suites.case import Case, is_float
from fusedbn._torch import spin_gpu

_CYCLES_PER_SECOND = 2e9


def stall(seconds: float) -> None:
    """Keeps the current stream busy, so that the host can queue work behind it."""
    spin_gpu(int(seconds * _CYCLES_PER_SECOND))


def hidden_work(case: Case, model: nn.Module, inputs: Sequence[Any], decoy: Sequence[Any]) -> list[str]:
    """Repeats a step with the inputs arriving late and the results read at once, on the current stream."""
    model.train()
    state = copy.deepcopy(model.state_dict())
    held = [
        value.clone().requires_grad_(case.differentiable) if is_float(value) else value for value in inputs
    ]

    def step(values: Sequence[Any], hurried: bool) -> list[Tensor]:
        wait = (lambda: None) if hurried else torch.cuda.synchronize
        model.load_state_dict(state)
        torch.cuda.synchronize()
        stall(0.01 * hurried)
        for target, value in zip(held, values, strict=True):
            if is_float(value) and target.shape == value.shape:
                target.data.copy_(value)
        wait()
        outputs = [output for output in case.run(model, held) if is_float(output)]
        wait()
        results = [output.detach().clone() for output in outputs]
        leaves = [value for value in held if is_float(value) and value.requires_grad]
        tracked = [output for output in outputs if output.requires_grad]
        if case.differentiable and leaves and tracked:
            stall(0.01 * hurried)
            grads = [output.detach().sin() for output in tracked]
            wait()
            found = torch.autograd.grad(tracked, leaves, grads, allow_unused=True)
            wait()
            results += [grad.clone() for grad in found if grad is not None]
        return results

    calm = step(inputs, hurried=False)
    step(decoy, hurried=False)  # leaves other results in the memory that the next step is given
    for expected, found in zip(calm, step(inputs, hurried=True), strict=True):
        lost = (found.isfinite() != expected.isfinite()).any()
        if lost or norms_of(found - expected).rms > 0.02 * norms_of(expected).rms:
            return ["hides work on a side stream: the result is right only after a device synchronisation"]
    return []
