"""`explain`: runs the model in a sandbox, and records what becomes of each BatchNorm call."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx, nn
from torch.nn.parameter import is_lazy

from fusedbn._batch_norm import _FusedBatchNorm
from fusedbn._batch_renorm import AnyBatchRenorm
from fusedbn._convert import obstacles, stock_callables
from fusedbn._convert.attachment import attach, detach, entry_names
from fusedbn._convert.deferral import ANOTHER_NORM, Run, Waiting
from fusedbn._convert.marks import conversion_of, has_own_forward
from fusedbn._convert.sandbox import sandbox
from fusedbn._convert.swap import check_model
from fusedbn._report import Report, Site
from fusedbn._torch import ScriptModule, has_hooks, has_plain_call


def explain(model: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> Report:
    """Reports, for each BatchNorm call in the model's present mode, what is fused, and why the rest is not.

    With example inputs, the model runs on them, with a copy of its state, and the report is exact. Without,
    nothing is computed: residuals are taken to have the right shape, and branches on data are not followed.
    """
    check_model(model)
    symbolic = not example_args and not example_kwargs
    if not symbolic and any(is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("the model has lazy parameters: run it once first, or give no example inputs")
    if not symbolic:
        try:
            return _record(model, (example_args, example_kwargs))
        except Exception:
            if not any(map(has_hooks, model.modules())):  # Otherwise the model may need what they do.
                raise
    return _record(model, None)


def _record(model: nn.Module, example: Any) -> Report:
    log = _Log(model, symbolic=example is None)
    recorder = functools.partial(_Symbolic if example is None else _Recorder, log)
    norms = [module for module in log.names if obstacles.is_norm(module)]
    converted = [module for module in log.names if conversion_of(module) is not None]
    # Taken first, while the modules are as the caller left them.
    unseen = {layer: log.why_unseen(layer) for layer in norms}
    with sandbox(model, example) as example:
        for module in converted:
            synchronised = conversion_of(module).synchronised
            detach(module)
            attach(module, synchronised, recorder)
        try:
            if example is None:
                for module in converted:
                    _trace(module, log, set(norms))
            elif converted:
                model(*example[0], **example[1])
        finally:
            for module in converted:
                detach(module)
    sites = [log.sites[layer] or [Site(log.names[layer], reason=unseen[layer])] for layer in norms]
    return Report(tuple(site for found in sites for site in found))


class _Log:
    """The sites found so far, and the words for why one is not fused."""

    def __init__(self, model: nn.Module, symbolic: bool) -> None:
        self.model = model
        self.names = {module: name for name, module in model.named_modules()}
        self.sites: dict[nn.Module, list[Site]] = defaultdict(list)
        self.advice = ": give explain() an example input" if symbolic else ""
        self.tracer = _Tracer(fx.Graph())

    def add(self, layer: nn.Module, **facts: Any) -> None:
        self.sites[layer].append(Site(self.names.get(layer, ""), **facts))

    def label(self, module: nn.Module) -> str:
        return f"{self.names.get(module, 'a module') or 'the model'} ({type(module).__name__})"

    def describe(self, cause: Any) -> str:
        if isinstance(cause, nn.Module):
            oddity = _why_observed(cause)
            if not oddity and isinstance(cause, stock_callables.NORM_CLASSES):
                return ANOTHER_NORM
            return f"{self.label(cause)}, which {oddity}" if oddity else self.label(cause)
        return cause if isinstance(cause, str) else f"{getattr(cause, '__name__', 'a call')}()"

    def why_returned(self, module: nn.Module) -> str:
        """Why the result of `module` could not wait for its caller."""
        if module is self.model:
            return "nothing follows it"
        if oddity := _why_observed(module):
            return f"{'it' if obstacles.is_norm(module) else self.label(module)} {oddity}"
        usual = f"returned to code that is not followed, such as a comprehension{self.advice}"
        return self.callers_obstacle(module) or usual

    def why_unseen(self, layer: nn.Module) -> str:
        """Why `layer` would never reach a run."""
        if obstacle := obstacles.omission(layer):
            return f"not converted: {obstacle.reason}"
        if conversion_of(layer) is None and not issubclass(type(layer), _FusedBatchNorm | AnyBatchRenorm):
            return "not converted: call convert()"
        if oddity := _why_observed(layer):
            return f"it {oddity}"
        if layer is self.model:
            return "nothing follows it"
        usual = f"not called, or called from code that is not followed{self.advice}"
        return self.callers_obstacle(layer) or usual

    def callers_obstacle(self, module: nn.Module) -> str | None:
        name = self.names.get(module, "")
        while name:
            name = name.rpartition(".")[0]
            caller = self.model.get_submodule(name)
            if obstacles.has_forward(caller):
                if obstacle := obstacles.omission(caller):
                    return f"in {self.label(caller)}: {obstacle.reason}"
                is_converted = conversion_of(caller) is not None
                return None if is_converted else f"{self.label(caller)} is not converted: call convert()"
        return None


def _why_observed(module: nn.Module) -> str:
    if has_hooks(module):
        return "has hooks, or is compiled by itself"
    if has_own_forward(module) and not isinstance(module, ScriptModule):
        return "has a forward that was replaced on the instance"
    return "" if has_plain_call(type(module)) else "defines __call__"


class _Recorder(Run):
    def __init__(self, log: _Log) -> None:
        super().__init__()
        self.log = log
        self.entered: nn.Module | None = None
        self.receivers: list[tuple[Any, Any]] = []  # The calls in progress, each with its input.

    def call(self, callee: Any, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.receivers.append((callee, input))
        try:
            return super().call(callee, input, *args, **kwargs)
        finally:
            self.receivers.pop()

    def method(self, module: nn.Module, name: str) -> Callable[..., Any]:
        if self.entered is None:
            self.entered = module
        return super().method(module, name)

    def note_stock(self, layer: nn.Module, reason: str) -> None:
        self.log.add(layer, reason=f"not on the kernels: {reason}")

    def evaluate(self, deferred: Waiting, activation: Any, cause: Any) -> Any:
        if activation is not None:
            facts = {"activation": stock_callables.activation_name(activation)}
        elif cause is None:
            facts = {"reason": self.log.why_returned(self.entered or self.log.model)}
        else:
            text = self.log.describe(cause)
            takers = [callee for callee, input in self.receivers if input is deferred]
            inside = [callee for callee in takers if isinstance(callee, nn.Module)]
            if inside and text.startswith("`"):
                text = f"{self.log.label(inside[-1])}, at {text}"
            facts = {"reason": f"followed by {text}"}
        self.log.add(deferred.layer, residual=deferred.residual is not None, **facts)
        return super().evaluate(deferred, activation, cause)


class _Symbolic(_Recorder):
    """Runs the rewritten methods on placeholders, and skips every other module."""

    tensor_type = fx.Proxy

    def start(self, layer: nn.Module, function: Any, *arguments: Any, **keywords: Any) -> Waiting:
        return super().start(layer, lambda *_: self.log.tracer.placeholder(), *arguments, **keywords)

    def is_frozen_norm(self, layer: nn.Module, input: Any, *state: Any) -> bool:
        return conversion_of(layer) is not None

    def is_residual(self, other: Any, input: Any, comes_first: bool) -> bool:
        return isinstance(other, fx.Proxy)

    def inert(self, value: Any, cause: Any) -> Any:
        return value if isinstance(value, fx.Proxy) and _is_size(value.node) else super().inert(value, cause)

    def call_harmless(self, module: nn.Module, input: Any) -> Any:
        return self.log.tracer.placeholder()

    def call_opaque(self, cause: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_skipped = isinstance(cause, nn.Module) and conversion_of(cause) is None
        if is_skipped or cause is ANOTHER_NORM:
            self.flush(cause)
            return self.log.tracer.placeholder()
        return super().call_opaque(cause, function, *args, **kwargs)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def placeholder(self) -> fx.Proxy:
        return self.create_proxy("placeholder", "x", (), {})

    def create_arg(self, a: Any) -> Any:
        """The graph is thrown away, so anything may be an argument."""
        if isinstance(a, tuple):
            return tuple(map(self.create_arg, a))
        if isinstance(a, fx.Proxy):
            return a.node
        return a if isinstance(a, str) else {} if isinstance(a, dict) else ()


def _is_size(node: fx.Node) -> bool:
    """Whether it would be a shape, a part of one, or the result of comparing one."""
    name = node.args[1] if node.target is getattr else node.target
    is_derived = getattr(name, "__module__", "") == "_operator" and all(map(_is_size, node.all_input_nodes))
    return is_derived or name in ("shape", "ndim", "size", "dim")


def _trace(module: nn.Module, log: _Log, norms: set[nn.Module]) -> None:
    """Follows each method of `module` as far as placeholders go, unless its caller has got that far."""
    for name in sorted(entry_names(type(module)), key=lambda name: (name != "forward", name)):
        seen = {layer: list(found) for layer, found in log.sites.items() if found}
        if all(layer in seen for layer in module.modules() if layer in norms):
            return
        with contextlib.suppress(Exception):  # The model's code may reject a placeholder in any way.
            method = getattr(module, name)
            parameters = inspect.signature(method).parameters.values()
            required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
            method(*(log.tracer.placeholder() for _ in required))
        log.sites.update(seen)
