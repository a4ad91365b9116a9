"""`torch.compile(model, backend="fusedbn")`: its options, and the handover to Inductor."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusedbn._graph.call import contiguous_gradient, fused_batch_norm, gated, plane_mean
from fusedbn._graph.eager import run_as_it_is
from fusedbn._graph.report import Outcome, Report
from fusedbn._graph.rewrite import MUST_STAY_CONTIGUOUS, Settings, rewrite
from fusedbn._torch import (
    inductor_backend,
    inductor_may_change_layout,
    mark_cacheable,
    shorten_fallback_notes,
)
from fusedbn.extensions.sources import read_sources

_LAYOUT = "layout_optimization"  # an option of Inductor's, which the backend follows too


class _Backend:
    __name__ = "fusedbn"

    def __init__(self) -> None:
        self.inductors: list[Any] = []

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> Callable[..., Any]:
        """`keywords` are what later releases of torch.compile pass on as well, such as `name`."""
        options = dict(options or {})
        uses_inductor, report = options.pop("inductor", True), options.pop("report", None)
        _check_options(uses_inductor, report, options)
        inductor = inductor_backend(mode, options, keywords) if uses_inductor else None
        if inductor is not None:
            if torch.__version__ < "2.14":
                shorten_fallback_notes()
            self.inductors += [inductor] * (inductor not in self.inductors)
            may_change_layout = inductor_may_change_layout(inductor)
            outcomes = rewrite(module, inputs, Settings(True, may_change_layout))
            if may_change_layout and module.meta.get(MUST_STAY_CONTIGUOUS):
                options[_LAYOUT] = False
            options |= _cache_settings(inductor, outcomes)
            compiled = inductor_backend(mode, options, keywords)(module, inputs)
        else:
            outcomes = rewrite(module, inputs, Settings(False, options.get(_LAYOUT, True)))
            compiled = run_as_it_is(module, inputs)
        if report is not None and outcomes:  # Only now: Inductor may ask Dynamo to trace again.
            report(Report(tuple(outcomes)))
        return compiled

    def reset(self) -> None:
        """torch.compiler.reset() calls it, to free the CUDA graphs."""
        while self.inductors:
            self.inductors.pop().reset()


backend = _Backend()


def _check_options(uses_inductor: Any, report: Any, others: dict[str, Any]) -> None:
    if not isinstance(uses_inductor, bool):
        raise TypeError(f'the option "inductor" must be True or False, not {uses_inductor!r}')
    if report is not None and not callable(report):
        raise TypeError(f'the option "report" must be a function, such as print, not {report!r}')
    if not uses_inductor and (names := [name for name in others if name != _LAYOUT]):
        raise ValueError(f'only Inductor could take the options {names}, but "inductor" is False')


def _cache_settings(inductor: Any, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """PyTorch's caches see a call's name, but not its code, nor the operators that it chooses."""
    operators = [outcome.operators for outcome in outcomes]
    key = hashlib.sha256(repr((source_digest(), operators)).encode()).hexdigest()
    return mark_cacheable(inductor, (fused_batch_norm, gated, plane_mean, contiguous_gradient), key)


@functools.cache
def source_digest() -> str:
    """Not the version, which a checkout keeps while its code changes."""
    package = Path(__file__).resolve().parents[1]
    paths = sorted(path for part in ("_graph", "_ops") for path in (package / part).rglob("*.py"))
    paths.append(package / "_torch.py")
    return hashlib.sha256(repr(([path.read_bytes() for path in paths], read_sources())).encode()).hexdigest()
