"""The modules and functions that conversion relies on. Types are exact: a subclass may do anything."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from fusedbn import _torch
from fusedbn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from fusedbn._batch_renorm import AnyBatchRenorm
from fusedbn._ops.activations import ACTIVATION_MODULES, ActivationLike, parse_activation
from fusedbn._patches import HARMLESS_MODULES, replaced_part, shipped
from fusedbn._sync import SyncBatchNorm, Synchronised

FUSED_LAYERS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
STOCK_LAYERS = {fused: stock for stock, fused in FUSED_LAYERS.items()}
SYNC_LAYERS = (nn.SyncBatchNorm, Synchronised)
NORM_CLASSES = (_torch.BatchNormBase, AnyBatchRenorm)

# PyTorch's, which a kernel may stand in for.
BATCH_NORM_FUNCTION = shipped(F, "batch_norm")
BATCH_NORM_FORWARD = shipped(nn.BatchNorm2d, "forward")
SYNC_FORWARD = shipped(nn.SyncBatchNorm, "forward")
SEQUENTIAL_FORWARD = shipped(nn.Sequential, "forward")
# fusedbn's, which take a residual and an activation.
OWN_FORWARDS = {BatchNorm2d.forward, SyncBatchNorm.forward, AnyBatchRenorm.forward}
SYNC_FORWARDS = {SYNC_FORWARD, SyncBatchNorm.forward}
LAYER_FORWARDS = {BATCH_NORM_FORWARD, SYNC_FORWARD, *OWN_FORWARDS}

# Testing, comparing, indexing or iterating over them runs none of the model's code, and reads no tensor.
INERT_TYPES = {type(None), bool, int, float, str, range, torch.Size, FunctionType, *HARMLESS_MODULES}
INERT_TYPES |= {nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Dropout, *ACTIVATION_MODULES}
_QUESTIONS = [_torch.traceable_assert, _torch.is_jit_scripting, _torch.is_jit_tracing]


def is_followed(callee: Any) -> bool:
    """Whether it is a function of the model's own, and not of PyTorch or fusedbn."""
    if type(callee) is not FunctionType:
        return False
    package = str(callee.__globals__.get("__name__")).partition(".")[0]
    wraps_own = hasattr(callee, "__wrapped__") and is_followed(callee.__wrapped__)
    return package not in ("torch", "fusedbn") or wraps_own or callee is SEQUENTIAL_FORWARD


def is_batch_norm_function(callee: Any) -> bool:
    """Whether it is `F.batch_norm`, as shipped or as patched."""
    return callee is BATCH_NORM_FUNCTION or callee is F.batch_norm


def is_question(callee: Any) -> bool:
    """Whether a call with inert arguments neither reads a tensor nor changes the model."""
    return isinstance(callee, FunctionType) and _is_question(callee)


@_torch.constant_under_compile
def _is_question(function: FunctionType) -> bool:
    logs_usage = (function.__module__, function.__name__) == ("torchvision.utils", "_log_api_usage_once")
    return logs_usage or function in _QUESTIONS or function is torch.compiler.is_compiling


def relu_method(input: Any) -> Any:
    return input.relu()


_shared_module = functools.lru_cache(maxsize=64)(lambda kind, argument: kind(argument))


def _with_argument(kind: type, argument: Any) -> ActivationLike:
    if type(argument) not in (int, float, str):
        return None
    return kind(argument) if torch.compiler.is_compiling() else _shared_module(kind, argument)


# Each takes the function's arguments after the input.
ACTIVATION_FUNCTIONS: dict[Callable[..., Any], Callable[..., ActivationLike]] = {
    relu_method: lambda: "relu",
    shipped(torch, "relu"): lambda: "relu",
    shipped(torch, "relu_"): lambda: "relu",
    shipped(F, "relu"): lambda inplace=False: "relu",
    shipped(F, "relu6"): lambda inplace=False: "relu6",
    shipped(F, "hardswish"): lambda inplace=False: "hardswish",
    shipped(F, "silu"): lambda inplace=False: "silu",
    shipped(F, "mish"): lambda inplace=False: "mish",
    shipped(F, "leaky_relu"): lambda negative_slope=0.01, inplace=False: _with_argument(
        nn.LeakyReLU, negative_slope
    ),
    shipped(F, "elu"): lambda alpha=1.0, inplace=False: _with_argument(nn.ELU, alpha),
    shipped(F, "gelu"): lambda approximate="none", **out: (
        None if out else _with_argument(nn.GELU, approximate)
    ),
}


def activation(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActivationLike:
    """What `callee(x, *args, **kwargs)` is to a layer, or None if it cannot be fused."""
    if isinstance(callee, functools.partial) and type(callee) is functools.partial and not callee.args:
        return activation(callee.func, args, {**callee.keywords, **kwargs})
    if type(callee) in ACTIVATION_MODULES and not args and not kwargs:
        try:
            parse_activation(callee)
        except (TypeError, ValueError):
            return None
        return callee
    if isinstance(callee, (FunctionType, BuiltinFunctionType)) and callee in ACTIVATION_FUNCTIONS:
        return ACTIVATION_FUNCTIONS[callee](*args, **kwargs)
    return None


def activation_name(activation: str | nn.Module) -> str:
    return activation if isinstance(activation, str) else ACTIVATION_MODULES[type(activation)]


def returns_its_input(callee: Any) -> bool:
    kind = type(callee)
    inactive = kind is nn.Identity or (kind is nn.Dropout and (not callee.training or callee.p == 0))
    return inactive and replaced_part(kind) is None


def is_harmless(callee: Any) -> bool:
    """Whether a BatchNorm can wait while it runs."""
    kind = type(callee)
    return (kind in HARMLESS_MODULES or kind is nn.Identity) and replaced_part(kind) is None
