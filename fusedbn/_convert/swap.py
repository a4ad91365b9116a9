"""`convert` and `revert`: give each module of a model its new class, in place."""

import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fusedbn._convert import stock_callables
from fusedbn._convert.classes import converted_class, stock_class, survey
from fusedbn._convert.source import Unsupported
from fusedbn._torch import BatchNormBase

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, sync: bool = False, process_group: Any = None) -> Model:
    """Swaps every BatchNorm for fusedbn's, and fuses the residual add and the activation that follow it.

    The model is changed in place and returned. Its modules, parameters, buffers and hooks stay the same
    objects. Whatever cannot be shown to be the same function runs unfused; `explain` says what and why.

    Args:
        model: any module, a single layer included.
        sync: makes every BatchNorm a `SyncBatchNorm`. If one cannot be synchronised, raises `ValueError`
            and changes nothing.
        process_group: the ranks that share statistics, with `sync`. By default, all of them.
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group has no effect without sync=True")
    pinned = pinned_modules(model)
    plan = []
    for name, module in model.named_modules():
        if holds_batch_norm(module):
            try:
                plan.append((module, _new_class(module, sync, pinned.get(module))))
            except Unsupported as error:
                raise ValueError(f"cannot synchronise {name or 'the model'}: {error}") from None

    for module, new_class in plan:
        _set_class(module, new_class)
        if sync and isinstance(module, stock_callables.SYNC_LAYERS):
            if process_group is not None or not hasattr(module, "process_group"):
                module.process_group = process_group
        elif module not in pinned and _lazy_target(module) in stock_callables.FUSED_LAYERS:
            vars(module)["cls_to_become"] = stock_callables.FUSED_LAYERS[_lazy_target(module)]
    return model


def revert(model: Model) -> Model:
    """Gives every module its stock class back, in place, for folding, quantisation and shipping.

    A `SyncBatchNorm` becomes torch's, so that the model computes what it did.
    """
    check_model(model)
    if any(stock_callables.is_synchronised(module) for module in model.modules()):
        warnings.warn(
            "The model's own subclasses of BatchNorm are no longer synchronised after revert().", stacklevel=2
        )
    for module in model.modules():
        if stock_callables.is_synchronised(module):
            del module.process_group
        if vars(module).get("cls_to_become") in stock_callables.STOCK_LAYERS:
            del module.cls_to_become
        _set_class(module, stock_class(type(module)))
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def holds_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, BatchNormBase) for part in module.modules())


def pinned_modules(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that have to keep their class, each with the reason."""
    pinned: dict[nn.Module, str] = {}
    for module in model.modules():
        if holds_batch_norm(module) and survey(stock_class(type(module))).compares_classes:
            reason = f"{type(module).__name__} compares exact classes as it runs"
            pinned.update({part: reason for child in module.children() for part in child.modules()})
    return pinned


def _new_class(module: nn.Module, sync: bool, pinned_by: str | None) -> type:
    if sync and isinstance(module, BatchNormBase) and not isinstance(module, stock_callables.SYNC_LAYERS):
        if isinstance(module, LazyModuleMixin):
            raise Unsupported("it is lazy; run the model once before converting it")
        if "forward" in vars(module):
            raise Unsupported("its forward was replaced on the instance")
        if pinned_by:
            raise Unsupported(pinned_by)
    if pinned_by:
        return type(module)
    return converted_class(stock_class(type(module)), sync or stock_callables.is_synchronised(module))


def _set_class(module: nn.Module, kind: type) -> None:
    if kind is not type(module):  # A scripted module refuses any assignment.
        module.__class__ = kind


def _lazy_target(module: nn.Module) -> Any:
    return module.cls_to_become if isinstance(module, LazyModuleMixin) else None
