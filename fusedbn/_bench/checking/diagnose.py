"""Turns the comparisons that failed into sentences that name the likely cause."""

import math
from collections.abc import Sequence

from fusedbn._bench.checking.compare import Comparison

TRAINING = "training"
LARGE_MEAN = "large mean"


def explain(comparisons: Sequence[Comparison]) -> list[str]:
    """One sentence for each stage that has a wrong quantity."""
    for comparison in comparisons:
        is_output = comparison.stage.endswith(TRAINING) and comparison.quantity.startswith("output")
        if is_output and comparison.relative(comparison.reference_error).rms > 0.1:
            return ["cannot be judged: the reference itself is far from its float64 run (is it random?)"]
    stages: dict[str, list[Comparison]] = {}
    for comparison in comparisons:
        if comparison.share_of_limit > 1:
            stages.setdefault(comparison.stage, []).append(comparison)
    excess = {stage: wrong[0].share_of_limit for stage, wrong in stages.items()}
    elsewhere = max((value for stage, value in excess.items() if stage != LARGE_MEAN), default=0)
    cancellation = elsewhere < 100 and excess.get(LARGE_MEAN, 0) > 10 * max(elsewhere, 1)
    sentences: list[str] = []
    for stage, (first, *others) in stages.items():
        sentence = f"{stage}: {first.quantity} {_amount(first)}"
        if others:
            names = [other.quantity for other in others]
            sentence += f"; also wrong: {', '.join(names[:4])}{' and more' * (len(names) > 4)}"
        if stage == LARGE_MEAN and cancellation:
            sentences.insert(0, f"{sentence}. The mean cancels the spread, as in E[x²] - E[x]²")
        else:
            sentences.append(sentence + ("" if cancellation else _hint(first)))
    return sentences


def _amount(comparison: Comparison) -> str:
    error, own = comparison.error.largest, comparison.reference_error.largest
    if math.isinf(error):
        return "differs from the reference in where it is NaN or infinite"
    if comparison.floor == 0:
        return f"is off by {error:g}"
    return f"is off by {error:.2g}, {comparison.share_of_limit:.3g}x the limit (the reference by {own:.2g})"


def _hint(comparison: Comparison) -> str:
    if comparison.stage != TRAINING or not comparison.quantity.startswith("output"):
        return ""
    error = comparison.relative(comparison.error).rms
    if error < 0.1 and comparison.gain < -0.4 * error:
        return ". It is slightly too small throughout, as from the unbiased variance"
    if comparison.floor < 1e-5 and 3e-5 < error < 1e-2:
        return ". That is the rounding of TF32 or 16-bit arithmetic"
    return ""
