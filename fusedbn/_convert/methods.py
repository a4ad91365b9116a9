"""The rewritten form of each function, made when it is first needed, and again when its code changes."""

import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from fusedbn._convert.analysis import Method
from fusedbn._convert.rewrite import rewrite
from fusedbn._convert.source import Unsupported, find_definition
from fusedbn._convert.stock_callables import is_followed
from fusedbn._torch import constant_under_compile


class Rewritten:
    """A function as the instances of `owner` see it. With no owner, it is no method."""

    def __init__(self, owner: type | None, original: FunctionType) -> None:
        self.code = original.__code__  # A reload replaces it, and the defaults.
        self.defaults, self.keywords = original.__defaults__, original.__kwdefaults__
        self.method: Method | None = None
        self.function: Any = None  # Takes a run, by the keyword `_fusedbn_run`.
        self.obstacle: Unsupported | None = None
        try:
            if is_followed(original):
                self.method = Method(find_definition(original), owner)
                self.method.check_rewritable()
                _check_attribute_access(owner)
                self.function = rewrite(self.method)
        except Unsupported as error:
            self.obstacle = Unsupported(str(error), error.cure)  # A copy holds no frames, and so no model.
        self.key = f"function_{next(_numbers)}"
        setattr(_by_key, self.key, self)


_numbers = itertools.count()
_by_code: dict[tuple[type | None, FunctionType], Rewritten] = {}
_by_key = SimpleNamespace()  # Unlike a dict, it may grow while torch.compile traces code that reads it.


def rewritten(owner: type | None, function: FunctionType) -> Rewritten:
    if torch.compiler.is_compiling():
        return getattr(_by_key, _key_of(owner, function))
    return _current(owner, function)


@constant_under_compile
def _key_of(owner: type | None, function: FunctionType) -> str:
    return _current(owner, function).key


def _current(owner: type | None, function: FunctionType) -> Rewritten:
    found = _by_code.get((owner, function))
    is_current = found and found.code is function.__code__ and found.defaults is function.__defaults__
    if found is None or not is_current or found.keywords is not function.__kwdefaults__:
        found = _by_code[owner, function] = Rewritten(owner, function)
    return found


@constant_under_compile
def find_function(kind: type, name: str, after: type | None = None) -> int:
    """The place in `kind.__mro__` of the class that defines `name`, or -1 if that is no plain function."""
    order = kind.__mro__
    if after is not None and after not in order:
        return -1
    for place in range(0 if after is None else order.index(after) + 1, len(order)):
        attributes = order[place].__dict__
        if name in attributes:
            return place if type(attributes[name]) is FunctionType else -1
    return -1


@constant_under_compile
def is_method_of(kind: type, function: Any) -> bool:
    """Whether a class of modules defines or inherits this function."""
    name = getattr(function, "__name__", "")
    return issubclass(kind, nn.Module) and function in implementations(kind, name)


def implementations(kind: type, name: str) -> Iterator[FunctionType]:
    """The definitions of a method, the overridden ones included."""
    return (vars(base)[name] for base in kind.__mro__ if type(vars(base).get(name)) is FunctionType)


def reached_from_forward(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """The model's own definitions of `forward` and of the methods that it calls, each with its name."""
    names = ["forward"]
    for name in names:
        for function in filter(is_followed, implementations(kind, name)):
            yield name, function
            if method := rewritten(kind, function).method:
                names += sorted(n for n in method.called_methods - set(names) if not n.startswith("__"))


def _check_attribute_access(owner: type | None) -> None:
    for name in ("__getattr__", "__getattribute__"):
        if owner and inspect.getattr_static(owner, name, None) is not inspect.getattr_static(nn.Module, name):
            raise Unsupported(f"is in a class that defines {name}", "move the layers to a sub-module")
