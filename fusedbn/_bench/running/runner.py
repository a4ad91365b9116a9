"""Runs one case in this process: the check first, and the timing only if it passes."""

import dataclasses
import functools
import gc
from typing import Any, NamedTuple

import torch

from fusedbn._bench.checking.check import STEPS, Verdict, check
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.running import ranks
from fusedbn._bench.suites.case import Case
from fusedbn._bench.suites.layers import OneRank
from fusedbn._bench.timing import contenders, timers


class Options(NamedTuple):
    seed: int = 0
    peers: tuple[str, ...] = ("eager",)  # none: check only


def run_case(case: Case, options: Options) -> Result:
    result = results.new_result(case.describe())
    try:
        make = (lambda: ranks.shard(case.ours())) if case.task.distributed else case.ours
        verdict = check(case, options.seed, make)
        if case.task.distributed:
            verdict.failures = ranks.all_failures(verdict.failures)
        result.update(_record(verdict), status=results.WRONG if verdict.failures else results.CORRECT)
        untimed = ranks.why_untimed(case.device) if case.task.distributed else None
        if untimed:
            result["notes"].append(untimed)
        elif options.peers and not verdict.failures:
            release_memory(case.device)
            _time(_local_part(case), options, result)
    except Exception as error:
        results.record_error(result, error)
    return result


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        # A full collection takes longer than most cases do, and only large tensors are worth one.
        if torch.cuda.memory_allocated() > 1 << 30:
            gc.collect()
        torch.cuda.empty_cache()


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


def _record(verdict: Verdict) -> dict[str, Any]:
    return {
        "failures": verdict.failures,
        "allclose": verdict.allclose,
        "checks": [comparison.record() for comparison in verdict.comparisons],
    }


def _local_part(case: Case) -> Case:
    if not case.task.distributed:
        return case
    return dataclasses.replace(case, shape=(ranks.even_share(case.shape[0]), *case.shape[1:]))


def _time(case: Case, options: Options, result: Result) -> None:
    peers, on_gpu = peers_of(case, options), case.device.type == "cuda"
    models = {}
    if "eager" in peers:
        models["eager"] = case.build(lambda: case.task.eager(case), options.seed).train(case.training)
    if "compile" in peers:
        try:
            models["compile"] = compile_peer(case, options)
        except Exception as error:
            result["notes"].append(f"torch.compile failed, so it is no peer here: {results.brief(error)}")
    models["ours"] = case.build(case.ours, options.seed).train(case.training)
    samples = contenders.draw_samples(case, models["ours"])
    with_tf32 = on_gpu and "eager" in peers and case.task.has_matrix_product and case.dtype == torch.float32
    if with_tf32:
        result["tf32"] = _record(check(case, options.seed, case.reference, contenders.tf32, STEPS[:1]))
    for mode in contenders.modes(case):
        calls = {name: contenders.model_call(case, model, mode) for name, model in models.items()}
        if with_tf32:
            calls["tf32"] = contenders.tf32()(calls["eager"])
        if floor := contenders.floor_call(case, mode):
            calls["floor"] = floor
        held = [*samples[0].inputs, *models["ours"].state_dict().values()]
        held += samples[0].grads if mode == contenders.FORWARD_BACKWARD else []
        result["timing"][mode] = _measure(case, mode, calls, samples, contenders.tensor_bytes(held))


def _measure(
    case: Case, mode: str, calls: timers.Calls, samples: list[contenders.Sample], held_bytes: int
) -> dict[str, Any]:
    for call in calls.values():
        call(samples[0])
        call(samples[-1])
    wall = timers.wall_times(calls, samples, case.device)
    entries: dict[str, dict[str, Any]] = {name: {"wall_us": wall[name]} for name in calls}
    method = "wall"
    if case.device.type == "cuda":
        for name, call in calls.items():
            entries[name]["peak_bytes"] = held_bytes + timers.extra_bytes(functools.partial(call, samples[0]))
        if case.candidate or case.task.distributed:
            method, device = "queued", timers.queued_times(calls, samples, wall)
        else:
            verify = "ours" if mode == contenders.FORWARD else None
            method, device = "graph", timers.graph_times(calls, samples, verify)
        for name in calls:
            entries[name]["device_us"] = device[name]
    return {"method": method, "contenders": entries, "ratios": results.ratios(entries)}
