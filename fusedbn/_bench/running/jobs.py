"""Runs the jobs in turn, each where its failure cannot take the others' results with it."""

import dataclasses
import os
import time
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Failure, Result
from fusedbn._bench.running import ranks
from fusedbn._bench.running.children import Children
from fusedbn._bench.running.memory import release_memory
from fusedbn._bench.running.network_run import run_network
from fusedbn._bench.running.prepare import Say, prepare
from fusedbn._bench.running.runner import Options, run_case
from fusedbn._bench.running.selection import Job, is_problem_file, too_large
from fusedbn._bench.suites.accuracy import Accuracy, measure_accuracy
from fusedbn._bench.suites.case import Case
from fusedbn._bench.suites.networks import Network

# A judge that starts a candidate gets this much longer than the candidate, to report its hang.
_GRACE_SECONDS = 20


class Session:
    def __init__(self, device: torch.device, options: Options, workers: int, say: Say) -> None:
        self.device = device
        self.options = options
        self.workers = workers
        self.say = say
        self._children: dict[int, Children] = {}  # by their number
        self._context_lost = False

    def run(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """Yields each job's result as soon as it is known."""
        refused = {job: reason for job in jobs if (reason := too_large(job, self.device))}
        try:
            runnable = [job for job in jobs if job not in refused]
            checked = prepare(runnable, self.options, self.workers, self.device, self.say)
            for index, job in enumerate(jobs):
                identity = job.describe()
                self.say(f"[{index + 1}/{len(jobs)}] {identity['group']}: {identity['name']}")
                start = time.perf_counter()
                if job in refused:
                    result = results.new_result(identity, results.SKIPPED)
                    result["notes"].append(f"{identity['name']} {refused[job]}.")
                else:
                    result = self._dispatch(job, checked.get(job))
                yield result | {"seconds": round(time.perf_counter() - start, 2)}
        finally:
            self._close(*self._children)
            if ranks.under_torchrun() and dist.is_initialized():
                dist.destroy_process_group()

    def _dispatch(self, job: Job, checked: Result | None) -> Result:
        if checked and checked["status"] != results.CORRECT:
            return checked
        distributed = isinstance(job, Case) and job.task.distributed
        if not distributed:
            self._close(ranks.LOCAL_RANKS)
        if ranks.under_torchrun():
            assert isinstance(job, Case | Network)
            return _run_rank(job, self.options, int(os.environ["RANK"]), None)
        if distributed or self._context_lost or _needs_own_process(job):
            return self._run_in_children(job, checked, ranks.LOCAL_RANKS if distributed else 1)
        result = _run_here(job, self.options, checked)
        try:
            torch.rand(1, device=self.device).item()
            release_memory(self.device)
        except RuntimeError:
            # A faulty kernel or a broken graph capture leaves CUDA unusable in this process.
            self._context_lost = True
        return result

    def _run_in_children(self, job: Job, checked: Result | None, count: int) -> Result:
        if count not in self._children:
            self._children[count] = Children(count, job.describe()["group"] if is_problem_file(job) else "")
        children = self._children[count]
        has_candidate = isinstance(job, Case) and job.candidate is not None
        limit = self.options.timeout, time.monotonic() + _GRACE_SECONDS * has_candidate
        try:
            if count == 1:
                (result,) = children.call(_run_here, [(job, self.options, checked)], *limit)
            else:
                assert isinstance(job, Case)
                store = str(children.folder / "store")
                cases = [
                    dataclasses.replace(job, device=ranks.device_of(job.device, r)) for r in range(count)
                ]
                arguments = [(case, self.options, r, store) for r, case in enumerate(cases)]
                result = children.call(_run_rank, arguments, *limit)[0]
        except Failure as failure:
            result = results.new_result(job.describe())
            results.record_error(result, failure)
        if result["status"] == results.ERROR or _needs_own_process(job):
            self._close(count)
        return result

    def _close(self, *counts: int) -> None:
        for count in counts:
            if count in self._children:
                self._children.pop(count).close()


def _needs_own_process(job: Job) -> bool:
    """A user's file may change anything, and a network's profiling slows every later launch."""
    if isinstance(job, Network):
        return job.device.type == "cuda" or job.recipe.library is None
    return is_problem_file(job)


def _run_here(job: Job, options: Options, checked: Result | None = None) -> Result:
    device = job.case.device if isinstance(job, Accuracy) else job.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    release_memory(device)
    if isinstance(job, Accuracy):
        return measure_accuracy(job, options.seed)
    return run_network(job, options, checked) if isinstance(job, Network) else run_case(job, options)


def _run_rank(case: Case | Network, options: Options, rank: int, store: str | None) -> Result:
    if not dist.is_initialized():
        ranks.join(case.device, rank, options.timeout, store)
    result = _run_here(case, options)
    if result["status"] == results.ERROR:
        # The other ranks may be waiting in a collective; ending this one gets them stopped.
        raise SystemExit(f"{result.get('traceback', '')}rank {rank} {result['failures'][-1]}")
    return result
