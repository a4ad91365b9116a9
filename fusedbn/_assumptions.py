"""What a written forward takes for granted about its model's layers, and a fast check of it."""

import functools
import hashlib
import re
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fusedbn._torch import CHILD_TABLE, HOOK_TABLES, require_module_tables

_ADVICE = "Write the model anew with `--reference ... --export`, or edit forward and its Assumptions."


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


class Assumptions:
    """The layers that forward was written for, and by layer the settings whose values it holds."""

    def __init__(
        self, model: nn.Module, structure: str, settings: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        self._structure, self._settings = structure, settings or {}
        self._verify(model)

    def check(self, model: nn.Module) -> None:
        """Raises if forward would no longer do what the model's layers and settings say."""
        # These comparisons loop in C. Only a change makes it walk the model.
        if self._tables != self._copies or list(map(getattr, self._owners, self._names)) != self._expected:  # type: ignore[arg-type]
            self._verify(model)

    def _verify(self, model: nn.Module) -> None:
        if structure_of(model) != self._structure:
            raise RuntimeError(
                "forward was written for other layers: the constructor's arguments give another structure, "
                f"or a layer was added, removed, given a hook or replaced by another kind. {_ADVICE}"
            )
        pinned = []
        for path, settings in self._settings.items():
            layer = model.get_submodule(path)
            for name, value in settings.items():
                if (found := getattr(layer, name)) != value:
                    place = ".".join(filter(None, [path, name]))
                    raise RuntimeError(f"forward was written for {place}={value!r}, not {found!r}. {_ADVICE}")
                pinned.append((layer, name, value))
        self._owners, self._names, self._expected = ([row[i] for row in pinned] for i in range(3))
        layers = list(model.modules())
        self._tables = [vars(layer)[CHILD_TABLE] for layer in layers]
        self._tables += [vars(layer)[table] for layer in layers[1:] for table in HOOK_TABLES]
        self._copies = [dict(table) for table in self._tables]
