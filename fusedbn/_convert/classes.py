"""The class that a module gets on conversion: a fusedbn layer, or a subclass with rewritten methods.

The instance itself is not touched, so copies, replicas and slices of it need no special care.
"""

import abc
import ast
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Generic, NamedTuple

from torch import nn

from fusedbn._convert import stock_callables
from fusedbn._convert.analysis import Method, is_plain_call, is_super
from fusedbn._convert.deferral import Run
from fusedbn._convert.rewrite import rewrite
from fusedbn._convert.source import Unsupported, find_definition
from fusedbn._sync import SyncBatchNorm
from fusedbn._torch import BatchNormBase

# A class that defines one of these can tell that it was subclassed, or is used in a way that we cannot see.
_SPECIAL_METHODS = (
    "__call__",
    "__getattr__",
    "__getattribute__",
    "__init_subclass__",
    "__reduce__",
    "__reduce_ex__",
    "__getnewargs__",
    "__getnewargs_ex__",
)


class _AheadOfTorchSync(SyncBatchNorm, nn.SyncBatchNorm):
    """Puts fusedbn's SyncBatchNorm, which is no subclass of torch's, before it in a hierarchy."""

    __init__: Any = nn.SyncBatchNorm.__init__


_LAYER_BASES = {**stock_callables.FUSED_LAYERS, nn.SyncBatchNorm: _AheadOfTorchSync}


class Survey(NamedTuple):
    """What a class's `forward`, and the methods that it reaches, allow."""

    methods: list[Method]  # Those that can be rewritten.
    obstacles: list[str]  # Why the others cannot.
    refusal: str | None  # Why the class cannot be subclassed at all.
    compares_classes: bool


def stock_class(kind: type) -> type:
    """The class that `kind` stands in for, or `kind`."""
    return stock_callables.STOCK_LAYERS.get(kind) or vars(kind).get("_fusedbn_stock", kind)


def converted_class(stock: type, sync: bool) -> type:
    """The class for instances of `stock`, or `stock`. Raises `Unsupported` if `sync` cannot be had."""
    return _cached_class(stock, sync and issubclass(stock, BatchNormBase))


def build_class(stock: type, sync: bool, run_type: type[Run]) -> type:
    if stock in stock_callables.FUSED_LAYERS:
        return SyncBatchNorm if sync else stock_callables.FUSED_LAYERS[stock]
    found = survey(stock)
    adds_sync = sync and not issubclass(stock, stock_callables.SYNC_LAYERS)
    if adds_sync:
        _check_synchronisable(stock, found)
    # Placed after the stock class, a layer takes the calls that would have reached torch's forward.
    layers = [fused for base, fused in _LAYER_BASES.items() if issubclass(stock, base)]
    bases = [base for base in ([SyncBatchNorm] if adds_sync else layers) if not issubclass(stock, base)]
    if found.refusal or not (found.methods or bases):
        return stock

    joining: dict[FunctionType, FunctionType] = {}
    namespace: dict[str, Any] = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": _reduce,
        "_fusedbn_stock": stock,
        "_fusedbn_adds_sync": adds_sync,
        "_fusedbn_joining": joining,
    }
    for method in found.methods:
        name, original = method.name, method.definition.function
        joining[original] = rewrite(method, run_type, joins_caller=True)
        if method.is_outermost():
            namespace[name] = rewrite(method, run_type, joins_caller=False)
            joining[namespace[name]] = joining[original]
    metaclass: Any = type(stock)
    converted = metaclass(stock.__name__, (stock, *bases), namespace)
    converted._fusedbn_parents = _forward_parents(converted)
    return converted


def _forward_parents(kind: type) -> dict[type, type]:
    """For each class in the hierarchy, the class whose `forward` its `super()` finds."""
    parents = {}
    for position, child in enumerate(kind.__mro__, start=1):
        parent = next((base for base in kind.__mro__[position:] if "forward" in vars(base)), None)
        if parent is not None and isinstance(vars(parent)["forward"], FunctionType):
            parents[child] = parent
    return parents


@functools.cache
def _cached_class(stock: type, sync: bool) -> type:
    return build_class(stock, sync, Run)


@functools.cache
def survey(stock: type) -> Survey:
    methods: list[Method] = []
    obstacles: list[str] = []
    refusal = _refusal(stock)
    compares_classes = False
    names = ["forward"]
    for name in names:
        for function in _implementations(stock, name):
            label = f"{function.__qualname__}()"
            try:
                method = Method(find_definition(function), stock, name)
                names += sorted(method.called_methods() - set(names))
                compares_classes |= method.compares_classes()
                if method.uses_own_class():
                    refusal = refusal or f"{label} depends on its own class"
                method.check_rewritable()
                methods.append(method)
            except Unsupported as error:
                obstacles.append(f"{label} {error}")
    return Survey(methods, obstacles, refusal, compares_classes)


def unpickle(stock: type, synchronised: bool) -> Any:
    """An empty converted module, for pickle and copy to fill."""
    return object.__new__(converted_class(stock, synchronised))


def _reduce(self: nn.Module, protocol: Any) -> Any:
    stock = stock_class(type(self))
    if stock is type(self):  # Someone else's subclass of ours.
        return object.__reduce_ex__(self, protocol)
    return unpickle, (stock, stock_callables.is_synchronised(self)), self.__getstate__()


def _is_library_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "fusedbn")


def _implementations(stock: type, name: str) -> Iterator[FunctionType]:
    """The model's own definitions of a method, the overridden ones included."""
    for base in stock.__mro__:
        function = vars(base).get(name)
        followed = function is nn.Sequential.forward or not _is_library_class(base)
        if followed and isinstance(function, FunctionType) and not name.startswith("__"):
            yield function


def _refusal(stock: type) -> str | None:
    if stock is not nn.Sequential and _is_library_class(stock):
        return f"{stock.__name__} is a special class of {stock.__module__.partition('.')[0]}"
    if type(stock) not in (type, abc.ABCMeta):
        return f"{stock.__name__} has a metaclass"
    for base in stock.__mro__:
        if "_fusedbn_stock" in vars(base):
            return f"{stock.__name__} was derived from a converted class"
        for name in _SPECIAL_METHODS:
            if name in vars(base) and base not in (nn.Module, Generic, object):
                return f"{base.__name__} defines {name}"
    return None


def _check_synchronisable(stock: type, found: Survey) -> None:
    """A subclass of BatchNorm has to normalise through `F.batch_norm` or through torch's `forward`."""
    if found.refusal:
        raise Unsupported(found.refusal)
    if issubclass(stock, tuple(stock_callables.STOCK_LAYERS)):
        raise Unsupported("it extends a fusedbn layer; extend fusedbn.SyncBatchNorm instead")
    by_function = {method.definition.function: method for method in found.methods}
    if any(_calls_batch_norm(method) for method in found.methods):
        return
    for function in _implementations(stock, "forward"):
        if function not in by_function:
            raise Unsupported("; ".join(found.obstacles))
        nodes = by_function[function].nodes
        if not any(isinstance(n, ast.Attribute) and n.attr == "forward" and is_super(n.value) for n in nodes):
            raise Unsupported(f"{function.__qualname__}() calls neither super().forward nor F.batch_norm")


def _calls_batch_norm(method: Method) -> bool:
    return any(
        isinstance(node, ast.Call)
        and method.constant(node.func) is stock_callables.BATCH_NORM_FUNCTION
        and is_plain_call(node)
        for node in method.nodes
    )
