"""Converts one module without changing its class, by attributes on the instance that hide its methods.

An attribute is bound to its instance, so this file also sees to copies, replicas and pickles.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fusedbn._batch_norm import _FusedBatchNorm
from fusedbn._convert import stock_callables
from fusedbn._convert.deferral import Run
from fusedbn._convert.marks import MARK, Entry, class_attribute, conversion_of
from fusedbn._convert.methods import reached_from_forward, rewritten
from fusedbn._sync import SyncBatchNorm
from fusedbn._torch import REPLICATE, BatchNormBase, module_being_called

# What Python and PyTorch look up on an instance, each with the method of `Conversion` that answers.
_PROTOCOLS = {"__reduce_ex__": "reduce", REPLICATE: "replicate", "__prepare_scriptable__": "refuse_scripting"}
# What `inspect` reads from a function.
_FUNCTION_ATTRIBUTES = {"__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__"}
_FUNCTION_ATTRIBUTES |= {"__annotations__"}


class Conversion:
    """What a converted module carries. It holds the module weakly, so that `del model` frees it at once."""

    def __init__(self, module: nn.Module, synchronised: bool, run_type: Callable[[], Run] = Run) -> None:
        self.reference = weakref.ref(module, self.release)
        self.kind: Any = type(module)
        self.state = vars(module)
        self.run_type = run_type
        self.set_synchronised(synchronised)

    def set_synchronised(self, synchronised: bool) -> None:
        self.synchronised = synchronised  # Whether conversion added that to the layer.
        # For a BatchNorm, the fusedbn layer whose work it does.
        self.acts_as = SyncBatchNorm if synchronised else _layer_for(self.kind)

    def module(self) -> nn.Module:
        module = self.reference()
        if module is None:  # As in `convert(Model()).forward(x)`: only the method is left.
            module = object.__new__(self.kind)
            module.__dict__ = self.state
            attach(module, self.synchronised)
        return module

    def release(self, _: Any) -> None:
        """Breaks the cycle through `state`, once the module is gone."""
        for name in _own_names(self.state, self):
            del self.state[name]

    def claim(self, module: nn.Module) -> None:
        """Gives `module` a conversion of its own, if this one came with a copy of another's `__dict__`."""
        if self.reference() is not module:
            detach(module)
            attach(module, self.synchronised, self.run_type)

    def reduce(self, protocol: Any) -> Any:
        module = self.module()
        state = module.__getstate__()
        if isinstance(state, dict):
            own = _own_names(state, self)
            state = {name: value for name, value in state.items() if name not in own}
        return unpickle, (type(module), self.synchronised), state

    def replicate(self) -> nn.Module:
        replica = class_attribute(self.module(), REPLICATE)()
        self.claim(replica)
        return replica

    def refuse_scripting(self) -> None:
        raise RuntimeError("TorchScript cannot compile a converted model: call fusedbn.revert(model) first")

    def __reduce__(self) -> Any:
        """For the copies that do not go through `reduce`, such as that of a parametrized module."""
        return Conversion, (self.module(), self.synchronised)


class _Entry(Entry):
    """Looks like the bound method that it hides."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        conversion = self.conversion
        module = conversion.module()
        if not torch.compiler.is_compiling():
            called = module_being_called(sys._getframe(1))
            if called is not None and conversion_of(called) is conversion:
                module = called
        run = conversion.run_type()
        try:
            return run.finish(run.method(module, self.name)(*args, **kwargs))
        except Exception:
            run.flush()  # The stock layer would have run by now.
            raise

    @property
    def __self__(self) -> nn.Module:
        return self.conversion.module()

    @property
    def __wrapped__(self) -> Any:
        return class_attribute(self.__self__, self.name)

    def __getattr__(self, name: str) -> Any:
        if name not in _FUNCTION_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __func__(self) -> Any:
        name = self.name

        @functools.wraps(getattr(type(self.__self__), name))
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            run = Run()
            return run.finish(run.method(module, name)(*args, **kwargs))

        return method

    def __reduce__(self) -> Any:
        return _entry, (self.conversion, self.name)


@functools.cache
def _entry_type(kind: type, name: str) -> type:
    """torch.compile limits the graphs of one piece of code, so each method gets a copy of its own."""
    shared = _Entry.__call__
    call = FunctionType(shared.__code__.replace(co_name=f"{kind.__name__}_{name}"), shared.__globals__)
    return type("ConvertedMethod", (_Entry,), {"__call__": call, "__doc__": getattr(kind, name).__doc__})


def _entry(conversion: Conversion, name: str) -> Any:
    return _entry_type(conversion.kind, name)(conversion, name)


def _layer_for(kind: type) -> type | None:
    if kind in stock_callables.STOCK_LAYERS:
        return kind
    if not issubclass(kind, BatchNormBase) or issubclass(kind, _FusedBatchNorm):
        return None
    final = getattr(kind, "cls_to_become", None) or kind  # A lazy layer changes its class at its first call.
    layers = (fused for stock, fused in stock_callables.FUSED_LAYERS.items() if issubclass(final, stock))
    return next(layers, _FusedBatchNorm)


def _own_names(state: dict[str, Any], conversion: Conversion) -> list[str]:
    return [
        name
        for name, value in state.items()
        if value is conversion
        or (isinstance(value, Entry) and value.conversion is conversion and value.name == name)
        or (name in _PROTOCOLS and getattr(value, "__self__", None) is conversion)
    ]


def entry_names(kind: type) -> set[str]:
    """`forward`, and the methods that it reaches which may call a layer: others may call those directly."""
    methods = [(name, rewritten(kind, function)) for name, function in reached_from_forward(kind)]
    followed = [(name, found.method) for name, found in methods if found.function]
    return {"forward", *(name for name, method in followed if method and method.calls_sub_module)}


def attach(module: nn.Module, synchronised: bool, run_type: Callable[[], Run] = Run) -> None:
    """An attribute that someone else has set on the instance stays."""
    conversion = conversion_of(module)
    if conversion is None or conversion.reference() is not module:
        detach(module)
        conversion = Conversion(module, synchronised, run_type)
    conversion.set_synchronised(synchronised)
    attributes = {name: _entry(conversion, name) for name in sorted(entry_names(type(module)))}
    attributes.update({name: getattr(conversion, method) for name, method in _PROTOCOLS.items()})
    attributes[MARK] = conversion
    for name, value in attributes.items():
        vars(module).setdefault(name, value)


def detach(module: nn.Module) -> None:
    if (conversion := conversion_of(module)) is not None:
        for name in _own_names(vars(module), conversion):
            del vars(module)[name]
        conversion.run_type = Run  # A recorder holds the model.


def unpickle(stock: type, synchronised: bool) -> Any:
    """An empty converted module, for pickle and copy to fill."""
    if not (isinstance(stock, type) and issubclass(stock, nn.Module)):
        raise TypeError(f"a converted module's class must be a torch.nn.Module, not {stock!r}")
    module = stock.__new__(stock)
    attach(module, synchronised)
    return module
