"""`convert` and `revert`, which change each module of a model in place."""

import warnings
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from fusedbn._batch_norm import _FusedBatchNorm
from fusedbn._batch_renorm import AnyBatchRenorm
from fusedbn._convert import obstacles, stock_callables
from fusedbn._convert.attachment import attach, detach
from fusedbn._convert.marks import conversion_of, has_own_forward
from fusedbn._convert.methods import reached_from_forward, rewritten
from fusedbn._convert.source import Unsupported
from fusedbn._convert.stock_callables import FUSED_LAYERS, STOCK_LAYERS
from fusedbn._convert.sync_check import check_synchronisable
from fusedbn._sync import SyncBatchNorm
from fusedbn._torch import BatchNormBase, ScriptModule

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, sync: bool = False, process_group: Any = None) -> Model:
    """Runs every BatchNorm on fusedbn's kernels, fused with the residual add and the activation after it.

    The model is changed in place and returned. Its modules keep their classes, and they, the parameters,
    the buffers and the hooks stay the same objects. Whatever cannot be shown to be the same function runs
    unfused; `explain` says what and why. If a whole module is left out, one warning names it and the cure.

    Args:
        model: any module, a single layer included.
        sync: gives every layer the statistics of all ranks. If one cannot have them, raises `ValueError`
            and changes nothing.
        process_group: the ranks that share statistics, with `sync`. By default, all of them.
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group has no effect without sync=True")
    modules = {name: module for name, module in model.named_modules() if obstacles.holds_norm(module)}
    for name, module in modules.items() if sync else ():
        try:
            _check_sync(module)
        except Unsupported as error:
            raise ValueError(f"cannot synchronise {name or 'the model'}: {error}") from None

    for module in modules.values():
        if obstacles.refusal(module) is None:
            _convert_module(module, sync, alone=module is model)
        if sync and isinstance(module, stock_callables.NORM_CLASSES):
            _join_group(module, process_group)
    _warn_of_omissions(model, modules)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, for folding, quantisation and shipping.

    fusedbn's layers become torch's. So does a synchronised one, so that the model computes what it did.
    """
    check_model(model)
    classes = {module: _stock_class(module) for module in model.modules()}
    losing = [m for m, kind in classes.items() if _is_synchronised(m) and kind is not nn.SyncBatchNorm]
    if losing:
        message = "The model's own subclasses of BatchNorm are no longer synchronised after revert()."
        warnings.warn(message, stacklevel=2)
    for module in losing:
        del module.process_group
    for module, kind in classes.items():
        detach(module)
        _set_class(module, kind)
        if vars(module).get("cls_to_become") in STOCK_LAYERS:  # A lazy layer from an old pickle.
            del module.cls_to_become
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _is_synchronised(module: nn.Module) -> bool:
    conversion = conversion_of(module)
    return conversion is not None and conversion.synchronised


def _lacks_sync(module: nn.Module) -> bool:
    return isinstance(module, BatchNormBase) and not issubclass(type(module), stock_callables.SYNC_LAYERS)


def _check_sync(module: nn.Module) -> None:
    if isinstance(module, ScriptModule) and obstacles.is_norm(module):
        if getattr(module, "original_name", "").startswith("Frozen"):
            return
        raise Unsupported("it is TorchScript")
    if not _lacks_sync(module) and not (isinstance(module, AnyBatchRenorm) and not module.sync):
        return
    if isinstance(module, LazyModuleMixin):
        raise Unsupported("it is lazy; run the model once before converting it")
    if obstacle := obstacles.refusal(module):
        raise Unsupported(obstacle.reason)
    if has_own_forward(module) and not obstacles.has_stock_binding(module) and not _is_synchronised(module):
        raise Unsupported("its forward was replaced on the instance")
    kind = parametrize.type_before_parametrizations(module)
    if issubclass(kind, _FusedBatchNorm) and kind not in STOCK_LAYERS:
        raise Unsupported("it extends a fusedbn layer; extend fusedbn.SyncBatchNorm instead")
    if kind not in FUSED_LAYERS:
        check_synchronisable(kind)


def _convert_module(module: nn.Module, sync: bool, alone: bool) -> None:
    kind = type(module)
    stands_in = isinstance(module, BatchNormBase) and not issubclass(kind, _FusedBatchNorm)
    if kind in FUSED_LAYERS and _becomes_fused_layer(module, alone):
        detach(module)
        module.__class__ = SyncBatchNorm if sync else FUSED_LAYERS[kind]
    synchronised = _is_synchronised(module) or (sync and _lacks_sync(module))
    has_code = any(rewritten(kind, function).function for _, function in reached_from_forward(kind))
    if stands_in or synchronised or has_code:
        if obstacles.has_stock_binding(module):
            del module.forward
        attach(module, synchronised)


def _join_group(layer: Any, process_group: Any) -> None:
    if isinstance(layer, AnyBatchRenorm):
        layer.sync = True
    if process_group is not None or not hasattr(layer, "process_group"):
        layer.process_group = process_group


def _becomes_fused_layer(layer: Any, alone: bool) -> bool:
    """The two cases in which a class changes."""
    # Without buffers, only its exact class tells Opacus that a layer mixes the samples.
    if _is_synchronised(layer) or layer.running_mean is None:
        return False
    # DistributedDataParallel refuses PyTorch's synchronised layer on the CPU.
    has_group = dist.is_available() and dist.is_initialized()
    if type(layer) is nn.SyncBatchNorm and has_group and layer.running_mean.is_cpu:
        return alone or "nccl" not in dist.get_backend() or not torch.cuda.is_available()
    return alone


def _stock_class(module: nn.Module) -> type:
    """The class that `revert` gives, before any parametrization."""
    kind = parametrize.type_before_parametrizations(module)
    kind = STOCK_LAYERS.get(kind, kind)
    return nn.SyncBatchNorm if kind in FUSED_LAYERS and _is_synchronised(module) else kind


def _set_class(module: nn.Module, kind: type) -> None:
    if kind is parametrize.type_before_parametrizations(module):  # A scripted module refuses any assignment.
        return
    if parametrize.is_parametrized(module):  # Its class holds the properties, and its copies share it.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind


def _warn_of_omissions(model: nn.Module, modules: dict[str, nn.Module]) -> None:
    if not modules:
        message = (
            f"convert() changed nothing: {type(model).__name__} has no BatchNorm among its sub-modules. "
            "Convert the module that holds the layers, after they are built and before they are folded."
        )
        warnings.warn(message, stacklevel=3)
        return
    omissions: dict[obstacles.Obstacle, list[str]] = {}
    if obstacle := obstacles.rebuilds_its_network(model):
        omissions[obstacle] = ["the model"]
    for name, module in modules.items():
        if obstacles.calls_norm(module) and (obstacle := obstacles.omission(module)):
            omissions.setdefault(obstacle, []).append(name or "the model")
    lines = [
        f"  {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {reason}. Cure: {cure}."
        for (reason, cure), names in omissions.items()
    ]
    if lines:
        warnings.warn("\n".join(["convert() left these modules unfused:", *lines]), stacklevel=3)
