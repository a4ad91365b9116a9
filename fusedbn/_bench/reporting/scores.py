"""The figures by which a run of KernelBench problems is summed up."""

import re
import statistics
from collections.abc import Sequence

from fusedbn._bench.reporting.results import CORRECT, Result
from fusedbn._bench.timing.contenders import EAGER_GRAPH, EXPORTED, FORWARD, PEERS

# What the exported file is compared with: KernelBench's baseline, and the fastest peer.
BASELINES = (("eager",), (*PEERS, EAGER_GRAPH))


def wall_time(result: Result, *names: str) -> float | None:
    """Of the fastest of these contenders."""
    entries = result["timing"].get(FORWARD, {}).get("contenders", {})
    return min((entries[name]["wall_us"]["median"] for name in names if name in entries), default=None)


def speedup(result: Result, peers: Sequence[str]) -> float | None:
    theirs, ours = wall_time(result, *peers), wall_time(result, EXPORTED)
    return theirs / ours if theirs and ours else None


def mean_speedup(results: Sequence[Result], peers: Sequence[str]) -> float | None:
    found = [value for result in results if (value := speedup(result, peers))]
    return statistics.geometric_mean(found) if found else None


def fast_p(results: Sequence[Result], p: float, by_allclose: bool = False) -> float:
    """KernelBench's score: the share of files that are correct, and over p times as fast as eager."""
    correct = [r for r in results if r["status"] == CORRECT and (not by_allclose or r.get("allclose"))]
    return sum(p == 0 or (speedup(result, ["eager"]) or 0) > p for result in correct) / len(results)


def natural_order(result: Result) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", f"{result['group']}/{result['name']}")]
