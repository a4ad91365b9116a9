"""What a written forward takes for granted about its model's layers, and a fast check of it."""

import contextlib
import dis
import functools
import hashlib
import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedbn._torch import (
    CHILD_TABLE,
    CONVOLUTION_HELPERS,
    HOOK_TABLES,
    global_hook_tables,
    require_module_tables,
)

_ADVICE = "Write the model anew with `--reference ... --export`, or edit forward and its Assumptions."
GRAPHS = "_fusedbn_graphs"  # the attribute in which a model keeps its CUDA graphs
BOOKKEEPING = {GRAPHS, *(name for name in vars(nn.Module()) if name.startswith("_"))}
# Python 3.10 has an instruction for each operator.
_SIGNS = {"BINARY_ADD": "+", "BINARY_SUBTRACT": "-", "BINARY_MULTIPLY": "*", "BINARY_TRUE_DIVIDE": "/"}
_SIGNS |= {
    "BINARY_FLOOR_DIVIDE": "//",
    "BINARY_MODULO": "%",
    "BINARY_POWER": "**",
    "UNARY_NEGATIVE": "negative",
}
_SIGNS |= {"BINARY_MATRIX_MULTIPLY": "@", "BINARY_AND": "&", "BINARY_OR": "|"}


def structure_of(model: nn.Module) -> str:
    """A digest of the layers' names and classes, their numbers of hooks, and the objects that they hold."""
    require_module_tables()
    rows: list[Any] = []
    for path, layer in model.named_modules(remove_duplicate=False):
        if path:
            rows.append((path, _name(type(layer)), sum(len(vars(layer)[table]) for table in HOOK_TABLES)))
        if not type(layer).__module__.startswith("torch."):
            own = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
            rows += [(name, _contents(value)) for name, value in own.items() if _is_opaque(value)]
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:12]


def digest_of(model: nn.Module) -> str:
    """The structure, and then all else that forward could have seen without its being written or pinned."""
    rows: list[Any] = []
    first_names: dict[int, str] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        is_own = not type(layer).__module__.startswith("torch.")
        attributes = {name: value for name, value in vars(layer).items() if name not in BOOKKEEPING}
        tensors = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        tensors |= layer.named_buffers(recurse=False, remove_duplicate=False)
        tensors |= {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
        named = {path: layer} | {f"{path}.{name}": tensor for name, tensor in tensors.items()}
        firsts = {name: first_names.setdefault(id(value), name) for name, value in named.items()}
        rows += [("shared", name, first) for name, first in firsts.items() if name != first]
        if is_own or isinstance(layer, nn.ParameterList | nn.ParameterDict):  # How its tensors broadcast.
            rows += [(path, name, [size == 1 for size in tensor.shape]) for name, tensor in tensors.items()]
        if is_own:
            hidden = {name: value for name, value in attributes.items() if not _is_traced(value)}
            rows += [
                (path, name, _all_contents(value)) for name, value in hidden.items() if name != "forward"
            ]
        if path and ("forward" in attributes or attributes.get("inplace")):
            rows.append((path, "forward" in attributes, bool(attributes.get("inplace"))))
    for kind, name in _methods(model):
        if _is_patched(kind, name):
            rows.append(("patched", name, _all_contents(getattr(kind, name))))
    return f"{structure_of(model)}-{hashlib.sha256(repr(rows).encode()).hexdigest()[:8]}"


def _methods(model: nn.Module) -> Iterator[tuple[type, str]]:
    """Those whose work a written forward may do in their place, each with its class."""
    inner = dict.fromkeys(type(layer) for layer in model.modules() if layer is not model)
    for kind in dict.fromkeys([type(model), *inner]):
        own = [base for base in kind.__mro__[:-1] if not base.__module__.startswith("torch.")]
        names = {name for base in own for name, value in vars(base).items() if type(value) is FunctionType}
        names = {name for name in names if name != "forward" and not name.startswith("__")}
        if kind in inner:
            names |= {name for name in ("forward", "__call__", *CONVOLUTION_HELPERS) if hasattr(kind, name)}
        yield from ((kind, name) for name in sorted(names))


def _is_patched(kind: type, name: str) -> bool:
    """Whether no class's body defines this method. A patch may be older than the file."""
    home, method = next(base for base in kind.__mro__ if name in vars(base)), getattr(kind, name)
    if home is nn.Module:
        return getattr(method, "__globals__", {}).get("__name__") != nn.Module.__module__
    is_at_home = getattr(method, "__qualname__", "") == f"{home.__qualname__}.{name}"
    return not is_at_home or hasattr(method, "__wrapped__")


def _is_traced(value: Any) -> bool:
    """A written forward reads such a value itself, or pins it."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_traced, value.values() if isinstance(value, dict) else value))
    is_setting = isinstance(value, int | float | complex | str | torch.dtype | torch.device)
    return value is None or is_setting or isinstance(value, Tensor | Assumptions)


def _all_contents(value: Any, depth: int = 6) -> Any:
    if value is None or isinstance(value, int | float | str | bytes | range | slice | torch.dtype):
        return repr(value)
    if depth == 0 or isinstance(value, Tensor | nn.Module):
        return None
    if isinstance(value, FunctionType) and "<" in value.__qualname__:  # Its name does not identify it.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        value = _words_of(value), value.__defaults__, value.__kwdefaults__, cells
    elif isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    elif hasattr(value, "__name__"):
        return _name(value)
    elif hasattr(value, "tolist"):  # such as NumPy's arrays
        return repr(value.tolist())
    elif isinstance(value, set | frozenset):
        return sorted(repr(_all_contents(item, depth - 1)) for item in value)
    elif isinstance(value, Mapping):
        value = list(value.items())
    elif not isinstance(value, Sequence):
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        value = _name(type(value)), *((name, getattr(value, name, None)) for name in names)
    return [_all_contents(item, depth - 1) for item in value]


def _words_of(function: FunctionType) -> list[str]:
    """Its names, numbers and operators in their order, which Python's releases agree on. Not its bytecode."""
    words = []
    for step in dis.get_instructions(function):
        if "LOAD_" in step.opname or step.opname == "RETURN_CONST":
            loaded = (
                step.argval if isinstance(step.argval, tuple) and "FAST" in step.opname else [step.argval]
            )
            words += [
                re.sub(r"(_\d+)+$", "", str(item)) for item in loaded if isinstance(item, int | float | str)
            ]
        elif step.opname in ("BINARY_OP", "COMPARE_OP") and step.argrepr != "[]":
            words.append(re.sub(r"bool|[()]", "", step.argrepr))
        elif step.opname in _SIGNS:
            words.append(_SIGNS[step.opname])
    return words


def _name(definition: Any) -> str:
    return re.sub(r"(_\d+)+$", "", definition.__name__)  # An exported file may number it.


def _is_opaque(value: Any) -> bool:
    """Such as a lambda or a configuration. What forward takes from these cannot be seen."""
    if isinstance(value, list | tuple | dict):
        return any(map(_is_opaque, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "__dict__") and not isinstance(value, Tensor | Assumptions)


def _contents(value: Any, depth: int = 4) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if depth == 0 or isinstance(value, Tensor | nn.Module):
        return None
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("torch."):
        value = _name(value), value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, functools.partial):
        value = value.func, value.args, value.keywords
    elif hasattr(value, "__name__"):
        return _name(value)
    elif not isinstance(value, list | tuple):
        value = list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).items())
    return [_contents(item, depth - 1) for item in value]


_global_hooks = functools.cache(global_hook_tables)


def _hidden_in(table: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The entries that a written forward neither reads nor pins, also inside lists and dictionaries."""
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if key not in BOOKKEEPING and not _is_traced(value):
            yield table, key, value
            yield from _hidden_in(value) if isinstance(value, list | tuple | dict) else ()


def _is_at(table: Any, key: Any, value: Any) -> bool:
    with contextlib.suppress(LookupError):
        return table[key] is value
    return False


class _Watch(NamedTuple):
    """What must stay as it is, in lists whose comparisons loop in C."""

    owners: list[Any]
    names: list[str]
    values: list[Any]
    tables: list[dict[Any, Any]]
    copies: list[dict[Any, Any]]
    empty: list[dict[Any, Any]]
    without_forward: list[dict[str, Any]]  # the attributes of the layers that have their class's
    hidden: list[tuple[Any, Any, Any]]  # a table, a key, and the lambda or the like that is there

    def holds(self) -> bool:
        return (
            not any(self.empty)
            and self.tables == self.copies
            and list(map(getattr, self.owners, self.names)) == self.values
            and not any(map(operator.contains, self.without_forward, itertools.repeat("forward")))
            and all(_is_at(*entry) for entry in self.hidden)
        )


class Assumptions:
    """The layers that forward was written for, and by layer the settings whose values it holds."""

    _watch: _Watch | None = None

    def __init__(
        self, model: nn.Module, structure: str, settings: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        self._structure, self._settings = structure, settings or {}
        self._verify(model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy watches its own model, from its first call on."""
        return {"_structure": self._structure, "_settings": self._settings}

    def check(self, model: nn.Module) -> None:
        """Raises if forward would no longer do what the model's layers and settings say."""
        if self._watch is None or not self._watch.holds():  # Only a change makes it walk the model.
            self._verify(model)
        if any(_global_hooks()) and "-" in self._structure:
            raise RuntimeError(
                "forward calls only some of its layers, so a global module hook would miss others"
            )

    def _verify(self, model: nn.Module) -> None:
        # The files of earlier releases hold the structure alone.
        if (digest_of if "-" in self._structure else structure_of)(model) != self._structure:
            raise RuntimeError(
                "forward was written for other layers: the constructor's arguments give another structure, "
                "or a layer was added, removed, given a hook or a forward, or replaced by another kind, "
                f"or a method of its class was, or an attribute such as a lambda. {_ADVICE}"
            )
        pinned: list[tuple[Any, str, Any]] = []
        for path, settings in self._settings.items():
            layer = model.get_submodule(path)
            for name, value in settings.items():
                if (found := getattr(layer, name)) != value:
                    place = ".".join(filter(None, [path, name]))
                    raise RuntimeError(f"forward was written for {place}={value!r}, not {found!r}. {_ADVICE}")
                pinned.append((layer, name, value))
        _, *layers = everything = list(model.modules())
        watched = [
            (layer, name) for layer in layers for name in ("forward", "inplace") if name in vars(layer)
        ]
        pinned += [(*place, getattr(*place)) for place in (*watched, *_methods(model))]
        tables = [vars(layer)[CHILD_TABLE] for layer in everything]
        tables += [vars(layer)[table] for layer in layers for table in HOOK_TABLES]
        own = [layer for layer in everything if not type(layer).__module__.startswith("torch.")]
        self._watch = _Watch(
            owners=[owner for owner, _, _ in pinned],
            names=[name for _, name, _ in pinned],
            values=[value for _, _, value in pinned],
            tables=[table for table in tables if table],
            copies=[dict(table) for table in tables if table],
            empty=[table for table in tables if not table],
            without_forward=[vars(layer) for layer in layers if "forward" not in vars(layer)],
            hidden=[entry for layer in own if "-" in self._structure for entry in _hidden_in(vars(layer))],
        )
