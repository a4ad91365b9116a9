"""Whether the parts of PyTorch that a kernel stands in for still are what PyTorch ships."""

from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedbn._ops.activations import ACTIVATION_MODULES, SATURATING
from fusedbn._torch import CONVOLUTION_HELPERS, constant_under_compile, function_modes

_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, MethodDescriptorType)
_RANKED = {"Conv": "conv", "ConvTranspose": "conv_transpose", "MaxPool": "max_pool"}
_RANKED |= {"AvgPool": "avg_pool", "AdaptiveAvgPool": "adaptive_avg_pool"}
# Modules that change neither their input nor any state, each with the function that it calls.
HARMLESS_MODULES = {getattr(nn, f"{kind}{n}d"): f"{_RANKED[kind]}{n}d" for kind in _RANKED for n in (1, 2, 3)}
HARMLESS_MODULES[nn.Linear] = "linear"


def _parts() -> dict[Any, list[tuple[Any, str]]]:
    """For an operation's name or a module's class, the attributes through which it runs."""
    layers = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    parts: dict[Any, list[tuple[Any, str]]] = {
        "batch_norm": [(F, "batch_norm"), (torch, "batch_norm"), *((kind, "forward") for kind in layers)],
        "add": [(Tensor, "__add__"), (Tensor, "__iadd__")],
        nn.Identity: [(nn.Identity, "forward")],
        nn.Dropout: [(nn.Dropout, "forward"), (F, "dropout")],
    }
    parts["batch_norm"] += parts["add"]  # The portable path adds, where PyTorch's layer does not.
    for kind, name in ACTIVATION_MODULES.items():
        parts[name] = [(kind, "forward"), (F, name)]
    parts["relu"] += [(torch, "relu"), (torch, "relu_"), (Tensor, "relu")]
    parts |= {name: [(torch, name)] for name in SATURATING}
    parts["relu6"] += [(F, "hardtanh")]
    for kind, name in HARMLESS_MODULES.items():
        helpers = [(kind, helper) for helper in CONVOLUTION_HELPERS if name[:-2] == "conv"]
        parts[kind] = [(kind, "forward"), (F, name), *helpers]
    return parts


def _is_shipped(value: Any, owner: Any, name: str) -> bool:
    """Judged by where it comes from, since a patch may be older than fusedbn's import."""
    if type(value) not in _FUNCTION_TYPES or value.__name__ != name:
        return False
    if not isinstance(value, FunctionType):
        return True
    homes = [base.__name__ for base in owner.__mro__] if isinstance(owner, type) else None
    at_home = homes is None or value.__qualname__.partition(".")[0] in homes
    in_torch = str(value.__globals__.get("__name__")).partition(".")[0] == "torch"
    return at_home and in_torch and not hasattr(value, "__wrapped__")


def shipped(owner: Any, name: str) -> Any:
    """`owner.name` if it is PyTorch's own, and otherwise an object that equals nothing."""
    value = getattr(owner, name)
    return value if _is_shipped(value, owner, name) else object()


_PARTS = {key: [(*part, shipped(*part)) for part in parts] for key, parts in _parts().items()}


@constant_under_compile
def replaced_part(operation: Any) -> str | None:
    """The name of a patched function that `operation` would run, if there is one."""
    for owner, name, original in _PARTS[operation]:
        if getattr(owner, name) is not original and not _is_shipped(getattr(owner, name), owner, name):
            return f"{owner.__name__}.{name}"
    return None


class OwnMode(torch.overrides.TorchFunctionMode):
    """A mode of conversion itself, which is no reason to leave the kernels."""


def active_mode() -> str | None:
    """The name of a TorchFunctionMode that expects to see PyTorch's own functions, if there is one."""
    modes = [mode for mode in function_modes() if not isinstance(mode, OwnMode)]
    return type(modes[0]).__name__ if modes else None
