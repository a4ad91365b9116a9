"""How values, functions and the paths of a model's parts are written in Python."""

import builtins
import keyword
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

_NAMESPACES = {"F.": F, "torch.": torch, "torch.fft.": torch.fft, "torch.linalg.": torch.linalg}
_NAMESPACES |= {"torch.special.": torch.special, "operator.": operator, "": builtins}


class Unwritable(Exception):
    """A value or a function has no name in Python source."""


def literal(value: Any, special: Callable[[Any], str | None] = lambda _: None) -> str:
    """`special` spells what it knows better, such as a graph's nodes."""
    if (text := special(value)) is not None:
        return text

    def inner(item: Any) -> str:
        return literal(item, special)

    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) is str:
        return repr(value) if '"' in value or "'" in value else f'"{repr(value)[1:-1]}"'
    if value is None or type(value) in (bool, int, float, complex):
        return repr(value)
    if value is Ellipsis:
        return "..."
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return str(value)
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, tuple):
        return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in value.items())}}}"
    if isinstance(value, slice):
        return f"slice({inner(value.start)}, {inner(value.stop)}, {inner(value.step)})"
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return inner(value.item())
    if callable(value):
        return function_name(value)
    raise Unwritable(f"a {type(value).__name__} cannot be written as source")


def hide_nodes(value: Any) -> str | None:
    return "node" if isinstance(value, fx.Node) else None


def is_literal(value: Any) -> bool:
    try:
        literal(value, hide_nodes)
    except Unwritable:
        return False
    return True


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if type(function).__name__.startswith("OpOverload") and str(function).startswith("aten."):
        return f"torch.ops.{function}"
    # Such as `linalg_norm` and `log_sigmoid`.
    spellings = name, name.partition("_")[2], name.replace("_", "")
    for prefix, namespace in _NAMESPACES.items():
        for spelling in spellings:
            if spelling and vars(namespace).get(spelling) is function:
                return prefix + spelling
    raise Unwritable(f"{name} is not one of PyTorch's public functions")


def member(owner: str, name: str) -> str:
    is_plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if is_plain else f"getattr({owner}, {literal(name)})"
