"""Judges a model against a float64 run of the reference."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedbn._bench.checking.compare import Comparison, Norms, norms_of
from fusedbn._bench.checking.diagnose import LARGE_MEAN, TRAINING, explain
from fusedbn._bench.checking.random_state import random_buffer, random_gradient, random_parameter
from fusedbn._bench.checking.relu_ties import Gates
from fusedbn._bench.checking.streams import hidden_work
from fusedbn._bench.suites.case import Case, Data, is_float, synchronize

Context = Callable[[], contextlib.AbstractContextManager[Any]]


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


def check(
    case: Case,
    seed: int,
    make: Callable[[], nn.Module] | None = None,
    context: Context = contextlib.nullcontext,
    steps: Sequence[Step] = STEPS,
) -> Verdict:
    """Judges the model from `make` (the case's own by default), running it inside `context`."""
    precision = _precision_flags()
    trial = _Trial(case, case.build(case.reference, seed), case.build(make or case.ours, seed), context)
    verdict = Verdict()
    try:
        mismatch = trial.compare_initial_state()
        verdict.allclose = trial.allclose()
        if mismatch:
            raise _Unusable(mismatch)
        trial.run(steps)
        if case.device.type == "cuda" and not trial.faults:
            with context():
                trial.faults += hidden_work(case, trial.ours)
    except _Unusable as fault:
        trial.faults.append(str(fault))
    if _precision_flags() != precision:
        trial.faults.insert(0, "changes a global TF32 setting, which also blunts the reference")
    verdict.comparisons = list(trial.comparisons.values())
    verdict.failures = [*dict.fromkeys(trial.faults), *explain(verdict.comparisons)]
    return verdict


def _precision_flags() -> tuple[bool, bool]:
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32"


class _Trial:
    """Three models in step: the one on trial, the reference, and the reference in float64 (the oracle)."""

    def __init__(self, case: Case, reference: nn.Module, ours: nn.Module, context: Context) -> None:
        self.case = case
        self.reference = reference
        self.ours = ours
        self.context = context
        self.faults: list[str] = []
        self.comparisons: dict[tuple[str, str], Comparison] = {}
        self._our_inputs: list[Any] = []
        self._last_output: Tensor | None = None

    def compare_initial_state(self) -> str | None:
        """Returns why the two models cannot be given the same parameters, if so."""
        ours, expected = self.ours.state_dict(), self.reference.state_dict()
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
        tolerance = 1e-2 if self.case.dtype.itemsize == 2 else 1e-4
        accepted = True
        for _ in range(2):
            inputs = self.case.inputs(Data.UNIFORM)
            expected = self.case.run(self.reference, inputs)
            for actual, wanted in zip(self._run_ours(inputs, expected), expected, strict=True):
                accepted &= torch.allclose(wanted, actual.to(wanted.dtype), tolerance, tolerance)
        return accepted

    def run(self, steps: Sequence[Step]) -> None:
        self.oracle = copy.deepcopy(self.reference).double()
        self._assign({name: random_buffer(name, buffer) for name, buffer in self._buffers_of(self.reference)})
        for step in steps:
            self._assign({name: random_parameter(p) for name, p in self.reference.named_parameters()})
            before = [{n: b.clone() for n, b in self._buffers_of(m)} for m in (self.ours, self.reference)]
            for model in self._models():
                model.train(step.training)
            with torch.set_grad_enabled(self.case.differentiable):
                self._step(step)
            self._compare_buffers(step.stage, *before)
        self._our_inputs.clear()
        self._allow_for_cancellation()

    def _models(self) -> tuple[nn.Module, nn.Module, nn.Module]:
        return self.ours, self.reference, self.oracle

    def _buffers_of(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        parameters = dict(self.reference.named_parameters(remove_duplicate=False))
        return [(name, tensor) for name, tensor in model.state_dict().items() if name not in parameters]

    def _assign(self, values: dict[str, Tensor]) -> None:
        # Through .data, so that neither address nor version tells a cache that anything has changed.
        for model in self._models():
            state = model.state_dict()
            for name, value in values.items():
                state[name].data.copy_(value)

    def _comparison(self, stage: str, quantity: str) -> Comparison:
        computed_in = self.case.dtype if self.case.task.autocast else None
        return self.comparisons.setdefault((stage, quantity), Comparison(stage, quantity, computed_in))

    def _run_ours(self, inputs: Sequence[Any], expected: Sequence[Tensor]) -> list[Tensor]:
        synchronize(self.case.device)
        with self.context():
            outputs = self.case.run(self.ours, inputs)
        synchronize(self.case.device)
        shapes, wanted = ([tuple(tensor.shape) for tensor in tensors] for tensors in (outputs, expected))
        if shapes != wanted:
            raise _Unusable(f"returns tensors of shapes {shapes}, not {wanted}")
        for actual, tensor in zip(outputs, expected, strict=True):
            if actual.device != tensor.device:
                raise _Unusable(f"returns a tensor on {actual.device}, not on {tensor.device}")
            if actual.dtype != tensor.dtype:
                self.faults.append(f"returns {actual.dtype}, not {tensor.dtype}")
        return outputs

    def _deliver(self, inputs: list[Any]) -> list[Any]:
        """The model's own copy of the inputs: new values, at the addresses of the last step."""
        held, self._our_inputs = self._our_inputs or [None] * len(inputs), []
        for old, value in zip(held, inputs, strict=True):
            if not isinstance(value, Tensor):
                self._our_inputs.append(value)
            elif old is None or old.shape != value.shape:
                self._our_inputs.append(value.clone())
            else:
                old.data.copy_(value)
                self._our_inputs.append(old)
        return self._our_inputs

    def _step(self, step: Step) -> None:
        drawn = self.case.inputs(step.data)
        inputs = [
            self._deliver(drawn),
            drawn,
            [v.to(torch.float64, copy=True) if is_float(v) else v for v in drawn],
        ]
        for value in (value for values in inputs for value in values if is_float(value)):
            value.requires_grad_(self.case.differentiable)
        expected = self.case.run(self.reference, drawn)
        actual = self._run_ours(inputs[0], expected)
        # PyTorch's own float64 kernels are open to inspection; cuDNN's are not.
        with Gates() as gates, torch.backends.cudnn.flags(enabled=False):
            exact = self.case.run(self.oracle, inputs[2])
        for index, tensors in enumerate(zip(actual, expected, exact, strict=True)):
            self._comparison(step.stage, "output" if len(exact) == 1 else f"output {index}").add(*tensors)
        self._look_for_cache(actual[0], expected[0])
        if self.case.differentiable and any(output.requires_grad for output in exact):
            self._backward(step.stage, inputs, [actual, expected, exact], gates)
        for index, (after, original) in enumerate(zip(inputs[0], drawn, strict=True)):
            if isinstance(original, Tensor) and not torch.equal(after, original):
                self.faults.append(f"changes its input {index}")

    def _look_for_cache(self, actual: Tensor, expected: Tensor) -> None:
        corners = torch.stack([_corner(actual), _corner(expected)])
        if self._last_output is not None:
            ours_repeats, reference_repeats = (corners == self._last_output).all(1).tolist()
            if ours_repeats and not reference_repeats:
                self.faults.append("returns a cached output: new inputs gave the last call's result")
        self._last_output = corners

    def _backward(
        self, stage: str, inputs: list[list[Any]], outputs: list[list[Tensor]], gates: Gates
    ) -> None:
        tracked = [index for index, output in enumerate(outputs[2]) if output.requires_grad]
        actual, expected, exact = ([tensors[index] for index in tracked] for tensors in outputs)
        if not all(output.requires_grad for output in actual):
            self.faults.append("has no backward: the output is cut off from autograd (see --forward-only)")
            return
        grads = [random_gradient(output) for output in expected]
        for grad, *tensors in zip(grads, exact, actual, expected, strict=True):
            gates.silence(grad, *tensors)
        names = [name for name, parameter in self.reference.named_parameters() if parameter.requires_grad]
        leaves = [
            {f"input {index}": value for index, value in enumerate(values) if is_float(value)}
            | {name: model.state_dict(keep_vars=True)[name] for name in names}
            for model, values in zip(self._models(), inputs, strict=True)
        ]
        inner_gates = gates.any_left()
        truth = _gradients(exact, leaves[2], [grad.double() for grad in grads], retain=inner_gates)
        if inner_gates:
            gates.flipped = True
            for name, flipped in _gradients(exact, leaves[2], [grad.double() for grad in grads]).items():
                comparison = self._comparison(stage, f"gradient of {name}")
                comparison.allowance = comparison.allowance.pooled(norms_of(2 * (flipped - truth[name])))
        wanted = _gradients(expected, leaves[1], grads)
        our_grads = [grad.to(output.dtype, copy=True) for grad, output in zip(grads, actual, strict=True)]
        synchronize(self.case.device)
        with self.context():
            found = _gradients(actual, leaves[0], our_grads)
        synchronize(self.case.device)
        if not all(map(torch.equal, our_grads, grads)):
            self.faults.append("changes the gradient that it is given")
        for name, value in truth.items():
            comparison = self._comparison(stage, f"gradient of {name}")
            comparison.add(found[name] if name in found else torch.zeros_like(value), wanted[name], value)
            if name not in found and comparison.share_of_limit > 1 and not comparison.cancels:
                self.faults.append(f"has no backward for {name}")

    def _compare_buffers(self, stage: str, ours: dict[str, Tensor], reference: dict[str, Tensor]) -> None:
        states = [model.state_dict() for model in self._models()]
        for name in reference:
            actual, expected, exact = (state[name] for state in states)
            self._comparison(stage, name).add(actual, expected, exact)
            if torch.equal(actual, ours[name]) and not torch.equal(expected, reference[name]):
                self.faults.append(f"does not update {name}")

    def _allow_for_cancellation(self) -> None:
        """The gradient of a bias or a scale ahead of BatchNorm is all but zero, and its error is noise.

        It is held to the rounding of the model's largest parameter gradient instead of its own.
        """
        names = {f"gradient of {name}" for name, _ in self.reference.named_parameters()}
        gradients = [comparison for comparison in self.comparisons.values() if comparison.quantity in names]
        for comparison in gradients:
            # In float64 the reference is the oracle, so its noise cannot be seen.
            if comparison.cancels or comparison.reference_error.largest == 0:
                largest = max(other.size.largest for other in gradients if other.stage == comparison.stage)
                noise = comparison.floor * largest
                comparison.allowance = comparison.allowance.pooled(Norms(noise, noise))


def _corner(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(tensor.detach())[:4].flatten()[:4096].double()


def _gradients(
    outputs: list[Tensor], leaves: dict[str, Tensor], grads: list[Tensor], retain: bool = False
) -> dict[str, Tensor]:
    names = [name for name, leaf in leaves.items() if leaf.requires_grad]
    found = torch.autograd.grad(outputs, [leaves[name] for name in names], grads, retain, allow_unused=True)
    return {name: grad for name, grad in zip(names, found, strict=True) if grad is not None}
