"""Runs KernelBench problems: processes prepare them side by side, and stand still while one is timed."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Failure, Result
from fusedbn._bench.running.entrant import Entrant
from fusedbn._bench.running.memory import Allowance, available_memory, lack_of_memory
from fusedbn._bench.running.prepare import Say
from fusedbn._bench.running.remote import Remote
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.case import Case, UsageError
from fusedbn._bench.suites.problems import Footprint, Problem
from fusedbn._bench.timing.contenders import EAGER_GRAPH, EXPORTED, FORWARD, PEERS
from fusedbn._modelnew.export.single_file import export_written
from fusedbn._torch import BACKEND_REGISTRY
from fusedbn.extensions.catalogue import EXTENSIONS

# For Inductor's compilers. A small problem's pool of them would only crowd the cores.
_NORMS_FOR_A_THREAD, _MOST_THREADS = 6, 12
_BYTES_OF_A_PROCESS = 700 << 20
# A file with every fusion that the problems are likely to need. Any other is built when it is first called.
_ANY_MODEL = """
from fusedbn import fused
ModelNew = fused.batch_norm, fused.gated, dict(max_pool=0, average_pool=0, centers=0, defer_for=0)
"""
_ANY_WEIGHTS = [(8, 8), (8, 8, 1, 1), (8, 1, 3, 3)]
_ONLY_16_BITS = ("conv1x1", "stored1x1", "stem")
# The processes are forked from one that has imported these, which takes several seconds.
_IMPORTED = (
    "fusedbn._bench.running.entrant",
    "fusedbn._bench.running.remote",
    "fusedbn._modelnew.model_file",
    BACKEND_REGISTRY,
)


@dataclasses.dataclass(eq=False)
class _Contest:
    """One problem."""

    case: Case
    footprint: Footprint
    result: Result
    remote: Remote | None = None
    entrant: Any = None
    ready: list[str] | None = None  # the contenders to time
    started: float = 0.0
    kept_bytes: int = 0

    def forward_bytes(self) -> int:
        """For all its contenders' parameters, and one forward, which keeps its results for a backward."""
        _, _, parameters, largest, total = self.footprint
        return self.case.dtype.itemsize * (6 * parameters + max(4 * largest, total))

    def check_bytes(self, batch: int | None = None) -> int:
        """For three training steps at once, one of them in float64."""
        _, own_batch, parameters, largest, total = self.footprint
        activations = (total + 2 * largest) * (batch / own_batch if batch else 1)
        return int((8 + 2 * self.case.dtype.itemsize) * (activations + 3 * parameters))


class ProblemRun:
    def __init__(
        self, device: torch.device, options: Options, workers: int, say: Say, destinations: Mapping[Any, Path]
    ) -> None:
        self._device, self._options, self._workers, self._say = device, options, workers, say
        self._destinations = destinations
        free = available_memory(device)
        self._memory = Allowance(max(int(0.9 * free) - workers * _BYTES_OF_A_PROCESS, free // 4))
        self._live: set[Remote] = set()
        self._turn = threading.Lock()  # held to start or end a process, and to time
        self._ended = False

    def results(self, cases: Sequence[Case], budget: float | None) -> Iterator[Result]:
        """Yields each problem's result as soon as it is known."""
        start = time.monotonic()
        with (
            tempfile.TemporaryDirectory(prefix="fusedbn-bench-") as folder,
            ThreadPoolExecutor(1) as builder,
            ThreadPoolExecutor(self._workers) as pool,
        ):
            self._autotuning = Path(folder, "autotuning")
            self._build = builder.submit(build_ahead, cases[0].dtype) if self._device.type == "cuda" else None
            # The longest first, so that all end together. With a budget the shortest, so that it costs few.
            contests = sorted(self._contests(cases), key=lambda it: it.footprint.norms, reverse=not budget)
            try:
                futures = {pool.submit(self._prepare, contest): contest for contest in contests}
                left = None if budget is None else start + budget - time.monotonic()
                yield from self._as_they_are_ready(futures, left)
            finally:
                self._end()
                pool.shutdown(cancel_futures=True)
                for contest in contests:
                    self._close(contest)

    def _new_process(self, name: str, device: torch.device) -> Remote:
        return Remote(name, device, self._options.timeout, _IMPORTED)

    def _contests(self, cases: Sequence[Case]) -> list[_Contest]:
        with contextlib.closing(self._new_process("the problems", torch.device("cpu"))) as remote:
            footprints = [Footprint()] * len(cases)
            with contextlib.suppress(Failure):  # The faulty file's own process will report it.
                for index, case in enumerate(cases):
                    footprints[index] = remote.call(Problem.footprint, case.task)
        contests = []
        for case, footprint in zip(cases, footprints, strict=True):
            problem: Any = case.task
            identity = case.describe() | {
                "kind": "problem",
                "group": problem.path.parent.name,
                "name": problem.path.stem,
            }
            identity |= {"batch": footprint.batch or None, "cuda_graph": problem.cuda_graph}
            result = results.new_result(identity | {"output_errors": {}, "allclose_of": {}})
            contests.append(_Contest(case, footprint, result))
        return contests

    def _as_they_are_ready(
        self, futures: Mapping[Future[None], _Contest], seconds: float | None
    ) -> Iterator[Result]:
        waiting = list(futures.values())
        with contextlib.suppress(concurrent.futures.TimeoutError):
            for future in concurrent.futures.as_completed(futures, seconds):
                contest = futures[future]
                if isinstance(future.exception(), UsageError) and len(futures) == 1:
                    future.result()
                elif error := future.exception():
                    results.record_error(contest.result, error)
                waiting.remove(contest)
                self._say(f"[{len(futures) - len(waiting)}/{len(futures)}] {contest.case.group}")
                yield self._finish(contest)
        self._end(keep=[contest.remote for contest in waiting if contest.ready is not None])
        for contest in waiting:
            if contest.ready is None:
                contest.result["notes"].append(f"{contest.case.group}: not ready within --budget")
            if "checks" not in contest.result and contest.result["status"] == results.CORRECT:
                contest.result["status"] = results.SKIPPED
            yield self._finish(contest)

    def _end(self, keep: Sequence[Remote | None] = ()) -> None:
        with self._turn:
            self._ended = True
            for remote in self._live - {*keep}:
                remote.send_signal(signal.SIGKILL)

    def _prepare(self, contest: _Contest) -> None:
        contest.started = time.monotonic()
        if reason := lack_of_memory(contest.forward_bytes(), self._device, self._memory.total):
            raise UsageError(f"{contest.case.group} {reason}; shrink it with --batch")
        with self._turn:
            if self._ended:
                return
            remote = contest.remote = self._new_process(contest.case.group, self._device)
            self._live.add(remote)
        try:
            threads = min(max(contest.footprint.norms // _NORMS_FOR_A_THREAD, 1), _MOST_THREADS)
            contest.entrant = remote.create(
                Entrant, contest.case, self._options.seed, self._autotuning, threads
            )
            contest.ready = self._enter_all(contest)
        except BaseException:
            self._close(contest)
            raise

    def _enter_all(self, contest: _Contest) -> list[str]:
        """The peers come first, since they need not wait for the kernels."""
        text, peers = contest.entrant.write(), list(self._options.peers)
        if contest.case.task in self._destinations:
            results.write_into_folder(text, self._destinations[contest.case.task])
        peers += [EAGER_GRAPH] * ("eager" in peers and contest.result["cuda_graph"])
        ready = [name for name in peers if self._enters(contest, name)]
        if self._build:
            self._build.result()
        self._check(contest)
        if not contest.result["failures"] and self._enters(contest, EXPORTED):
            ready.append(EXPORTED)
        if {EXPORTED, "compile"} & {*ready}:
            with self._memory.taking(2 * contest.forward_bytes()):
                for key, found in contest.entrant.outputs().items():
                    contest.result[key] |= found
        return [name for name in ready if not self._is_wrong_as_timed(contest, name)]

    def _is_wrong_as_timed(self, contest: _Contest, name: str) -> bool:
        """A peer stays one, whatever its error."""
        result = contest.result
        if (share_of_limit := result["output_errors"].get(name, 0)) <= 1:
            return False
        excess = f"at the size that is timed, the error of {name}'s output is {share_of_limit:.3g}x the limit"
        if name in PEERS:
            result["notes"].append(f"{contest.case.group}: {excess}")
            return False
        result["failures"].append(excess)
        if result["status"] == results.CORRECT:
            result["status"] = results.WRONG
        return True

    def _enters(self, contest: _Contest, name: str) -> bool:
        self._say(f"{contest.case.group}: preparing {name}")
        try:
            with self._memory.taking(contest.forward_bytes()):
                contest.entrant.enter(name)
                if name == "compile" and contest.result["cuda_graph"]:  # Its graphs keep their memory.
                    contest.kept_bytes = contest.forward_bytes()
                    self._memory.set_aside(contest.kept_bytes)
        except Failure as failure:
            # Inductor traces the backward too, and some problems overwrite what theirs needs.
            if name != "compile" or not failure.args[1]:  # Only an exception leaves the process usable.
                raise
            contest.result["notes"].append(f"{contest.case.group}: {name} {failure}, so it is left out")
            return False
        return True

    def _check(self, contest: _Contest) -> None:
        verdict = None
        room = self._memory.total // (2 if self._workers > 1 else 1)
        halved = [
            contest.footprint.batch >> shift for shift in range(1, contest.footprint.batch.bit_length() - 1)
        ]
        batches: list[int | None] = [None, *halved]
        for batch in [batch for batch in batches[:-1] if contest.check_bytes(batch) <= room] + batches[-1:]:
            self._say(f"{contest.case.group}: checking")
            try:
                with self._memory.taking(contest.check_bytes(batch)):
                    verdict = contest.entrant.check(batch)
                break
            except Failure as failure:  # The need is only an estimate.
                if "OutOfMemoryError" not in str(failure) or batch == batches[-1]:
                    raise
        assert verdict is not None
        for key in ("notes", "failures"):
            contest.result[key] += verdict.pop(key)
        contest.result.update(verdict)
        if contest.result["failures"] and contest.result["status"] == results.CORRECT:
            contest.result["status"] = results.WRONG

    def _finish(self, contest: _Contest) -> Result:
        result = contest.result
        try:
            if self._options.peers and EXPORTED in (contest.ready or ()):
                result["timing"][FORWARD] = self._time(contest)
        except Failure as failure:
            results.record_error(result, failure)
        if contest.ready is not None:
            self._close(contest)
        seconds = time.monotonic() - contest.started if contest.started else 0
        # A copy, since a process that the budget has ended may yet report to the original.
        return copy.deepcopy(result) | {
            "allclose": result["allclose_of"].get(EXPORTED),
            "seconds": round(seconds, 2),
        }

    def _time(self, contest: _Contest) -> dict[str, Any]:
        with self._memory.taking(contest.forward_bytes()), self._alone(contest.remote):
            # The kernels that the stopped processes have queued run on.
            if not contest.entrant.waits_for_idle_gpu():
                contest.result["notes"].append(
                    f"{contest.case.group}: timed while another process used the GPU"
                )
            entries = contest.entrant.times(contest.ready)
        method = "events" if self._device.type == "cuda" else "wall"
        return {"method": method, "contenders": entries, "ratios": results.ratios(entries)}

    @contextlib.contextmanager
    def _alone(self, running: Remote | None) -> Iterator[None]:
        with self._turn:
            others = self._live - {running}
            try:
                for remote in others:
                    remote.send_signal(signal.SIGSTOP)
                yield
            finally:
                for remote in others:
                    remote.send_signal(signal.SIGCONT)

    def _close(self, contest: _Contest) -> None:
        with self._turn:
            if contest.remote in self._live:
                self._live.remove(contest.remote)
                contest.remote.close()
                self._memory.set_aside(-contest.kept_bytes)


def any_file() -> dict[str, Any]:
    """Its names. All exported files share its build."""
    context: dict[str, Any] = {}
    exec(export_written(_ANY_MODEL, _ANY_WEIGHTS), context)
    return context


def build_ahead(dtype: torch.dtype) -> None:
    """All at once. On demand the extensions would queue, and each leave most cores idle."""
    file = any_file()
    names = [name for name, paths in EXTENSIONS.items() if {*paths} <= {*file["SOURCES"]}]
    names = [name for name in names if dtype.itemsize == 2 or name not in _ONLY_16_BITS]
    file["build_extensions"](names, file["present_gpus"]())
