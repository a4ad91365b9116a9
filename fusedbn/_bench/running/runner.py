"""Runs one case: the check first, and the timing only if it passes. A candidate gets a process of its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fusedbn._bench.checking.check import STEPS, Create, Verdict, check, create_here
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.running import ranks
from fusedbn._bench.running.memory import lack_of_memory, release_memory
from fusedbn._bench.running.remote import Remote
from fusedbn._bench.suites.case import Case, UsageError, synchronize
from fusedbn._bench.suites.layers import OneRank
from fusedbn._bench.suites.tasks import ProblemFile
from fusedbn._bench.timing import contenders, timers


class Options(NamedTuple):
    seed: int = 0
    peers: tuple[str, ...] = ("eager",)  # none: check only
    timeout: float = 600  # seconds for a case, where it runs in other processes
    compile_mode: str = "default"  # of a network, for the peer and the backend alike


def run_case(case: Case, options: Options) -> Result:
    result = results.new_result(case.describe())
    try:
        with _place_of_ours(case, options) as create:
            _admit(case)
            make = functools.partial(ranks.shard, case.ours) if case.task.distributed else case.ours
            verdict = check(case, options.seed, make, create=create)
            if case.task.distributed:
                verdict.failures = ranks.all_failures(verdict.failures)
            result.update(record_of(verdict), status=results.WRONG if verdict.failures else results.CORRECT)
            untimed = ranks.why_untimed(case.device) if case.task.distributed else None
            if untimed:
                result["notes"].append(untimed)
            elif options.peers and not verdict.failures:
                release_memory(case.device)
                _time(_local_part(case), options, result, create)
    except UsageError:
        raise
    except Exception as error:
        results.record_error(result, error)
    return result


@contextlib.contextmanager
def _place_of_ours(case: Case, options: Options) -> Iterator[Create]:
    """A candidate never runs beside the oracle or the peers, since it could change what they compute."""
    if case.candidate is None:
        yield create_here
        return
    with contextlib.closing(Remote(case.candidate.name, case.device, options.timeout)) as remote:
        if case.task.distributed:
            place = ranks.from_first_rank(str(remote.folder / "store"))
            remote.call(ranks.join_candidates, case.device, dist.get_rank(), options.timeout, place)
        yield remote.create
        if case.task.distributed:
            ranks.all_failures([])  # no candidate is ended while another still talks to it


def _admit(case: Case) -> None:
    """Refuses a problem file that does not load or cannot fit."""
    if not isinstance(case.task, ProblemFile):
        return
    try:
        case.task.load()
    except Exception as error:
        raise UsageError(f"{case.task.path} is not a KernelBench problem: {results.brief(error)}") from error
    with torch.enable_grad():  # undoes what the file's functions set
        needed = case.bytes_needed()
    if reason := lack_of_memory(needed, case.device):
        raise UsageError(f"{case.group} {case.describe()['name']} {reason}")


def peers_of(case: Case, options: Options) -> list[str]:
    if isinstance(case.task, OneRank) and case.device.type != "cuda":
        return []  # PyTorch has these kernels for CUDA only
    return [peer for peer in options.peers if peer != "compile" or case.compile_peer]


def compile_peer(case: Case, options: Options) -> Any:
    """The reference under torch.compile, compiled for every mode that is timed."""
    model = case.build(case.reference, options.seed).train(case.training)
    (sample,) = contenders.draw_samples(case, model, rotate=False)
    compiled = contenders.compiled(case, model)
    for mode in contenders.modes(case):
        contenders.model_call(case, compiled, mode)(sample)
    return compiled


def record_of(verdict: Verdict) -> dict[str, Any]:
    return {
        "failures": verdict.failures,
        "allclose": verdict.allclose,
        "checks": [comparison.record() for comparison in verdict.comparisons],
    }


def _local_part(case: Case) -> Case:
    if not case.task.distributed:
        return case
    return dataclasses.replace(case, shape=(ranks.even_share(case.shape[0]), *case.shape[1:]))


def _time(case: Case, options: Options, result: Result, create: Create) -> None:
    peers, on_gpu = peers_of(case, options), case.device.type == "cuda"
    models = {}
    if "eager" in peers:
        models["eager"] = case.build(lambda: case.task.eager(case), options.seed).train(case.training)
    if "compile" in peers:
        try:
            models["compile"] = compile_peer(case, options)
        except Exception as error:
            result["notes"].append(f"torch.compile failed, so it is no peer here: {results.brief(error)}")
    # For a candidate, which is elsewhere, the reference gives the sizes of the outputs and the parameters.
    model = case.build(case.reference if case.candidate else case.ours, options.seed).train(case.training)
    samples = contenders.draw_samples(case, model)
    if case.candidate:
        their_samples = create(list, samples)
    else:
        models["ours"] = model
    with_tf32 = on_gpu and "eager" in peers and case.task.has_matrix_product and case.dtype == torch.float32
    if with_tf32:
        stock = dataclasses.replace(case, candidate=None)
        result["tf32"] = record_of(check(stock, options.seed, case.reference, contenders.tf32, STEPS[:1]))
    for mode in contenders.modes(case):
        calls = {name: contenders.model_call(case, contender, mode) for name, contender in models.items()}
        if with_tf32:
            calls["tf32"] = contenders.tf32()(calls["eager"])
        if floor := contenders.floor_call(case, mode):
            calls["floor"] = floor
        watches = _warm_stopwatches(case, calls, samples)
        if case.candidate:
            watches["ours"] = create(_candidate_stopwatch, case, options.seed, mode, their_samples)
        held = [*samples[0].inputs, *model.state_dict().values()]
        held += samples[0].grads if mode == contenders.FORWARD_BACKWARD else []
        result["timing"][mode] = _measure(case, mode, calls, watches, samples, contenders.tensor_bytes(held))


def _warm_stopwatches(
    case: Case, calls: timers.Calls, samples: list[contenders.Sample]
) -> dict[str, timers.Stopwatch]:
    for call in calls.values():
        call(samples[0])
        call(samples[-1])
    synchronize(case.device)
    return timers.stopwatches(calls, samples, case.device, wakes=case.candidate is not None)


def _candidate_stopwatch(
    case: Case, seed: int, mode: str, samples: list[contenders.Sample]
) -> timers.Stopwatch:
    model = case.build(case.ours, seed)
    model.train(case.training)
    call = contenders.model_call(case, model, mode)
    return _warm_stopwatches(case, {"ours": call}, samples)["ours"]


def _measure(
    case: Case,
    mode: str,
    calls: timers.Calls,
    watches: dict[str, timers.Stopwatch],
    samples: list[contenders.Sample],
    held_bytes: int,
) -> dict[str, Any]:
    wall = timers.wall_times(watches)
    entries: dict[str, dict[str, Any]] = {name: {"wall_us": wall[name]} for name in watches}
    method = "wall"
    if case.device.type == "cuda":
        for name, watch in watches.items():
            entries[name]["peak_bytes"] = held_bytes + watch.extra_bytes()
        if case.candidate or case.task.distributed:
            method, device = "queued", timers.queued_times(watches, wall)
        else:
            verify = "ours" if mode == contenders.FORWARD else None
            method, device = "graph", timers.graph_times(calls, samples, verify)
        for name in watches:
            entries[name]["device_us"] = device[name]
    return {"method": method, "contenders": entries, "ratios": results.ratios(entries)}
