"""Makes the backend's name known to torch.compile, without the seconds that importing Dynamo takes."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fusedbn._torch import BACKEND_REGISTRY, offer_backend

NAME, TARGET = "fusedbn", "fusedbn._graph.backend:backend"  # as in pyproject.toml's entry point


def register_backend() -> None:
    """Serves where the entry point cannot: in a checkout that is not installed."""
    if BACKEND_REGISTRY in sys.modules:
        offer_backend(sys.modules[BACKEND_REGISTRY], NAME, TARGET)
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


class _RegistryWatcher(importlib.abc.MetaPathFinder):
    """Lets the other finders find Dynamo's registry, and adds the name once that module has run."""

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        if name != BACKEND_REGISTRY or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _OfferingLoader(spec.loader)
        return spec


class _OfferingLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader) -> None:
        self.loader = loader

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        offer_backend(module, NAME, TARGET)
