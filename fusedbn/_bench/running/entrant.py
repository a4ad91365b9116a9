"""A problem's contenders, in a process of their own: written, checked, compiled and timed."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from types import MethodType
from typing import Any, cast

import torch
from filelock import FileLock
from torch import Tensor, nn

from fusedbn import fused
from fusedbn._bench.checking.check import check, kernelbench_accepts
from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.stepping import widened, without_tf32
from fusedbn._bench.running.conditions import Judged, judged_case
from fusedbn._bench.running.memory import release_memory
from fusedbn._bench.running.prepare import autotune_in_turn
from fusedbn._bench.running.runner import record_of
from fusedbn._bench.suites.case import Case, Data
from fusedbn._bench.suites.problems import Problem
from fusedbn._bench.suites.user_files import read_file, seed_everything
from fusedbn._bench.timing import timers
from fusedbn._bench.timing.contenders import EAGER_GRAPH, EXPORTED, WITHOUT_TF32
from fusedbn._replay.calls import replays_of
from fusedbn._torch import inductor_settings

# One that warms up, one that records, and one for each further graph.
_CALLS_TO_RECORD = 3


class Entrant:
    """Between its methods it holds only its models, so that other processes can have the device's memory."""

    def __init__(self, case: Case, seed: int, autotuning: Path, compile_threads: int) -> None:
        assert isinstance(case.task, Problem)
        self._problem, self._case, self._seed = case.task, case, seed
        self._forward_case = dataclasses.replace(case, gradients=False)
        self._compile_threads = compile_threads
        self._autotuning = autotuning
        self._models: dict[str, Any] = {}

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
            judged = cast(Judged, case.task)
            record = record_of(check(case, self._seed, lambda: judged.adjusted(self._exported(case))))
        release_memory(case.device)
        del record["allclose"]  # KernelBench's verdict is of its own conditions, and `outputs` gives it.
        return record | {"notes": [f"{self._problem.name}: {note}" for note in notes]}

    def _exported(self, case: Case) -> nn.Module:
        return self._model_new(*case.task.init_inputs(case))

    def enter(self, name: str) -> None:
        """Makes the contender and calls it, which compiles it and records any graph."""
        case = self._forward_case
        model: Any = case.build(
            (lambda: self._exported(case)) if name == EXPORTED else case.reference, self._seed
        )
        if name == EAGER_GRAPH:
            model.forward = MethodType(fused.cuda_graph(type(model).forward), model)
        elif name == "compile":
            autotune_in_turn(FileLock(self._autotuning))
            mode = "reduce-overhead" if self._problem.cuda_graph else None
            model = torch.compile(model, dynamic=False, mode=mode)
            model = _as_steps(model) if mode else model
        inputs = case.inputs(Data.UNIFORM)
        with self._compiling(name), torch.enable_grad():
            # The replayed peer records when it is timed, since a graph keeps its memory.
            for _ in range(_CALLS_TO_RECORD if self._problem.cuda_graph and name != EAGER_GRAPH else 1):
                case.run(model, inputs)
        del inputs
        self._models[name] = model
        release_memory(case.device)

    def _compiling(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Inductor takes a second to import, which a run without it is spared."""
        return (
            inductor_settings(compile_threads=self._compile_threads)
            if name == "compile"
            else contextlib.nullcontext()
        )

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
        for name in (name for name in self._models if name not in ("eager", EAGER_GRAPH)):
            comparison, actual = Comparison("training", "output", rounds_as), outputs(self._models[name])
            for tensors in zip(actual, expected, exact, strict=True):
                comparison.add(*tensors)
            shares[name] = comparison.share_of_limit
            accepted[name] = kernelbench_accepts(actual, expected, case.dtype)
            del actual
        return {"output_errors": shares, "allclose_of": accepted}

    def waits_for_idle_gpu(self) -> bool:
        """False if it gives up."""
        return self._case.device.type != "cuda" or timers.becomes_idle(self._case.device)

    def times(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """For each contender, its entry in the results."""
        case, models = self._forward_case, {name: self._models[name] for name in names}
        calls = {name: lambda inputs, model=model: model(*inputs) for name, model in models.items()}
        inputs = case.inputs(Data.UNIFORM)
        with torch.enable_grad():
            for name in [*names] * _CALLS_TO_RECORD:
                with self._compiling(name):
                    calls[name](inputs)
            times = timers.cold_times(timers.stopwatches(calls, [inputs], case.device))
            entries: dict[str, dict[str, Any]] = {name: {"wall_us": times[name]} for name in names}
            for name in {EXPORTED, EAGER_GRAPH} & {*names} if self._problem.cuda_graph else ():
                before = replays_of(models[name])
                calls[name](inputs)
                entries[name]["replayed"] = replays_of(models[name]) > before
        return entries


def _as_steps(compiled: Any) -> Any:
    """Otherwise torch.compile's graphs would wait for a backward that never comes, and not be replayed."""

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    return call
