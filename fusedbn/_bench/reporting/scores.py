"""The figures by which a run of KernelBench problems is summed up."""

import re
import statistics
from collections.abc import Sequence

from fusedbn._bench.reporting.results import CORRECT, Result
from fusedbn._bench.timing.contenders import BACKENDS, EXPORTED, FORWARD, PEERS

# What a user of the package can choose from, and what a KernelBench entry holds.
FORMS = (("ours", *BACKENDS), (EXPORTED,))


def wall_time(result: Result, *names: str) -> float | None:
    """Of the fastest of these contenders."""
    entries = result["timing"].get(FORWARD, {}).get("contenders", {})
    return min((entries[name]["wall_us"]["median"] for name in names if name in entries), default=None)


def speedup(result: Result, forms: Sequence[str], peers: Sequence[str] = PEERS) -> float | None:
    theirs, ours = wall_time(result, *peers), wall_time(result, *forms)
    return theirs / ours if theirs and ours else None


def mean_speedup(results: Sequence[Result], forms: Sequence[str]) -> float | None:
    found = [value for result in results if (value := speedup(result, forms))]
    return statistics.geometric_mean(found) if found else None


def fast_p(results: Sequence[Result], p: float) -> float:
    """KernelBench's score: the share of files that are correct, and over p times as fast as eager."""
    correct = [result for result in results if result["status"] == CORRECT]
    return sum(p == 0 or (speedup(result, [EXPORTED], ["eager"]) or 0) > p for result in correct) / len(
        results
    )


def natural_order(result: Result) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", f"{result['group']}/{result['name']}")]
