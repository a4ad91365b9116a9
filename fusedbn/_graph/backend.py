"""`torch.compile(model, backend="fusedbn")`: its options, and the handover to Inductor."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn import _torch
from fusedbn._fusions.call import fused_batch_norm
from fusedbn._fusions.catalogue import FUSIONS
from fusedbn._graph.cuda_graphs import run_as_cuda_graphs
from fusedbn._graph.eager import run_as_it_is
from fusedbn._graph.nodes import graphs_in
from fusedbn._graph.operations import OPERATION
from fusedbn._graph.out_of_reach import out_of_reach
from fusedbn._graph.rewrite import MUST_STAY_CONTIGUOUS, Fusions, Settings, rewrite
from fusedbn._ops.compiling import source_digest
from fusedbn._report import Outcome, Report

ALL_FUSIONS = Fusions(fused_batch_norm, FUSIONS)
_LAYOUT = "layout_optimization"  # an option of Inductor's, which the backend follows too


class _Backend:
    __name__ = "fusedbn"

    def __init__(self) -> None:
        self.resets: list[Callable[[], None]] = []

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
        uses_inductor, report = _flag(options, "inductor", True), options.pop("report", None)
        cuda_graphs = _flag(options, "cuda_graphs", False)
        _check_options(uses_inductor, report, options)
        if uses_inductor and cuda_graphs:
            options["triton.cudagraphs"] = True
        inductor = _torch.inductor_backend(mode, options, keywords) if uses_inductor else None
        if inductor is not None:
            if torch.__version__ < "2.14":
                _torch.shorten_fallback_notes()
            may_change_layout = _torch.inductor_may_change_layout(inductor)
            outcomes = rewrite(module, inputs, Settings(ALL_FUSIONS, True, True, may_change_layout))
            if may_change_layout and module.meta.get(MUST_STAY_CONTIGUOUS):
                options[_LAYOUT] = False
            options |= _cache_settings(inductor, module, outcomes)
            with _torch.donating_no_shared_memory():
                compiled = _torch.inductor_backend(mode, options, keywords)(module, inputs)
            self.resets.append(inductor.reset)
        else:
            on_gpu = any(isinstance(input, Tensor) and input.is_cuda for input in inputs)
            trees = _torch.cuda_graph_trees() if cuda_graphs and on_gpu else None
            settings = Settings(ALL_FUSIONS, False, trees is not None, options.get(_LAYOUT, True))
            outcomes = rewrite(module, inputs, settings)
            compiled = run_as_cuda_graphs(module, inputs, trees) if trees else run_as_it_is(module, inputs)
            self.resets += [trees.reset_cudagraph_trees] if trees else []
        outcomes += out_of_reach(module)
        if report is not None and outcomes:  # Only now: Inductor may ask Dynamo to trace again.
            report(Report(tuple(outcomes)))
        return compiled

    def reset(self) -> None:
        """torch.compiler.reset() calls it, to free the CUDA graphs."""
        while self.resets:
            self.resets.pop()()


backend = _Backend()


def _flag(options: dict[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := options.pop(name, default), bool):
        raise TypeError(f'the option "{name}" must be True or False, not {value!r}')
    return value


def _check_options(uses_inductor: bool, report: Any, others: dict[str, Any]) -> None:
    if report is not None and not callable(report):
        raise TypeError(f'the option "report" must be a function, such as print, not {report!r}')
    if not uses_inductor and (names := [name for name in others if name != _LAYOUT]):
        raise ValueError(f'only Inductor could take the options {names}, but "inductor" is False')


def _cache_settings(inductor: Any, module: fx.GraphModule, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """PyTorch's caches see a call's name, but not its code, nor the operators that it chooses."""
    operators = [outcome.operators for outcome in outcomes]
    key = hashlib.sha256(repr((source_digest(), operators)).encode()).hexdigest()
    calls = [node.target for part in graphs_in(module) for node in part.graph.nodes if OPERATION in node.meta]
    return _torch.mark_cacheable(inductor, calls, key)
