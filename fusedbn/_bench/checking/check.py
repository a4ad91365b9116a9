"""Judges a model against a float64 run of the reference."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedbn._bench.checking.compare import Comparison, allow_for_cancellation
from fusedbn._bench.checking.contestant import Contestant, Context
from fusedbn._bench.checking.diagnose import LARGE_MEAN, TRAINING, explain
from fusedbn._bench.checking.random_state import loss_scale, random_buffer, random_gradient, random_parameter
from fusedbn._bench.checking.stepping import (
    assign,
    copies_of,
    gradients_of,
    leaves_of,
    widened,
    without_cudnn,
)
from fusedbn._bench.checking.ties import Gates, TieProbe, allow_for_ties
from fusedbn._bench.suites.case import Case, Data, is_float

# `create(factory, *arguments)` makes an object where the model on trial is to run.
Create = Callable[..., Any]
# One pair of nudges can miss a tie, by chance.
_NUDGE_PAIRS = 4


class Step(NamedTuple):
    stage: str
    training: bool
    data: Data


# The large mean comes last, because it swamps the running statistics.
STEPS = (
    *[Step(TRAINING, True, Data.VARIED)] * 3,
    Step("eval", False, Data.VARIED),
    Step(LARGE_MEAN, True, Data.LARGE_MEAN),
)


@dataclass
class Verdict:
    failures: list[str] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    allclose: bool = False  # KernelBench's verdict


class _Unusable(Exception):
    """A fault after which nothing more can be compared."""


def create_here(factory: Callable[..., Any], *arguments: Any) -> Any:
    return factory(*arguments)


def check(
    case: Case,
    seed: int,
    make: Callable[[], nn.Module] | None = None,
    context: Context = contextlib.nullcontext,
    steps: Sequence[Step] = STEPS,
    create: Create = create_here,
) -> Verdict:
    """Judges the model from `make` (the case's own by default), running it inside `context`."""
    reference = case.build(case.reference, seed)
    ours: Contestant = create(Contestant, case, seed, make or case.ours, context)
    trial, verdict = _Trial(case, reference, ours), Verdict()
    try:
        mismatch = trial.compare_initial_state()
        verdict.allclose = trial.allclose()
        if mismatch:
            raise _Unusable(mismatch)
        trial.run(steps)
        if case.device.type == "cuda" and not trial.faults:
            trial.faults += ours.hidden_work(case.inputs(Data.VARIED), case.inputs(Data.VARIED))
    except _Unusable as fault:
        trial.faults.append(str(fault))
    verdict.comparisons = list(trial.comparisons.values())
    verdict.failures = [*ours.leave(), *dict.fromkeys(trial.faults), *explain(verdict.comparisons)]
    return verdict


def kernelbench_accepts(outputs: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    tolerance = 1e-2 if dtype.itemsize == 2 else 1e-4
    pairs = zip(outputs, expected, strict=True)
    return all(
        torch.allclose(wanted, actual.to(wanted.dtype), tolerance, tolerance) for actual, wanted in pairs
    )


class _Run(NamedTuple):
    """One model's part in a step."""

    inputs: list[Any]
    outputs: list[Tensor]


class _Trial:
    """Three models in step: the one on trial, the reference, and the reference in float64 (the oracle)."""

    def __init__(self, case: Case, reference: nn.Module, ours: Contestant) -> None:
        self.case = case
        self.reference = reference
        self.ours = ours
        self.faults: list[str] = []
        self.comparisons: dict[tuple[str, str], Comparison] = {}
        self._last_output: Tensor | None = None

    def compare_initial_state(self) -> str | None:
        """Returns why the two models cannot be given the same parameters, if so."""
        ours, expected = self.ours.state(), self.reference.state_dict()
        if ours.keys() != expected.keys():
            missing, extra = sorted(expected.keys() - ours.keys()), sorted(ours.keys() - expected.keys())
            return f"state_dict differs from the reference's: it lacks {missing} and adds {extra}"
        for name, tensor in expected.items():
            if ours[name].shape != tensor.shape:
                return f"{name} has shape {tuple(ours[name].shape)}, not {tuple(tensor.shape)}"
            if not torch.equal(ours[name], tensor):
                self.faults.append(f"{name} starts from other values than the reference's, for the same seed")
        return None

    @torch.no_grad()
    def allclose(self) -> bool:
        """KernelBench's test: initial parameters, uniform inputs, training mode, outputs only."""
        accepted = True
        for _ in range(2):
            inputs = self.case.inputs(Data.UNIFORM)
            expected = self.case.run(self.reference, inputs)
            outputs = self.ours.outputs_for(inputs)
            self._compare_forms(outputs, expected)
            accepted &= kernelbench_accepts(outputs, expected, self.case.dtype)
        return accepted

    def run(self, steps: Sequence[Step]) -> None:
        self.oracle = copy.deepcopy(self.reference).double()
        parameters = dict(self.reference.named_parameters(remove_duplicate=False))
        buffers = {
            name: value for name, value in self.reference.state_dict().items() if name not in parameters
        }
        self._assign({name: random_buffer(name, buffer) for name, buffer in buffers.items()})
        for step in steps:
            self._assign({name: random_parameter(p) for name, p in self.reference.named_parameters()})
            before = self._states(list(buffers))
            for model in (self.reference, self.oracle):
                model.train(step.training)
            with torch.set_grad_enabled(self.case.differentiable):
                self._step(step, before[2])
            self._compare_buffers(step.stage, before, self._states(list(buffers)))

    def _states(self, names: list[str]) -> list[dict[str, Tensor]]:
        return [self.ours.copies_of(names), copies_of(self.reference, names), copies_of(self.oracle, names)]

    def _assign(self, values: dict[str, Tensor]) -> None:
        self.ours.assign(values)
        for model in (self.reference, self.oracle):
            assign(model, values)

    def _comparison(self, stage: str, quantity: str) -> Comparison:
        computed_in = self.case.dtype if self.case.task.autocast else None
        return self.comparisons.setdefault((stage, quantity), Comparison(stage, quantity, computed_in))

    def _compare_forms(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        shapes, wanted = ([tuple(tensor.shape) for tensor in tensors] for tensors in (outputs, expected))
        if shapes != wanted:
            raise _Unusable(f"returns tensors of shapes {shapes}, not {wanted}")
        for actual, tensor in zip(outputs, expected, strict=True):
            if actual.device != tensor.device:
                raise _Unusable(f"returns a tensor on {actual.device}, not on {tensor.device}")
            if actual.dtype != tensor.dtype:
                self.faults.append(f"returns {actual.dtype}, not {tensor.dtype}")

    def _step(self, step: Step, oracle_buffers: dict[str, Tensor]) -> None:
        drawn = self.case.inputs(step.data)
        self.ours.deliver(drawn)
        wide = widened(drawn)
        for value in filter(is_float, (*drawn, *wide)):
            value.requires_grad_(self.case.differentiable)
        reference = _Run(drawn, self.case.run(self.reference, drawn))
        # Where autograd does not forbid it, the reference may work in place. Then so may ours.
        may_change = [
            index
            for index, value in enumerate(drawn)
            if is_float(value) and not value.requires_grad and (value != wide[index]).any()
        ]
        actual, tracked = self.ours.forward(step.training)
        self._compare_forms(actual, reference.outputs)
        # PyTorch's own float64 kernels are open to inspection; cuDNN's are not.
        with Gates() as gates, without_cudnn():
            oracle = _Run(wide, self.case.run(self.oracle, wide))
        for index, tensors in enumerate(zip(actual, reference.outputs, oracle.outputs, strict=True)):
            self._comparison(step.stage, "output" if len(actual) == 1 else f"output {index}").add(*tensors)
        self._look_for_cache(actual[0], reference.outputs[0])

        wanted = [index for index, output in enumerate(oracle.outputs) if output.requires_grad]
        if self.case.differentiable and not all(tracked[index] for index in wanted):
            self.faults.append("has no backward: the output is cut off from autograd (see --forward-only)")
        elif self.case.differentiable and wanted:
            grads = {index: random_gradient(reference.outputs[index]) for index in wanted}
            rivals = (
                [outputs[index] for index in wanted]
                for outputs in (oracle.outputs, actual, reference.outputs)
            )
            probe = TieProbe(
                self.case, self.oracle, oracle_buffers, drawn, gates.silence([*grads.values()], *rivals)
            )
            self._backward(step.stage, grads, reference, oracle, probe)
        self.faults += [
            f"changes its input {index}" for index in self.ours.end_step() if index not in may_change
        ]

    def _look_for_cache(self, actual: Tensor, expected: Tensor) -> None:
        corners = torch.stack([_corner(actual), _corner(expected)])
        if self._last_output is not None:
            ours_repeats, reference_repeats = (corners == self._last_output).all(1).tolist()
            if ours_repeats and not reference_repeats:
                self.faults.append("returns a cached output: new inputs gave the last call's result")
        self._last_output = corners

    def _backward(
        self, stage: str, grads: dict[int, Tensor], reference: _Run, oracle: _Run, probe: TieProbe
    ) -> None:
        names = [name for name, parameter in self.reference.named_parameters() if parameter.requires_grad]

        def gradients(model: nn.Module, run: _Run) -> dict[str, Tensor]:
            outputs = [run.outputs[index] for index in grads]
            typed = [grad.to(output.dtype) for grad, output in zip(grads.values(), outputs, strict=True)]
            return gradients_of(outputs, leaves_of(model, run.inputs, names), typed)

        truth = gradients(self.oracle, oracle)
        if (scale := loss_scale(truth.values(), self.case.dtype)) != 1:
            grads = {index: grad * scale for index, grad in grads.items()}
            truth = {name: gradient * scale for name, gradient in truth.items()}
        wanted = gradients(self.reference, reference)
        found, dy_is_intact = self.ours.backward(grads, names)
        if not dy_is_intact:
            self.faults.append("changes the gradient that it is given")
        comparisons = {name: self._comparison(stage, f"gradient of {name}") for name in truth}
        missing = [name for name in truth if name not in found]
        found |= {name: torch.zeros_like(truth[name]) for name in missing}
        for name, value in truth.items():
            comparisons[name].add(found[name], wanted.pop(name), value)
        allow_for_cancellation([comparisons[name] for name in names if name in comparisons])

        nudge = 0.0
        for seed in range(_NUDGE_PAIRS):
            if not self._ties_may_explain(stage, comparisons):
                break
            nudge = nudge or probe.nudge_for(
                *([y.detach() for y in run.outputs] for run in (reference, oracle))
            )
            for name, jump in probe.jumps(nudge, seed, grads, truth).items():
                allow_for_ties(comparisons[name], found[name] - truth[name], jump)
        for name in missing:
            if comparisons[name].share_of_limit > 1 and not comparisons[name].cancels:
                self.faults.append(f"has no backward for {name}")

    def _ties_may_explain(self, stage: str, gradients: dict[str, Comparison]) -> bool:
        """Whether a gradient fails while the outputs are near. Only then is the probe worth its time."""
        outputs = [
            c for c in self.comparisons.values() if c.stage == stage and c.quantity.startswith("output")
        ]
        is_near = all(output.share_of_limit < 10 for output in outputs)
        return is_near and any(gradient.share_of_limit > 1 for gradient in gradients.values())

    def _compare_buffers(
        self, stage: str, before: list[dict[str, Tensor]], after: list[dict[str, Tensor]]
    ) -> None:
        for name in before[0]:
            actual, expected, exact = (state[name] for state in after)
            self._comparison(stage, name).add(actual, expected, exact)
            if torch.equal(actual, before[0][name]) and not torch.equal(expected, before[1][name]):
                self.faults.append(f"does not update {name}")


def _corner(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(tensor.detach())[:4].flatten()[:4096].double()
