"""Which modules conversion concerns, and what keeps one of them from being converted."""

import inspect
from types import MethodType
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from fusedbn._convert import stock_callables
from fusedbn._convert.frozen import find_frozen_norm
from fusedbn._convert.marks import conversion_of, has_own_forward
from fusedbn._convert.methods import implementations, reached_from_forward, rewritten
from fusedbn._convert.source import place_of
from fusedbn._torch import ScriptModule

# With one of these, a copy of the module might keep running the original.
_COPYING_METHODS = ["__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__"]
_COPYING_METHODS += ["__getnewargs__", "__getnewargs_ex__"]


class Obstacle(NamedTuple):
    reason: str  # With the file and line, where there is one.
    cure: str


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, ScriptModule):
        return "BatchNorm" in getattr(module, "original_name", "")
    return isinstance(module, stock_callables.NORM_CLASSES) or _is_frozen_norm(type(module))


def _is_frozen_norm(kind: type) -> bool:
    # The first test spares reading the source of nearly every class.
    forwards = [f for f in implementations(kind, "forward") if {"rsqrt"} <= set(f.__code__.co_names)]
    methods = [rewritten(kind, function).method for function in forwards]
    return any(method and find_frozen_norm(method) for method in methods)


def holds_norm(module: nn.Module) -> bool:
    return any(map(is_norm, module.modules()))


def calls_norm(module: nn.Module) -> bool:
    """Whether its own code, and no sub-module's, is likely to call a norm."""
    return is_norm(module) or any(
        is_norm(child) or (not has_forward(child) and calls_norm(child)) for child in module.children()
    )


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def has_stock_binding(module: nn.Module) -> bool:
    """Whether the instance holds its class's own `forward`, as it does after a temporary wrapper."""
    forward = vars(module).get("forward")
    return isinstance(forward, MethodType) and forward == MethodType(type(module).forward, module)


def refusal(module: nn.Module) -> Obstacle | None:
    """Why nothing may be set on the module."""
    if isinstance(module, ScriptModule):
        return Obstacle("it is TorchScript", "convert the Python module instead")
    if isinstance(module, torch.fx.GraphModule):
        return Obstacle("it is a torch.fx graph", "convert the module that was traced instead")
    if has_own_forward(module) and conversion_of(module) is None and not has_stock_binding(module):
        reason = f"its forward was replaced on the instance{_at(module.forward)}"
        return Obstacle(reason, "convert before that")
    kind = parametrize.type_before_parametrizations(module)
    for name in _COPYING_METHODS:
        method = inspect.getattr_static(kind, name, None)
        if method is not inspect.getattr_static(nn.Module, name, None):
            return Obstacle(f"{kind.__name__} defines {name}{_at(method)}", "move the layers to a sub-module")
    return None


def unfollowed_code(module: nn.Module) -> Obstacle | None:
    """Why the module's `forward`, or a method that it calls, runs as it was written."""
    kind = type(module)
    for _, function in reached_from_forward(kind):
        if (error := rewritten(kind, function).obstacle) is not None:
            return Obstacle(f"{function.__qualname__}() {error}{_at(function)}", error.cure)
    return None


def _at(function: object) -> str:
    try:
        return f" ({place_of(function)})"
    except AttributeError:  # It is no Python function.
        return ""


def rebuilds_its_network(model: nn.Module) -> Obstacle | None:
    """For the wrapper of ultralytics, whose methods would drop the conversion without a word."""
    if all(base.__module__ != "ultralytics.engine.model" for base in type(model).__mro__):
        return None
    return Obstacle(
        f"train() builds a new network, and predict() folds the BatchNorms away{_at(type(model).train)}",
        'model.add_callback("on_pretrain_routine_end", lambda trainer: fusedbn.convert(trainer.model))',
    )


def own_arithmetic(module: nn.Module) -> Obstacle | None:
    """For a subclass of BatchNorm that makes no call which the kernels could serve."""
    kind = type(module)
    if not isinstance(module, stock_callables.NORM_CLASSES) or not stock_callables.is_followed(kind.forward):
        return None
    names = {name for _, function in reached_from_forward(kind) for name in function.__code__.co_names}
    if names & {"forward", "batch_norm"} or _is_frozen_norm(kind):
        return None
    reason = f"{kind.forward.__qualname__}() does its own arithmetic{_at(kind.forward)}"
    return Obstacle(reason, "call super().forward or F.batch_norm")


def omission(module: nn.Module) -> Obstacle | None:
    """Why the norms that this module's own code calls are not all fused, as far as its class tells."""
    return refusal(module) or unfollowed_code(module) or own_arithmetic(module)
