"""Symbols for the sizes and settings that a forward reads, so that the written one reads them too.

Arithmetic on a symbol is recorded. Where Python needs its value, as `if` and `range` do, it is *pinned*: the
written forward then checks that it still has that value.
"""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from fusedbn._graph.nodes import example

if TYPE_CHECKING:
    from fusedbn._modelnew.tracer import Tracer

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Symbol:
    def __init__(self, tracer: "Tracer", source: fx.Node) -> None:
        self.tracer, self.source = tracer, source

    def pinned(self) -> Any:
        return self.tracer.pin(self.source)

    def __bool__(self) -> bool:
        return self.tracer.pin(self.source) if self._is(bool) else bool(self != 0)

    def __neg__(self) -> Any:
        return self.tracer.compute(operator.neg, self)

    def _is(self, kind: type) -> bool:
        return type(example(self.source)) is kind


def _recording(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | int | float | torch.device | torch.dtype):
            # A tensor's own method records it.
            return NotImplemented if isinstance(other, Tensor) else _pinning(ordered)(self, other)
        return self.tracer.compute(function, *((other, self) if reflected else (self, other)))

    ordered = (lambda value, other: function(other, value)) if reflected else function
    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.pinned(), *arguments)


for _name in (*ARITHMETIC, *COMPARISONS):
    setattr(Symbol, f"__{_name}__", _recording(getattr(operator, _name), False))
for _name in ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _recording(getattr(operator, _name), True))
for _function in (int, float, str, repr, format, hash, round, abs, operator.index, math.ceil, math.floor):
    setattr(Symbol, f"__{_function.__name__}__", _pinning(_function))


# PyTorch's functions take these two classes wherever they take a number.
class _Integer(Symbol, torch.SymInt): ...  # type: ignore[misc]


class _Real(Symbol, torch.SymFloat): ...  # type: ignore[misc]


class _Other(Symbol):
    """A truth value, a device or a type."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(example(self.source), name)
        if name == "type" and self.source.op != "placeholder":  # of a tensor's device
            value = self.tracer.device_type()
        return self.tracer.pin(self.tracer.add(getattr, (self.source, name), value))

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Makes PyTorch's functions accept it. The tracer sees the call first."""
        return NotImplemented


def symbol_class(value: Any) -> type[Symbol] | None:
    kinds: dict[type, type[Symbol]] = {int: _Integer, float: _Real, bool: _Other}
    return _Other if isinstance(value, torch.device | torch.dtype) else kinds.get(type(value))
