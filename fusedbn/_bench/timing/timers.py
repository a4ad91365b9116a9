"""Device time, wall time and peak memory of several calls, interleaved so that drift hits them alike."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusedbn._bench.checking.streams import stall
from fusedbn._bench.suites.case import synchronize

Calls = Mapping[str, Callable[[Any], Any]]
Times = dict[str, dict[str, float]]

_BURST_SECONDS = 0.005
_TOTAL_SECONDS = 0.12
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
# The driver's launch queue is finite: a longer burst would make the host wait for the stall to end.
_QUEUED_CALLS = 8


def wall_times(calls: Calls, samples: Sequence[Any], device: torch.device) -> Times:
    """What a Python loop sees: bursts of calls, with one synchronisation at the end of each."""
    rotation = itertools.cycle(samples)

    def burst(name: str, length: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(length):
            calls[name](next(rotation))
        synchronize(device)
        return (time.perf_counter() - start) / length

    once = {name: burst(name, 1) for name in calls}
    lengths = {name: _agreed_count(_BURST_SECONDS / once[name], 1, 100) for name in calls}
    rounds = _rounds(sum(once[name] * lengths[name] for name in calls))
    found = [{name: burst(name, lengths[name]) for name in calls} for _ in range(rounds)]
    return {name: _spread([row[name] for row in found]) for name in calls}


def graph_times(calls: Calls, samples: Sequence[Any], verify: str | None = None) -> Times:
    """Device time from CUDA graphs, each holding one call on every sample."""
    pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(torch.cuda.current_device())
    graphs = {}
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for name, call in calls.items():
            call(samples[0])  # cuBLAS sets up a workspace for each new stream
            graph = graphs[name] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool)
            try:
                for sample in samples[:-1]:
                    call(sample)
                results = call(samples[-1])
            finally:
                graph.capture_end()
            if name == verify:
                _require_rewritten(graph, results)
            del results
        replays = {name: graph.replay for name, graph in graphs.items()}
        warm = _event_rounds(replays, 1, len(samples))
        seconds = sum(times["median"] for times in warm.values()) * len(samples) / 1e6
        return _event_rounds(replays, _rounds(seconds), len(samples))


def queued_times(calls: Calls, samples: Sequence[Any], wall: Times) -> Times:
    """Device time without graphs, which foreign code may not survive: calls queued behind a stall."""
    rotation = itertools.cycle(samples)
    slowest = max(times["median"] for times in wall.values()) / 1e6
    length = _agreed_count(_BURST_SECONDS / slowest, 1, _QUEUED_CALLS)
    delay = min(2 * length * slowest + 2e-4, 0.02)

    def burst(name: str) -> None:
        for _ in range(length):
            calls[name](next(rotation))

    def hold() -> None:
        torch.cuda.synchronize()
        stall(delay)

    bursts = {name: functools.partial(burst, name) for name in calls}
    return _event_rounds(bursts, _rounds(len(calls) * (delay + length * slowest)), length, hold)


def extra_bytes(call: Callable[[], Any]) -> int:
    """The most GPU memory that the call holds at once, beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _require_rewritten(graph: torch.cuda.CUDAGraph, outputs: Sequence[torch.Tensor]) -> None:
    """A kernel launched on another stream escapes the capture, and would be timed as nothing."""
    for output in outputs:
        output.fill_(torch.nan)
    graph.replay()
    if any(output.isnan().any() for output in outputs):
        raise RuntimeError("a replay of the CUDA graph does not write the whole output")


def _event_rounds(
    actions: Mapping[str, Callable[[], Any]],
    rounds: int,
    calls_each: int,
    prepare: Callable[[], None] = lambda: None,
) -> Times:
    spans: dict[str, list[tuple[Any, Any]]] = {name: [] for name in actions}
    stall(0.001)  # lets the host get ahead, so that no span includes a wait for it
    for _ in range(rounds):
        for name, action in actions.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            prepare()
            start.record()
            action()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: _spread([start.elapsed_time(end) / 1e3 / calls_each for start, end in pairs])
        for name, pairs in spans.items()
    }


def _rounds(seconds_each: float) -> int:
    return _agreed_count(_TOTAL_SECONDS / seconds_each, _FEWEST_ROUNDS, _MOST_ROUNDS)


def _agreed_count(wanted: float, fewest: int, most: int) -> int:
    """Ranks that made different numbers of calls would wait for each other for ever."""
    counts = [min(max(int(wanted), fewest), most)]
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(counts)
    return counts[0]


def _spread(seconds: Sequence[float]) -> dict[str, float]:
    low, median, high = (
        statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else [seconds[0]] * 3
    )
    return {"median": median * 1e6, "q1": low * 1e6, "q3": high * 1e6, "samples": len(seconds)}
