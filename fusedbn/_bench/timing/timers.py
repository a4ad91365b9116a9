"""Device time, wall time and peak memory of several calls, interleaved so that drift hits them alike."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedbn._bench.checking.streams import stall
from fusedbn._bench.suites.case import synchronize

Calls = Mapping[str, Callable[[Any], Any]]
Times = dict[str, dict[str, float]]

_BURST_SECONDS = 0.005
_TOTAL_SECONDS = 0.12
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
# The driver's launch queue is finite: a longer burst would make the host wait for the stall to end.
_QUEUED_CALLS = 8
_FLUSHED_BYTES = 256 << 20  # as many as KernelBench writes: the host gets ahead meanwhile
# Processes have a GPU in turns of about 2 ms, so a tiny kernel that takes this long has waited for another's.
_WAITED_SECONDS = 5e-4
_PROMPT_KERNELS, _PATIENCE_SECONDS = 10, 30


class Stopwatch:
    """Measures bursts of one call, in the process that the call runs in. Times are seconds for each call."""

    def __init__(
        self, call: Callable[[Any], Any], rotation: Iterator[Any], device: torch.device, wakes: bool
    ) -> None:
        """With `wakes`, a call that is not measured leads each burst: another process has had the device."""
        self._call = call
        self._rotation = rotation
        self._device = device
        self._wakes = wakes

    def wall(self, length: int) -> float:
        """What a Python loop sees, with one synchronisation at its end."""
        self._prepare()
        start = time.perf_counter()
        self._burst(length)
        synchronize(self._device)
        return (time.perf_counter() - start) / length

    def queued(self, length: int, delay: float) -> float:
        """Device time without graphs, which foreign code may not survive: calls queued behind a stall."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._prepare()
        stall(delay)
        start.record()
        self._burst(length)
        end.record()
        synchronize(self._device)
        return start.elapsed_time(end) / 1e3 / length

    def cold(self) -> float:
        """As KernelBench's evaluator times: one call between two events, after L2 has been overwritten."""
        if self._device.type != "cuda":
            return self.wall(1)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._prepare()
        torch.empty(_FLUSHED_BYTES // 8, dtype=torch.int64, device=self._device).fill_(1)
        start.record()
        self._burst(1)
        end.record()
        synchronize(self._device)
        return start.elapsed_time(end) / 1e3

    def extra_bytes(self) -> int:
        used = extra_bytes(lambda: self._burst(1))
        synchronize(self._device)
        return used

    def _prepare(self) -> None:
        self._burst(int(self._wakes))
        synchronize(self._device)

    def _burst(self, length: int) -> None:
        for _ in range(length):
            self._call(next(self._rotation))


def stopwatches(
    calls: Calls, samples: Sequence[Any], device: torch.device, wakes: bool = False
) -> dict[str, Stopwatch]:
    rotation = itertools.cycle(samples)  # one for all, so that none finds its input in the cache
    return {name: Stopwatch(call, rotation, device, wakes) for name, call in calls.items()}


def becomes_idle(device: torch.device) -> bool:
    """Waits until no other process has work on the GPU. False if that takes too long."""
    flag, deadline, prompt = torch.zeros(1, device=device), time.monotonic() + _PATIENCE_SECONDS, 0
    probe = Stopwatch(Tensor.zero_, itertools.repeat(flag), device, wakes=False)
    while prompt < _PROMPT_KERNELS and time.monotonic() < deadline:
        time.sleep(_WAITED_SECONDS)  # Any other process takes its turn meanwhile.
        prompt = prompt + 1 if probe.wall(1) < _WAITED_SECONDS else 0
    return prompt == _PROMPT_KERNELS


def wall_times(watches: Mapping[str, Stopwatch]) -> Times:
    once = {name: watch.wall(1) for name, watch in watches.items()}
    lengths = {name: _agreed_count(_BURST_SECONDS / once[name], 1, 100) for name in watches}
    rounds = _rounds(sum(once[name] * lengths[name] for name in watches))
    return _in_turns(watches, rounds, lambda name: watches[name].wall(lengths[name]))


def cold_times(watches: Mapping[str, Stopwatch]) -> Times:
    """KernelBench repeats one model's call, which keeps the host's caches warm. So each turn is a run of
    calls, of which the first is not counted."""
    found: dict[str, list[float]] = {name: [] for name in watches}
    for name in [*watches] * _FEWEST_ROUNDS:
        found[name] += [watches[name].cold() for _ in range(1 + _MOST_ROUNDS // _FEWEST_ROUNDS)][1:]
    return {name: _spread(seconds) for name, seconds in found.items()}


def queued_times(watches: Mapping[str, Stopwatch], wall: Times) -> Times:
    slowest = max(times["median"] for times in wall.values()) / 1e6
    length = _agreed_count(_BURST_SECONDS / slowest, 1, _QUEUED_CALLS)
    delay = min(2 * length * slowest + 2e-4, 0.02)
    rounds = _rounds(len(watches) * (delay + length * slowest))
    return _in_turns(watches, rounds, lambda name: watches[name].queued(length, delay))


def profiled_times(calls: Calls, sample: Any) -> Times:
    """Device time of calls with too many launches to queue: the sum of their kernels and copies."""

    def busy_seconds(name: str) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            calls[name](sample)
            torch.cuda.synchronize()
        on_device = [event for event in profile.events() if event.device_type.name == "CUDA"]
        if not on_device:
            raise RuntimeError("the profiler saw no kernel, so device time cannot be measured here")
        return sum(event.device_time for event in on_device if not event.is_user_annotation) / 1e6

    torch.cuda.synchronize()
    return _in_turns(calls, _FEWEST_ROUNDS, busy_seconds)


def _in_turns(names: Collection[str], rounds: int, measure: Callable[[str], float]) -> Times:
    found = [{name: measure(name) for name in names} for _ in range(rounds)]
    return {name: _spread([row[name] for row in found]) for name in names}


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


def _event_rounds(actions: Mapping[str, Callable[[], Any]], rounds: int, calls_each: int) -> Times:
    spans: dict[str, list[tuple[Any, Any]]] = {name: [] for name in actions}
    stall(0.001)  # lets the host get ahead, so that no span includes a wait for it
    for _ in range(rounds):
        for name, action in actions.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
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
