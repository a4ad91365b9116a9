"""Gives a converted subclass of BatchNorm the statistics of all ranks, as it runs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fusedbn._convert import stock_callables
from fusedbn._convert.layer_calls import FunctionalCall
from fusedbn._convert.marks import conversion_of
from fusedbn._patches import OwnMode
from fusedbn._sync import exchange_of


def pools(layer: nn.Module) -> bool:
    return exchange_of(layer) is not None


def takes_over(layer: nn.Module, call: FunctionalCall) -> bool:
    """Whether this call of `F.batch_norm`, by a converted module, needs the other ranks."""
    return bool(call.training) and conversion_of(layer).synchronised and pools(layer)


def pooling(run: Any, layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The subclass's own `forward`, with every call of `F.batch_norm` synchronised, followed or not."""
    return functools.partial(_call_pooling, run, layer, forward) if pools(layer) else forward


class _Pooling(OwnMode):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if stock_callables.is_batch_norm_function(func):
            self.calls += 1
            call = FunctionalCall(*args[1:], **kwargs)
            if call.training:
                return call.pooled(self.layer, args[0])
        return func(*args, **kwargs)


def _call_pooling(run: Any, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, mode = run.layer_calls, _Pooling(layer)
    with mode:
        result = forward(*args, **kwargs)
    if mode.calls == 0 and run.layer_calls == before:
        raise RuntimeError(
            f"{type(layer).__name__} cannot be synchronised: this call of its forward reached neither "
            "BatchNorm's forward nor F.batch_norm"
        )
    return result


def warn_if_replaced(layer: nn.Module) -> None:
    """For a layer of PyTorch's that a converted module calls."""
    if torch.compiler.is_compiling() or not isinstance(layer, nn.SyncBatchNorm):
        return
    if layer.training and dist.is_available() and dist.is_initialized():
        warnings.warn(
            "A converted model's layers were replaced by torch.nn.SyncBatchNorm, as Lightning's "
            "sync_batchnorm=True does, and no longer run on fusedbn's kernels. Call fusedbn.convert(model) "
            "after the replacement, or fusedbn.convert(model, sync=True) in its place.",
            stacklevel=1,
        )
