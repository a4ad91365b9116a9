"""Lets a model run without being changed.

Its modules stay the objects that they are, since a closure or a global may name one. For the while, each
holds a copy of its attributes.
"""

import contextlib
import copy
import functools
import inspect
import random
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fusedbn._convert.marks import Entry
from fusedbn._torch import HOOK_TABLES, ScriptModule, global_hook_tables, require_module_tables


@contextlib.contextmanager
def sandbox(model: nn.Module, inputs: Any) -> Iterator[Any]:
    """Gives a copy of `inputs`. Hooks stay registered, but do nothing."""
    require_module_tables()
    modules = [module for module in _reachable(model) if not isinstance(module, ScriptModule)]
    copier = _Copier(modules)
    states = [copier.attributes(module) for module in modules]
    devices = {tensor.device.index for tensor in model.parameters() if tensor.is_cuda}
    with contextlib.ExitStack() as stack:
        for module, state in zip(modules, states, strict=True):
            stack.callback(state.clear)  # It may be part of a cycle, and holds much memory.
            stack.callback(object.__setattr__, module, "__dict__", vars(module))
            stack.callback(object.__setattr__, module, "__class__", type(module))
            object.__setattr__(module, "__dict__", state)
        for table in global_hook_tables():
            stack.callback(table.update, dict(table))
            table.update(dict.fromkeys(table, _ignore))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.enter_context(torch.no_grad())
        yield copier.copy(inputs)


class _Copier:
    """A deep copy that shares what cannot be copied. Parameters are copied too: a forward may update them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.memo: dict[int, Any] = {id(module): module for module in modules}

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        """What the module leaves out of its own copies, such as Lightning's trainer, is shared."""
        kept = vars(module)
        with contextlib.suppress(Exception):  # Some refuse, such as a parametrized one.
            kept = state if isinstance(state := module.__getstate__(), dict) else kept
        names = [name for name in vars(module) if name not in HOOK_TABLES and kept.get(name) is not None]
        copies = {name: self.copy(vars(module)[name]) for name in names}
        hooks = {name: OrderedDict.fromkeys(vars(module)[name], _ignore) for name in HOOK_TABLES}
        return {**vars(module), **copies, **hooks}

    def copy(self, value: Any) -> Any:
        if id(value) not in self.memo:
            self.memo[id(value)] = self.fresh_copy(value)
        return self.memo[id(value)]

    def fresh_copy(self, value: Any) -> Any:
        if isinstance(value, Tensor) and (is_lazy(value) or not value.is_leaf):
            return value if is_lazy(value) else value.detach().clone()
        if isinstance(value, Entry) or type(value).__module__.startswith("fusedbn._convert"):
            return value
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return MethodType(value.__func__, self.copy(value.__self__))
        # Item by item, so that one which cannot be copied does not leave the others shared.
        if type(value) in (list, dict, OrderedDict):
            twin = self.memo[id(value)] = type(value)()
            if isinstance(twin, list):
                twin.extend(map(self.copy, value))
            else:
                twin.update({key: self.copy(item) for key, item in value.items()})
            return twin
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        finished = len(self.memo)
        try:
            return copy.deepcopy(value, self.memo)
        except Exception:  # Such as a lock, a file or a process group.
            while len(self.memo) > finished:  # These copies may be half made.
                self.memo.popitem()
            return self.copy_around(value)

    def copy_around(self, value: Any) -> Any:
        """For an ordinary object that holds something which cannot be copied."""
        kind = type(value)
        is_ordinary = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
        if not is_ordinary or not getattr(value, "__dict__", None):
            return value
        twin = self.memo[id(value)] = object.__new__(kind)
        vars(twin).update({name: self.copy(item) for name, item in vars(value).items()})
        return twin


def _reachable(model: nn.Module) -> list[nn.Module]:
    """The model's modules, and those that the functions among their attributes name."""
    found = dict.fromkeys(model.modules())
    queue = list(found)
    for module in queue:
        for value in vars(module).values():
            for named in _named_by(value):
                new = [m for m in named.modules() if m not in found] if isinstance(named, nn.Module) else []
                found.update(dict.fromkeys(new))
                queue += new
    return queue


def _named_by(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values(), *_named_by(value.func))
    if isinstance(value, MethodType | Entry):
        return (getattr(value, "__self__", None),)
    if isinstance(value, FunctionType):
        with contextlib.suppress(ValueError):  # An empty cell.
            variables = inspect.getclosurevars(value)
            return (*variables.nonlocals.values(), *variables.globals.values(), *(value.__defaults__ or ()))
    return ()


def _ignore(*_: Any) -> None:
    return None
