"""Grows a site around each BatchNorm of a graph, and replaces it by one call."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusedbn._graph import layout, layout_choice
from fusedbn._graph.effects import Memory, storages, tidy
from fusedbn._graph.nodes import describe, graphs_in, operation, sees_functions
from fusedbn._graph.norms import is_batch_norm, kind_of, layer_name, start
from fusedbn._graph.operations import CHECKPOINT, FUSED, OWN_LAYER
from fusedbn._graph.site import FusedCall, Mismatch, Site
from fusedbn._graph.trial import Trial, try_out
from fusedbn._ops.activations import NO_ACTIVATION, name_of
from fusedbn._report import Outcome

_LEFT = "left to Inductor"
# In a module's `meta`: Inductor would move it to channels-last, and then copy around every fused call.
MUST_STAY_CONTIGUOUS = "fusedbn_must_stay_contiguous"


class Fusions(NamedTuple):
    """The function that takes a site's place, and the fusions. Each is a module with any of these hooks:

    - `recognise(graph, inductor)` turns another spelling into a BatchNorm, and gives the outcomes of the
      layers that it leaves.
    - `prepare(graph, inductor)` changes the graph before any site is started.
    - `wants_channels_last(node)` says whether it could fuse this node only in that memory format.
    - `after(site)` and `before(site)` give a site with one more step, or None. They need not ask whether the
      nodes may move: that is asked after each step.
    - `why_inductor(site, trial, moves, is_copied)` gives a reason to leave a site as it is, or None.
    - `match(call)` looks at how a `FusedCall`'s result is used, once the memory format is settled. It gives
      the call a consumer, and changes the graph itself.
    - `replace_alone(node, memory, traced)` is shown each node last, and may replace one that no site holds.
    - `respell(node, memory)` is the same under Inductor, for operations that it compiles badly.
    - `finish(graph)` changes a graph with fused calls once more, before Inductor is given it.
    - `why_in_cudnn(call)` says for the report why no producer has taken a call's convolution.

    Where one of its conditions fails, a hook raises `Mismatch`, whose message goes into the report.
    """

    call: Callable[..., Any]
    modules: Sequence[Any]

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        return [getattr(module, name) for module in self.modules if hasattr(module, name)]


class Settings(NamedTuple):
    fusions: Fusions
    inductor: bool
    traced: bool  # AOTAutograd will trace the graph, for Inductor or for CUDA graphs
    may_change_layout: bool = True
    needs_kernels: bool = True  # False: the calls are written out, and choose a path where they run
    checkpointed: bool = False
    has_foreign_backward: bool = False  # the graph holds code of its own that is given gradients


@contextlib.contextmanager
def _unseen_by_saving_hooks() -> Iterator[None]:
    """Trials record autograd on fake tensors. A checkpoint around the compiled model must not count those."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # torch.func allows no hooks, so there are none
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
        yield


@_unseen_by_saving_hooks()
def rewrite(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> list[Outcome]:
    """Changes the graph in place, and the graphs of its checkpointed regions."""
    for input in inputs:
        if sees_functions(input):
            return _leave(module, f"the graph is given a {type(input).__name__}, which sees each function")
    graph, hooks = module.graph, settings.fusions.hooks
    if any(_is_foreign(node) for part in graphs_in(module) for node in part.graph.nodes):
        settings = settings._replace(has_foreign_backward=True)
    outcomes: list[Outcome | FusedCall] = []
    for recognise in hooks("recognise") if settings.needs_kernels else ():
        outcomes += recognise(graph, settings.inductor)
    if any(map(is_batch_norm, graph.nodes)):
        tidy(graph)
        for prepare in hooks("prepare"):
            prepare(graph, settings.inductor)
    memory, regions, wishes = Memory(graph), set(), hooks("wants_channels_last")
    inductor = settings.inductor
    moves = settings.may_change_layout and layout_choice.gains_from_channels_last(graph, inductor, wishes)
    moves_anyway = inductor and layout_choice.inductor_moves(graph)
    copied = layout.rehearse(graph)[1] if moves and inductor else set()
    for node in list(graph.nodes):
        if is_batch_norm(node):
            outcomes.append(_fuse(node, memory, settings, moves, copied))
        elif node.op == "get_attr" and node.target not in regions:
            regions.add(node.target)
            outcomes += _rewrite_region(getattr(module, node.target, None), node, settings)
    is_fused = any(operation(node) in (FUSED, OWN_LAYER) for node in graph.nodes)
    is_left = any(isinstance(found, Outcome) and _LEFT in (found.reason or "") for found in outcomes)
    if moves and (is_fused or (is_left and not moves_anyway)):
        layout.move_to_channels_last(graph)
        if inductor:
            layout.pin_weights(graph, (5,) if moves_anyway else (4, 5))
        # Inductor's own gradients have any strides.
        if not inductor or settings.has_foreign_backward:
            layout.restore_gradients(graph)
    module.meta[MUST_STAY_CONTIGUOUS] = is_fused and moves_anyway and not moves
    calls = [call for call in outcomes if isinstance(call, FusedCall)]
    for call, why_in_cudnn in itertools.product(calls, hooks("why_in_cudnn")):
        call.convolution_reason = why_in_cudnn(call) if call.outcome.in_cudnn else None
    _add_consumers(graph, calls, hooks("match"))
    for replace in hooks("replace_alone") if settings.needs_kernels else ():
        memory = Memory(graph)
        for node in list(graph.nodes):
            replace(node, memory, settings.traced)
    for respell in hooks("respell") if inductor else ():
        memory = Memory(graph)
        for node in list(graph.nodes):
            respell(node, memory)
    for finish in hooks("finish") if inductor and is_fused and not settings.checkpointed else ():
        finish(graph)
    graph.lint()
    module.recompile()
    return [found.with_all_reasons() if isinstance(found, FusedCall) else found for found in outcomes]


def _is_foreign(node: fx.Node) -> bool:
    return node.op == "call_function" and operation(node) is None and bool(storages(node))


def _add_consumers(graph: fx.Graph, calls: Sequence[FusedCall], matches: Sequence[Any]) -> None:
    memory = Memory(graph)  # anew, since the change of format has added nodes
    by_node = {call.node: call for call in calls}
    for match in matches:
        for call in calls:
            try:
                call.memory, call.others = memory, by_node
                match(call)
            except Mismatch as mismatch:
                call.outcome = dataclasses.replace(call.outcome, reason=str(mismatch))


def _rewrite_region(region: Any, node: fx.Node, settings: Settings) -> list[Outcome]:
    if not isinstance(region, fx.GraphModule):
        return []
    for user in node.users:
        if operation(user) != CHECKPOINT:
            return _leave(region, f"it is inside {describe(user)}")
    return rewrite(region, (), settings._replace(checkpointed=True))


def _leave(module: fx.GraphModule, reason: str) -> list[Outcome]:
    norms = [node for part in graphs_in(module) for node in part.graph.nodes if is_batch_norm(node)]
    return [Outcome(layer_name(node), reason=reason) for node in norms]


def _fuse(node: fx.Node, memory: Memory, settings: Settings, moves: bool, copied: set) -> Outcome | FusedCall:
    name, (function, _), hooks = layer_name(node), settings.fusions, settings.fusions.hooks
    try:
        alone = start(node, memory, settings.needs_kernels)
        if obstacle := memory.obstacle(alone.members):
            raise Mismatch(obstacle)
        grown, reason = _grow(alone, hooks("after"))
        whole, upstream_reason = _grow(grown[-1], hooks("before")[::-1])  # outwards
        site, trial, refusal = _largest_that_holds(partial(function, traced=settings.traced), whole, moves)
    except Mismatch as mismatch:
        return Outcome(name, reason=str(mismatch))
    if reason is None:
        reason = f"followed by {describe(next(iter(site.last.users)))}"
    # The operator of a fusedbn layer is closed to Inductor as it is.
    for why_inductor in hooks("why_inductor") if settings.inductor and operation(node) != OWN_LAYER else ():
        if cause := why_inductor(site, trial, moves, site.last in copied):
            return Outcome(name, reason=f"{_LEFT}: {cause}")
    outcome = _outcome(node, site, trial, reason)
    flags = {"traced": settings.traced, "recomputed": settings.checkpointed}
    call = memory.replace(site.members, FUSED, function, **site.arguments(), **flags)
    return FusedCall(
        memory, call, outcome, settings.inductor, settings.needs_kernels, refusal or upstream_reason
    )


def _grow(site: Site, hooks: Sequence[Any]) -> tuple[list[Site], str | None]:
    """The site at each of its sizes, and the first condition that kept it from growing."""
    sizes, reason = [site], None
    for grow in hooks:
        try:
            while (larger := grow(sizes[-1])) is not None:
                if obstacle := site.memory.obstacle(larger.members):
                    raise Mismatch(obstacle)
                sizes.append(larger)
        except Mismatch as mismatch:
            reason = reason or str(mismatch)
    return sizes, reason


def _largest_that_holds(function: Any, sizes: list[Site], moves: bool) -> tuple[Site, Trial, str | None]:
    refusal = None
    for site in reversed(sizes[1:]):
        try:
            return site, try_out(function, site, moves), refusal
        except Mismatch as mismatch:
            refusal = f"with what comes before it, {mismatch}"
    return sizes[0], try_out(function, sizes[0], moves), refusal


def _outcome(node: fx.Node, site: Site, trial: Trial, reason: str) -> Outcome:
    def kinds(steps: Sequence[tuple[str, Any]]) -> tuple[str, ...]:
        return tuple("scale" if kind in ("mul", "div") else "shift" for kind, _ in steps)

    product = () if site.product is None else ("conv",) if site.product[2] else ("linear",)
    activation = None if site.activation == NO_ACTIVATION else name_of(site.activation)
    first = () if site.first_activation == NO_ACTIVATION else (name_of(site.first_activation),)
    steps: dict[str, Any] = {"before": product + kinds(site.before) + first, "after": kinds(site.after)}
    steps |= trial._asdict()
    steps["norm"] = kind_of(node, site)
    return Outcome(layer_name(node), site.residual is not None, activation, reason, fused=True, **steps)
