"""How to tell a converted module, and whether a call of a module can be followed."""

import inspect
from typing import Any

from torch import nn

from fusedbn._torch import has_hooks, has_plain_call

MARK = "_fusedbn"


class Entry:
    """A method of a converted module, kept on the instance. `attachment` makes them."""

    def __init__(self, conversion: Any, name: str) -> None:
        self.conversion = conversion
        self.name = name


def conversion_of(module: Any) -> Any:
    """The module's `attachment.Conversion`, or None. A wrapper's `__getattr__` would give its content's."""
    return module._fusedbn if MARK in module.__dict__ else None


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone other than fusedbn has set `forward` on the instance."""
    if "forward" not in module.__dict__:
        return False
    forward: Any = module.forward
    is_entry = isinstance(forward, Entry) and forward.conversion is conversion_of(module)
    return not (is_entry and forward.name == "forward")


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`."""
    return has_plain_call(type(module)) and not has_hooks(module) and not has_own_forward(module)


def class_attribute(module: nn.Module, name: str) -> Any:
    """`module.name`, if the instance did not hide what its class has."""
    attribute = inspect.getattr_static(type(module), name)
    return attribute.__get__(module, type(module)) if hasattr(type(attribute), "__get__") else attribute
