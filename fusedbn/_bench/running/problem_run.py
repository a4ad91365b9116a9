"""Runs KernelBench problems: processes prepare them side by side, and stand still while one is timed."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fusedbn import fused
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Failure, Result
from fusedbn._bench.running.entrant import Entrant
from fusedbn._bench.running.memory import Allowance, available_memory, lack_of_memory
from fusedbn._bench.running.prepare import Say
from fusedbn._bench.running.remote import Remote
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.case import Case, UsageError
from fusedbn._bench.suites.problems import Footprint, Problem
from fusedbn._bench.timing import timers
from fusedbn._bench.timing.contenders import EXPORTED, FORWARD, PEERS
from fusedbn._modelnew.export.single_file import export_written
from fusedbn.extensions.build import build_extensions, present_gpus
from fusedbn.extensions.catalogue import EXTENSIONS

# From so many BatchNorms on, each compilation takes long enough to deserve a process.
_SPLIT_FROM = 30
# For Inductor's compilers. A small problem's pool of them would only crowd the cores.
_NORMS_FOR_A_THREAD, _MOST_THREADS = 6, 12
_BYTES_OF_A_PROCESS = 700 << 20
ANY_MODEL = f"from fusedbn import fused\nModelNew = {', '.join(f'fused.{name}' for name in fused.__all__)}\n"


@dataclasses.dataclass(eq=False)
class _Contest:
    """One problem."""

    case: Case
    footprint: Footprint
    result: Result
    shares: list["_Share"] = dataclasses.field(default_factory=list)
    started: float = 0.0

    def forward_bytes(self) -> int:
        """For all its contenders' parameters, and one forward, which keeps its results for a backward."""
        _, _, parameters, largest, total = self.footprint
        return self.case.dtype.itemsize * (6 * parameters + max(4 * largest, total))

    def check_bytes(self, batch: int | None = None) -> int:
        """For three training steps at once, one of them in float64."""
        _, own_batch, parameters, largest, total = self.footprint
        activations = (total + 2 * largest) * (batch / own_batch if batch else 1)
        return int((8 + 2 * self.case.dtype.itemsize) * (activations + 3 * parameters))


@dataclasses.dataclass(eq=False)
class _Share:
    """The contenders that one process holds."""

    contest: _Contest
    names: list[str]
    remote: Remote | None = None
    entrant: Any = None
    ready: list[str] | None = None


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
            ThreadPoolExecutor(2) as builders,
        ):
            self._autotuning = Path(folder, "autotuning")
            on_gpu = self._device.type == "cuda"
            self._builds = [builders.submit(build) for build in (builds(cases[0].dtype) if on_gpu else ())]
            contests = self._contests(cases)
            with ThreadPoolExecutor(self._workers) as pool:
                try:
                    futures = {pool.submit(self._prepare, share): share for share in _in_order(contests)}
                    left = None if budget is None else start + budget - time.monotonic()
                    yield from self._as_they_are_ready(futures, contests, left)
                finally:
                    self._end()
                    pool.shutdown(cancel_futures=True)
                    for share in (share for contest in contests for share in contest.shares):
                        self._close(share)

    def _contests(self, cases: Sequence[Case]) -> list[_Contest]:
        with contextlib.closing(Remote("the problems", self._device, self._options.timeout)) as remote:
            footprints = [Footprint()] * len(cases)
            with contextlib.suppress(Failure):  # The faulty file's own process will report it.
                for index, case in enumerate(cases):
                    footprints[index] = remote.call(Problem.footprint, case.task)
        peers, contests = self._options.peers, []
        compiled = ["compile", "backend"] if "compile" in peers else []
        others = [*{"eager"} & {*peers}, "ours", EXPORTED, "backend_alone"] if peers else [EXPORTED]
        for case, footprint in zip(cases, footprints, strict=True):
            path = case.task.path  # type: ignore[attr-defined]
            identity = case.describe() | {"kind": "problem", "group": path.parent.name, "name": path.stem}
            contest = _Contest(
                case,
                footprint,
                results.new_result(
                    identity | {"batch": footprint.batch or None, "output_errors": {}, "allclose_of": {}}
                ),
            )
            is_split = self._workers > 1 and footprint.norms >= _SPLIT_FROM
            groups = [others, *([name] for name in compiled)] if is_split else [others + compiled]
            contest.shares = [_Share(contest, names) for names in groups]
            contests.append(contest)
        return contests

    def _as_they_are_ready(
        self, futures: Mapping[Future[None], _Share], contests: list[_Contest], seconds: float | None
    ) -> Iterator[Result]:
        waiting = {contest: len(contest.shares) for contest in contests}
        with contextlib.suppress(concurrent.futures.TimeoutError):
            for future in concurrent.futures.as_completed(futures, seconds):
                contest = futures[future].contest
                if isinstance(future.exception(), UsageError) and len(contests) == 1:
                    future.result()
                elif error := future.exception():
                    results.record_error(contest.result, error)
                waiting[contest] -= 1
                if not waiting[contest]:
                    del waiting[contest]
                    self._say(f"[{len(contests) - len(waiting)}/{len(contests)}] {contest.case.group}")
                    yield self._finish(contest)
        self._end(keep=[s.remote for s in futures.values() if s.ready is not None])
        for contest in waiting:
            late = [name for share in contest.shares if share.ready is None for name in share.names]
            contest.result["notes"].append(
                f"{contest.case.group}: not ready within --budget: {', '.join(late)}"
            )
            if "checks" not in contest.result and contest.result["status"] == results.CORRECT:
                contest.result["status"] = results.SKIPPED
            yield self._finish(contest)

    def _end(self, keep: Sequence[Remote | None] = ()) -> None:
        with self._turn:
            self._ended = True
            for remote in self._live - {*keep}:
                remote.send_signal(signal.SIGKILL)

    def _prepare(self, share: _Share) -> None:
        contest = share.contest
        contest.started = contest.started or time.monotonic()
        if reason := lack_of_memory(contest.forward_bytes(), self._device, self._memory.total):
            raise UsageError(f"{contest.case.group} {reason}; shrink it with --batch")
        with self._turn:
            if self._ended:
                return
            remote = share.remote = Remote(contest.case.group, self._device, self._options.timeout)
            self._live.add(remote)
        try:
            threads = min(max(contest.footprint.norms // _NORMS_FOR_A_THREAD, 1), _MOST_THREADS)
            share.entrant = remote.create(
                Entrant, contest.case, self._options.seed, self._autotuning, threads
            )
            share.ready = self._enter_all(share)
        except BaseException:
            self._close(share)
            raise

    def _enter_all(self, share: _Share) -> list[str]:
        """The peers come first, since they need not wait for the kernels."""
        contest, names = share.contest, share.names
        if EXPORTED in names:
            text = share.entrant.write()
            if contest.case.task in self._destinations:
                results.write_into_folder(text, self._destinations[contest.case.task])
        ready = [name for name in names if name in PEERS and self._enters(share, name)]
        for build in self._builds:
            build.result()
        if EXPORTED in names:
            self._check(share)
        wanted = [name for name in names if name not in PEERS]
        if contest.result["failures"] and EXPORTED in wanted:
            wanted.remove(EXPORTED)
        ready += [name for name in wanted if self._enters(share, name)]
        if {*ready} - {"eager"}:
            with self._memory.taking(2 * contest.forward_bytes()):
                for key, found in share.entrant.outputs().items():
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

    def _enters(self, share: _Share, name: str) -> bool:
        self._say(f"{share.contest.case.group}: preparing {name}")
        try:
            with self._memory.taking(share.contest.forward_bytes()):
                share.entrant.enter(name)
        except Failure as failure:
            # Inductor traces the backward too, and some problems overwrite what theirs needs.
            is_excused = name == "compile" or (name == "backend" and "inplace operation" in failure.args[1])
            if not is_excused or not failure.args[1]:  # Only an exception leaves the process usable.
                raise
            note = f"{share.contest.case.group}: {name} {failure}, so it is left out"
            share.contest.result["notes"].append(note)
            return False
        return True

    def _check(self, share: _Share) -> None:
        contest, verdict = share.contest, None
        room = self._memory.total // (2 if self._workers > 1 else 1)
        halved = [
            contest.footprint.batch >> shift for shift in range(1, contest.footprint.batch.bit_length() - 1)
        ]
        batches: list[int | None] = [None, *halved]
        for batch in [batch for batch in batches[:-1] if contest.check_bytes(batch) <= room] + batches[-1:]:
            self._say(f"{contest.case.group}: checking")
            try:
                with self._memory.taking(contest.check_bytes(batch)):
                    verdict = share.entrant.check(batch)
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
            if "ours" in (contest.shares[0].ready or ()):
                result["timing"][FORWARD] = self._time(contest)
        except Failure as failure:
            results.record_error(result, failure)
        for share in (share for share in contest.shares if share.ready is not None):
            self._close(share)
        seconds = time.monotonic() - contest.started if contest.started else 0
        # A copy, since a process that the budget has ended may yet report to the original.
        return copy.deepcopy(result) | {
            "allclose": result["allclose_of"].get(EXPORTED),
            "seconds": round(seconds, 2),
        }

    def _time(self, contest: _Contest) -> dict[str, Any]:
        shares = [share for share in contest.shares if share.ready]
        with (
            self._memory.taking(contest.forward_bytes() * len(shares)),
            self._alone([s.remote for s in shares]),
        ):
            watches = {
                name: share.remote.create(Entrant.stopwatch, share.entrant, name)
                for share in shares
                for name in share.ready or ()
                if share.remote
            }
            entries = {name: {"wall_us": times} for name, times in timers.cold_times(watches).items()}
        method = "events" if self._device.type == "cuda" else "wall"
        return {"method": method, "contenders": entries, "ratios": results.ratios(entries)}

    @contextlib.contextmanager
    def _alone(self, running: Sequence[Remote | None]) -> Iterator[None]:
        with self._turn:
            others = self._live - {*running}
            try:
                for remote in others:
                    remote.send_signal(signal.SIGSTOP)
                yield
            finally:
                for remote in others:
                    remote.send_signal(signal.SIGCONT)

    def _close(self, share: _Share) -> None:
        with self._turn:
            if share.remote in self._live:
                self._live.remove(share.remote)
                share.remote.close()


def _in_order(contests: Sequence[_Contest]) -> list[_Share]:
    """The longest compilations first. Then the small problems, so that a budget costs few results."""

    def rank(share: _Share) -> tuple[int, int]:
        norms = share.contest.footprint.norms
        return (1, norms) if EXPORTED in share.names else (0, -norms)

    return sorted((share for contest in contests for share in contest.shares), key=rank)


def builds(dtype: torch.dtype) -> list[Callable[[], object]]:
    """Of the package's kernels, and of the copy that all exported files share. On demand they would queue."""
    context: dict[str, Any] = {}
    exec(export_written(ANY_MODEL), context)
    used = [name for name, paths in EXTENSIONS.items() if paths[0] in context["SOURCES"]]
    names = [name for name in used if name != "conv1x1" or dtype.itemsize == 2]
    pairs = (build_extensions, present_gpus), (context["build_extensions"], context["present_gpus"])
    return [functools.partial(build, names, gpus()) for build, gpus in pairs]
