"""Some of a problem's contenders, in a process of their own: written, checked, compiled and timed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

import fusedbn
from fusedbn._bench.checking.check import check, kernelbench_accepts
from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.stepping import widened, without_tf32
from fusedbn._bench.running.conditions import judged_case
from fusedbn._bench.running.memory import release_memory
from fusedbn._bench.running.prepare import autotune_in_turn
from fusedbn._bench.running.runner import record_of
from fusedbn._bench.suites.case import Case, Data
from fusedbn._bench.suites.problems import Problem, without_dropout
from fusedbn._bench.suites.user_files import read_file, seed_everything
from fusedbn._bench.timing import timers
from fusedbn._bench.timing.contenders import EXPORTED, WITHOUT_TF32
from fusedbn._torch import inductor_settings

_FORMS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "compile": functools.partial(torch.compile, dynamic=False),
    "ours": fusedbn.convert,
    "backend": functools.partial(torch.compile, dynamic=False, backend="fusedbn"),
    "backend_alone": functools.partial(
        torch.compile, dynamic=False, backend="fusedbn", options={"inductor": False}
    ),
}


class Entrant:
    """Between its methods it holds only its models, so that other processes can have the device's memory."""

    def __init__(self, case: Case, seed: int, autotuning: Path, compile_threads: int) -> None:
        assert isinstance(case.task, Problem)
        self._problem, self._case, self._seed = case.task, case, seed
        self._forward_case = dataclasses.replace(case, gradients=False)
        self._compile_threads = compile_threads
        self._autotuning: Path | None = autotuning
        self._models: dict[str, Any] = {}
        self._inputs: list[Any] = []

    def write(self) -> str:
        """Runs the file as KernelBench does: as text, in the namespace that the problem has run in."""
        text, context = self._problem.exported(), dict[str, Any]()
        exec(read_file(self._problem.path), context)
        exec(text, context)
        self._model_new = context["ModelNew"]
        self._channels_last = "memory_format=torch.channels_last" in text.partition("class ModelNew")[2]
        return text

    def check(self, batch: int | None) -> dict[str, Any]:
        """The verdict on the exported file, as the keys of a result."""
        release_memory(self._case.device)  # An earlier try may have run out of it.
        with without_tf32():
            case, notes = judged_case(self._case, self._seed, batch, self._channels_last)
            record = record_of(check(case, self._seed, lambda: without_dropout(self._exported(case))))
        release_memory(case.device)
        del record["allclose"]  # KernelBench's verdict is of its own conditions, and `outputs` gives it.
        return record | {"notes": [f"{self._problem.name}: {note}" for note in notes]}

    def _exported(self, case: Case) -> nn.Module:
        return self._model_new(*case.task.init_inputs(case))

    def enter(self, name: str) -> None:
        """Makes the contender and calls it once, which compiles it."""
        case = self._forward_case
        if name == EXPORTED:
            model = case.build(lambda: self._exported(case), self._seed)
        else:
            model = _FORMS[name](case.build(case.reference, self._seed))
        if name in ("compile", "backend") and self._autotuning:
            autotune_in_turn(FileLock(self._autotuning))
            self._autotuning = None
        with inductor_settings(compile_threads=self._compile_threads), torch.enable_grad():
            case.run(model, case.inputs(Data.UNIFORM))
        self._models[name] = model
        release_memory(case.device)

    @torch.no_grad()
    def outputs(self) -> dict[str, dict[str, Any]]:
        """At the size that is timed: the errors as shares of the limit, and KernelBench's verdicts."""
        found = self._compare_outputs()
        release_memory(self._case.device)
        return found

    def _compare_outputs(self) -> dict[str, dict[str, Any]]:
        case, shares, accepted = self._forward_case, {}, {}
        inputs, reference = case.inputs(Data.UNIFORM), case.build(case.reference, self._seed)

        def outputs(model: Any, inputs: Sequence[Any] = inputs) -> list[Tensor]:
            seed_everything(self._seed)
            with torch.set_grad_enabled(model is not reference):  # The contenders run as they are timed.
                return [output.detach() for output in case.run(model, inputs)]

        if EXPORTED in self._models:
            with without_tf32():
                pair = outputs(self._models[EXPORTED]), outputs(reference)
            accepted[WITHOUT_TF32] = kernelbench_accepts(*pair, case.dtype)
            del pair
        expected, exact = outputs(reference), outputs(reference.double(), widened(inputs))
        # Where cuDNN may take TF32, whose precision is float16's, it does so in some memory formats only.
        convolves = any("Conv" in type(layer).__name__ for layer in reference.modules())
        rounds_as = torch.float16 if convolves and case.device.type == "cuda" else None
        for name in (name for name in self._models if name != "eager"):
            comparison, actual = Comparison("training", "output", rounds_as), outputs(self._models[name])
            for tensors in zip(actual, expected, exact, strict=True):
                comparison.add(*tensors)
            shares[name] = comparison.share_of_limit
            accepted[name] = kernelbench_accepts(actual, expected, case.dtype)
            del actual
        return {"output_errors": shares, "allclose_of": accepted}

    def stopwatch(self, name: str) -> timers.Stopwatch:
        case, model = self._forward_case, self._models[name]
        self._inputs = self._inputs or case.inputs(Data.UNIFORM)
        call = torch.enable_grad()(lambda inputs: model(*inputs))
        with inductor_settings(compile_threads=self._compile_threads):
            for _ in range(2):
                call(self._inputs)
        # A process that has waited for its turn is slow at first, so a spare call leads each.
        return timers.stopwatches({name: call}, [self._inputs], case.device, wakes=True)[name]
