"""Replaces the Batch Renormalization layers of torchrl and sb3-contrib by ours."""

import sys
import warnings
from typing import Any

from torch import Tensor, nn

from fusedbn._batch_renorm import AnyBatchRenorm
from fusedbn._torch import has_hooks


def adopt_renorm(model: nn.Module) -> nn.Module:
    """Replaces each of torchrl's and sb3-contrib's Renorm layers in place, and returns the model.

    Given such a layer itself, it returns the new one. A new layer has the old one's settings, statistics and
    mode, and the very same parameters, so an optimizer that exists goes on working.
    """
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"adopt_renorm takes a module, such as an agent's `policy`, not {kind}")
    theirs = tuple(filter(None, (_torchrl_class(), _sb3_class())))
    layers = list(model.named_modules(remove_duplicate=False))
    if not any(isinstance(layer, (*theirs, AnyBatchRenorm)) for _, layer in layers):
        warnings.warn("the model has no BatchRenorm1d of torchrl or sb3-contrib", stacklevel=2)
    made: dict[nn.Module, nn.Module] = {}
    for name, layer in layers:
        if not isinstance(layer, theirs) or isinstance(layer, AnyBatchRenorm):
            continue
        if type(layer) not in theirs or has_hooks(layer) or "forward" in vars(layer):
            cause = "it is of a subclass, or has hooks or a forward of its own"
            warnings.warn(f"{name or 'the layer'} stays as it is: {cause}", stacklevel=2)
            continue
        if layer not in made:
            made[layer] = _from_torchrl(layer) if type(layer) is _torchrl_class() else _from_sb3(layer)
        if name:
            model.set_submodule(name, made[layer])
    return made.get(model, model)


# A model can only hold a layer of a library that has been imported.
def _torchrl_class() -> type[nn.Module] | None:
    return getattr(sys.modules.get("torchrl.modules.models.batchrenorm"), "BatchRenorm1d", None)


def _sb3_class() -> type[nn.Module] | None:
    return getattr(sys.modules.get("sb3_contrib.common.torch_layers"), "BatchRenorm1d", None)


def _from_torchrl(layer: Any) -> nn.Module:
    steps = layer.warmup_steps
    schedule = (0 if layer.smooth else steps, steps, steps) if steps > 0 else None
    settings = layer.eps, layer.momentum, True, layer.max_r, layer.max_d
    ours = AnyBatchRenorm(layer.num_features, *settings, schedule=schedule)
    return _take_state(ours, layer, layer.weight, layer.running_mean)


def _from_sb3(layer: Any) -> nn.Module:
    from fusedbn._sb3 import CrossQRenorm  # it imports sb3-contrib

    schedule = [layer.warmup_steps + 1] * 3  # theirs leaves the warmup a step after `warmup_steps`
    settings = layer.eps, layer.momentum, layer.affine, layer.rmax, layer.dmax
    ours = CrossQRenorm(layer.num_features, *settings, schedule=schedule)
    return _take_state(ours, layer, layer.scale, layer.ra_mean)


def _take_state(ours: AnyBatchRenorm, theirs: Any, weight: nn.Parameter, mean: Tensor) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not hold eps")  # here it is known
        ours.to(mean.device, mean.dtype).load_state_dict(theirs.state_dict())
    if ours.affine:
        ours.weight, ours.bias = weight, theirs.bias
    return ours.train(theirs.training)
