"""The modules and functions that conversion relies on. Types are exact: a subclass may do anything."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from fusedbn import functional
from fusedbn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from fusedbn._ops.activations import ACTIVATION_MODULES, ActivationLike, parse_activation
from fusedbn._sync import SyncBatchNorm
from fusedbn._torch import outside_compile

FUSED_LAYERS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
STOCK_LAYERS = {fused: stock for stock, fused in FUSED_LAYERS.items()}
SYNC_LAYERS = (nn.SyncBatchNorm, SyncBatchNorm)
LAYER_FORWARDS = {BatchNorm2d.forward, SyncBatchNorm.forward}
BATCH_NORM_FUNCTION = F.batch_norm

# They change neither their input nor any state, so a BatchNorm can wait while they run.
HARMLESS_MODULES = {nn.Identity, nn.Linear} | {
    getattr(nn, f"{name}{rank}d")
    for name in ("Conv", "ConvTranspose", "AvgPool", "MaxPool", "AdaptiveAvgPool")
    for rank in (1, 2, 3)
}
# Testing, comparing, indexing or iterating over them runs none of the model's code, and reads no tensor.
INERT_TYPES = {
    *(type(None), bool, int, float, str, range),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Dropout),
    *HARMLESS_MODULES,
    *ACTIVATION_MODULES,
}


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
    torch.relu: lambda: "relu",
    torch.relu_: lambda: "relu",
    F.relu: lambda inplace=False: "relu",
    F.relu6: lambda inplace=False: "relu6",
    F.hardswish: lambda inplace=False: "hardswish",
    F.silu: lambda inplace=False: "silu",
    F.mish: lambda inplace=False: "mish",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: _with_argument(nn.LeakyReLU, negative_slope),
    F.elu: lambda alpha=1.0, inplace=False: _with_argument(nn.ELU, alpha),
    F.gelu: lambda approximate="none", **out: None if out else _with_argument(nn.GELU, approximate),
}


def activation(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ActivationLike:
    """What `callee(x, *args, **kwargs)` is to a layer, or None if it cannot be fused."""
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
    return kind is nn.Identity or (kind is nn.Dropout and (not callee.training or callee.p == 0))


def is_synchronised(module: nn.Module) -> bool:
    """Whether `module` is a subclass of BatchNorm that conversion made a SyncBatchNorm."""
    return getattr(type(module), "_fusedbn_adds_sync", False)


def fused_batch_norm(
    layer: nn.Module,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Callable[..., Tensor]:
    """A call of `F.batch_norm` by `layer`, as a function of the input, the residual and the activation."""
    if (
        training
        and layer.training
        and is_synchronised(layer)
        and dist.is_available()
        and dist.is_initialized()
    ):
        settings = {"process_group": layer.process_group, "momentum": momentum, "eps": eps}
        tensors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
        return functools.partial(_synchronised_call, {**settings, **tensors})

    def normalize(input: Tensor, residual: Tensor | None = None, activation: ActivationLike = None) -> Tensor:
        state = running_mean, running_var, weight, bias, training, momentum, eps
        return functional.batch_norm(input, *state, residual=residual, activation=activation)

    return normalize


@outside_compile
def _synchronised_call(state: dict[str, Any], input: Tensor, *fused: Any) -> Tensor:
    stand_in = object.__new__(SyncBatchNorm)  # A whole module takes too long to build for every call.
    # The calling layer counts its own batches.
    vars(stand_in).update(state, training=True, track_running_stats=True, num_batches_tracked=None)
    return stand_in.forward(input, *fused)
