"""The slow work ahead of any timing, done side by side: building extensions and warming torch.compile."""

import contextlib
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from typing import Any

import torch

from fusedbn._bench.reporting.results import Result, brief, new_result, record_error
from fusedbn._bench.running import ranks
from fusedbn._bench.running.memory import release_memory
from fusedbn._bench.running.network_run import check_in_float64, compile_form
from fusedbn._bench.running.runner import Options, compile_peer, peers_of
from fusedbn._bench.running.selection import Job
from fusedbn._bench.suites.accuracy import Accuracy
from fusedbn._bench.suites.case import Case
from fusedbn._bench.suites.networks import Network
from fusedbn._bench.timing.steps import WITH_INDUCTOR
from fusedbn._torch import inductor_settings, wrap_inductor_autotuning
from fusedbn.extensions import loader
from fusedbn.extensions.build import build_extensions, present_gpus
from fusedbn.extensions.catalogue import FUSIONS

Say = Callable[[str], None]


def prepare(
    jobs: Sequence[Job], options: Options, workers: int, device: torch.device, say: Say
) -> dict[Job, Result]:
    """Returns what is already known of some jobs: a network's check, or a failed build."""
    work = _work(jobs, options) if workers > 1 and not ranks.under_torchrun() else []
    if len(work) < 2:
        return _build(jobs, device, say)
    context = multiprocessing.get_context("spawn")
    checked = {}
    with ProcessPoolExecutor(
        min(workers, len(work)), context, _start_worker, (device, context.Lock())
    ) as pool:
        try:
            futures: dict[Future[Any], Job] = {
                pool.submit(function, job, options): job for function, job in work
            }
            failed = _build(jobs, device, say)
            say(f"compiling {len(work)} models in {min(workers, len(work))} processes")
            if "compile" in options.peers:
                _start_compiler(device)
            for future in as_completed(futures):
                if error := future.exception():
                    say(f"could not prepare {futures[future].describe()['name']}: {brief(error)}")
                elif future.result():
                    checked[futures[future]] = future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return checked | failed


def _work(jobs: Sequence[Job], options: Options) -> list[tuple[Callable[..., Any], Job]]:
    """The longest work comes first."""
    networks = [job for job in jobs if isinstance(job, Network)]
    cases = [
        job for job in jobs if isinstance(job, Case) and job.shape and "compile" in peers_of(job, options)
    ]
    work: list[tuple[Callable[..., Any], Job]] = []
    for name in WITH_INDUCTOR if "compile" in options.peers else ():
        work += [(functools.partial(_warm, contender=name), network) for network in networks]
    work += [(check_in_float64, network) for network in networks]
    return work + [(_warm, case) for case in cases]


def _build(jobs: Sequence[Job], device: torch.device, say: Say) -> dict[Job, Result]:
    """Returns an error for each job whose kernels do not build, which saves trying again for each."""
    if device.type != "cuda":
        return {}
    names = {name for job in jobs for name in _extensions(job)}
    missing = sorted(name for name in names if not loader.is_built(name))
    if missing:
        say(f"building the CUDA extensions, once: {', '.join(missing)}")
        with contextlib.suppress(Exception):  # the loop below finds out which one fails
            build_extensions(missing, present_gpus())
    failed = {}
    for name in missing:
        try:
            loader.load_extension(name)
        except Exception as error:
            for job in (job for job in jobs if name in _extensions(job)):
                failed[job] = new_result(job.describe())
                record_error(failed[job], error)
    return failed


def _extensions(job: Job) -> list[str]:
    if isinstance(job, Case):
        return [] if job.candidate else list(job.task.extensions)
    return ["batch_norm", *(["bn_backward"] if isinstance(job, Accuracy) else FUSIONS)]


def _start_compiler(device: torch.device) -> None:
    """The first use of torch.compile in a process takes seconds, which are better spent while waiting."""
    with contextlib.suppress(Exception):  # a compiler that cannot run is reported with each case
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker(device: torch.device, lock: Any) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    autotune_in_turn(lock)


def autotune_in_turn(lock: Any) -> None:
    """Inductor caches which kernel was fastest. Workers that measured at once would handicap the peer."""

    def one_at_a_time(benchmark: Callable[..., Any]) -> Callable[..., Any]:
        def benchmark_alone(*args: Any, **kwargs: Any) -> Any:
            with lock:
                return benchmark(*args, **kwargs)

        return benchmark_alone

    wrap_inductor_autotuning(one_at_a_time)


def _warm(job: Case | Network, options: Options, contender: str = "compile") -> None:
    if isinstance(job, Network):
        compile_form(job, options, contender)
    else:
        # A layer has a few kernels only: a pool of compilers in each worker would just crowd the cores.
        with inductor_settings(compile_threads=1):
            compile_peer(job, options)
    torch.compiler.reset()
    release_memory(job.device)
