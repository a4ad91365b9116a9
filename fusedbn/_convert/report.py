"""`explain`: runs a copy of the model, and records what becomes of each BatchNorm call."""

import contextlib
import copy
import inspect
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn.parameter import is_lazy

from fusedbn._convert import stock_callables
from fusedbn._convert.classes import build_class, stock_class, survey
from fusedbn._convert.deferral import Deferred, Run, is_unobserved
from fusedbn._convert.swap import check_model, pinned_modules
from fusedbn._torch import HOOK_TABLES, BatchNormBase


@dataclass(frozen=True)
class Site:
    """One call of a BatchNorm layer."""

    name: str
    residual: bool = False
    activation: str | None = None
    reason: str | None = None  # Why no activation was fused.

    @property
    def pattern(self) -> str:
        return " + ".join(["BatchNorm", *["add"] * self.residual, *filter(None, [self.activation])])


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it, or read `sites`."""

    sites: tuple[Site, ...]

    def __repr__(self) -> str:
        rows = [(site.name or "(the model)", site.pattern, site.reason or "") for site in self.sites]
        if not rows:
            return "The model has no BatchNorm."
        names, patterns = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:{names}}  {pattern:{patterns}}  {reason}".rstrip() for name, pattern, reason in rows]
        totals = Counter(site.pattern for site in self.sites).most_common()
        return "\n".join([*lines, "", ", ".join(f"{count} x {pattern}" for pattern, count in totals)])


def explain(model: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> Report:
    """Reports, for each BatchNorm call in the model's present mode, what is fused, and why the rest is not.

    With example inputs, a copy of the model runs on them, and the report is exact. Without, nothing is
    computed: residuals are taken to have the right shape, and branches on data cannot be followed.
    """
    check_model(model)
    symbolic = not example_args and not example_kwargs
    if not symbolic and any(is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("the model has lazy parameters: run it once first, or give no example inputs")
    twin = _copy(model, mute_hooks=symbolic)
    names = {module: name for name, module in twin.named_modules()}
    sites: dict[nn.Module, list[Site]] = defaultdict(list)
    tracer = _Tracer(fx.Graph())
    shared = {"names": names, "sites": sites, "tracer": tracer}
    recorder = type("Recorder", (_Symbolic if symbolic else _Recorder,), shared)
    converted = [module for module in twin.modules() if "_fusedbn_stock" in vars(type(module))]
    classes = {
        kind: build_class(stock_class(kind), vars(kind)["_fusedbn_adds_sync"], recorder)
        for kind in {type(module) for module in converted}
    }
    for module in converted:
        module.__class__ = classes[type(module)]

    devices = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices=devices):
        if symbolic:
            for module in converted:
                _trace(module, tracer, sites)
        else:
            twin(*example_args, **example_kwargs)

    pinned = pinned_modules(twin)
    found: list[Site] = []
    for layer, name in names.items():
        if isinstance(layer, BatchNormBase):
            found += sites[layer] or [
                Site(name, reason=pinned.get(layer) or _why_unseen(twin, name, symbolic))
            ]
    return Report(tuple(found))


class _Recorder(Run):
    names: dict[nn.Module, str]
    sites: dict[nn.Module, list[Site]]

    def evaluate(self, deferred: Deferred, activation: Any, cause: Any) -> Any:
        name = self.names.get(deferred.layer, "")
        residual = deferred.residual is not None
        if activation is None:
            site = Site(name, residual, reason=f"followed by {self.describe(cause)}")
        else:
            site = Site(name, residual, stock_callables.activation_name(activation))
        self.sites[deferred.layer].append(site)
        return super().evaluate(deferred, activation, cause)

    def describe(self, cause: Any) -> str:
        if isinstance(cause, nn.Module):
            hooks = "" if is_unobserved(cause) else ", which has hooks"
            return f"{self.names.get(cause, 'a module')} ({type(cause).__name__}){hooks}"
        return cause if isinstance(cause, str) else f"{getattr(cause, '__name__', 'a call')}()"


class _Symbolic(_Recorder):
    """Runs the rewritten methods on placeholders, and skips every other module."""

    tensor_type = fx.Proxy
    tracer: "_Tracer"

    def defer(self, layer: nn.Module, function: Any, input: Any) -> Deferred:
        return super().defer(layer, lambda *_: self.tracer.placeholder(), input)

    def is_residual(self, other: Any, input: Any, comes_first: bool) -> bool:
        return isinstance(other, fx.Proxy)

    def call_harmless(self, module: nn.Module, input: Any) -> Any:
        return self.tracer.placeholder()

    def call_unknown(self, callee: Any, input: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, nn.Module) and not _has_rewritten_forward(callee):
            self.value(input, callee)
            self.flush(callee)
            return self.tracer.placeholder()
        return super().call_unknown(callee, input, args, kwargs)


def _has_rewritten_forward(module: nn.Module) -> bool:
    return {"forward", "_fusedbn_stock"} <= vars(type(module)).keys()


class _Tracer(fx.proxy.GraphAppendingTracer):
    def placeholder(self) -> fx.Proxy:
        return self.create_proxy("placeholder", "x", (), {})

    def create_arg(self, a: Any) -> Any:
        return {} if isinstance(a, dict) else ()  # The graph is thrown away, so anything may be an argument.


def _trace(module: nn.Module, tracer: _Tracer, sites: dict[nn.Module, list[Site]]) -> None:
    """Follows `module` as far as placeholders go, unless its caller has got that far."""
    seen = {layer: list(found) for layer, found in sites.items() if found}
    if all(layer in seen for layer in module.modules() if isinstance(layer, BatchNormBase)):
        return
    parameters = inspect.signature(module.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.KEYWORD_ONLY]
    with contextlib.suppress(Exception):  # The model's code may reject a placeholder in any way.
        module.forward(*(tracer.placeholder() for _ in required))
    sites.update(seen)


def _copy(model: nn.Module, mute_hooks: bool) -> nn.Module:
    """A deep copy that shares what cannot be copied. Parameters are copied too: a forward may update them."""
    memo: dict[int, Any] = {id(t): t for t in (*model.parameters(), *model.buffers()) if is_lazy(t)}
    for module in model.modules():
        for name, value in vars(module).items():
            if name == "process_group" or (isinstance(value, torch.Tensor) and not value.is_leaf):
                memo[id(value)] = value
            elif name in HOOK_TABLES:
                memo[id(value)] = {key: _ignore if mute_hooks else hook for key, hook in value.items()}
    return copy.deepcopy(model, memo)


def _ignore(*_: Any) -> None:
    return None


def _why_unseen(model: nn.Module, name: str, symbolic: bool) -> str:
    """Why the layer called `name` never reached a run."""
    layer = model.get_submodule(name)
    kind = type(layer)
    if stock_class(kind) is kind and kind.forward not in stock_callables.LAYER_FORWARDS:
        return f"not converted: {_obstacles(layer) or 'call convert()'}"
    if not is_unobserved(layer):
        return "it has hooks"
    if obstacles := _obstacles(layer):
        return obstacles
    while name:
        name = name.rpartition(".")[0]
        caller = model.get_submodule(name)
        if type(caller).forward is not nn.Module.forward:
            advice = ": give explain() an example input" if symbolic else ""
            return _obstacles(caller) or f"not called, or called from code that is not followed{advice}"
    return "nothing follows it"


def _obstacles(module: nn.Module) -> str:
    stock = stock_class(type(module))
    if stock in stock_callables.FUSED_LAYERS:
        return ""
    found = survey(stock)
    return found.refusal or "; ".join(found.obstacles)
