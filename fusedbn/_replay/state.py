"""All that a forward can read from its model, and a fast check that none of it has changed."""

import contextlib
import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._assumptions import BOOKKEEPING, GRAPHS
from fusedbn._ops.compiling import is_real
from fusedbn._torch import (
    BUFFER_TABLE,
    CHILD_TABLE,
    HOOK_TABLES,
    PARAMETER_TABLE,
    form_guard,
    global_hook_tables,
)

_TENSOR_TABLES = PARAMETER_TABLE, BUFFER_TABLE
_forward_of = operator.attrgetter("forward")


class State:
    """A graph holds the settings' values and the tensors' addresses, and reads the tensors' values anew."""

    def __init__(self, model: nn.Module) -> None:
        layers = list(model.modules())
        # Nothing here refers to the model itself, so that deleting it frees its graphs at once.
        self._layers, self._own = layers[1:], _own_values(model)
        self._kinds: list[Any] = list(map(type, self._layers))
        self._forwards = {kind: kind.forward for kind in self._kinds}
        self._tables = [vars(layer)[name] for layer in layers for name in _TENSOR_TABLES]
        self.tensors = list({id(t): t for t in _values_in(self._tables) if t is not None}.values())
        settings = [v for layer in layers for name, v in vars(layer).items() if name not in BOOKKEEPING]
        nested = list(_nested(settings))
        # Comparing dictionaries is the fastest check. To PyTorch's own layers, equal settings are the same.
        self._stock = [vars(layer) for layer in self._layers if _is_stock(layer)]
        self._stock_copies = [dict(attributes) for attributes in self._stock]
        tables: list[Any] = [vars(layer) for layer in self._layers if not _is_stock(layer)]
        tables += [*self._tables, *(vars(layer)[CHILD_TABLE] for layer in layers)]
        tables += [value for value in nested if isinstance(value, dict | list)]
        self._empty = [table for table in tables if not table]
        # The last entry shows a change in their number.
        self._live = [*(t.values() if isinstance(t, dict) else t for t in tables if t), [object()]]
        self._held = list(itertools.chain.from_iterable(self._live))
        self._hooks = [vars(layer)[name] for layer in self._layers for name in HOOK_TABLES]
        self._hooks += global_hook_tables()
        # A graph would not pass a gradient to a tensor that is no parameter or buffer.
        has_others = any(isinstance(value, Tensor) for value in nested)
        is_plain = not has_others and all(is_real(t) and t.layout == torch.strided for t in self.tensors)
        self.devices = {tensor.device for tensor in self.tensors} if is_plain else None
        # A frozen vector may serve as a running statistic.
        self.statistics = [t for t in self.tensors if not isinstance(t, nn.Parameter) or _is_frozen_vector(t)]
        # PyTorch does not count a change through `data`.
        self.hides_changes = any(_may_use_data(layer.forward) for layer in layers if not _is_stock(layer))
        # These also keep the memory, so that no later tensor has the same address.
        self._memory = [tensor.data for tensor in self.tensors] if is_plain else []
        self._addresses = list(map(Tensor.data_ptr, self._memory))  # Resizing a storage moves it.
        self._keep_their_form = form_guard(self.tensors if is_plain else [])

    def holds(self, model: nn.Module) -> bool:
        """Each loop runs in C, since the GPU waits for them."""
        own = _own_values(model)
        with contextlib.suppress(RuntimeError, ValueError):  # A setting has become a tensor or an array.
            return (
                len(own) == len(self._own)
                and all(map(operator.is_, own, self._own))
                and self._stock == self._stock_copies
                and all(map(operator.is_, itertools.chain.from_iterable(self._live), self._held))
                and not any(self._empty)
                and self._keep_their_form()
                and (not self._memory or list(map(Tensor.data_ptr, self.tensors)) == self._addresses)
                and list(map(type, self._layers)) == self._kinds
                and all(map(operator.is_, map(_forward_of, self._forwards), self._forwards.values()))
            )
        return False

    def has_its_memory(self) -> bool:
        """Whether a graph can still run, if perhaps not as the model now would."""
        return list(map(Tensor.data_ptr, self._memory)) == self._addresses

    def has_hooks(self) -> bool:
        return any(self._hooks)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[list[Tensor]]:
        """Gives the model new leaves with the memory of its `tensors`.

        A recorded backward then ends at those, and runs no hook of a parameter a second time.
        """
        leaves = {id(t): t.data.requires_grad_(t.requires_grad) for t in self.tensors}
        with contextlib.ExitStack() as stack:
            for table in self._tables:
                stack.callback(table.update, dict(table))
                table.update({name: leaves[id(t)] for name, t in table.items() if t is not None})
            yield list(leaves.values())


def _is_stock(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.")


def _is_frozen_vector(tensor: Tensor) -> bool:
    return tensor.dim() <= 1 and not tensor.requires_grad


def _may_use_data(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is None or "data" in code.co_names


def _own_values(model: nn.Module) -> list[Any]:
    return [value for name, value in vars(model).items() if name != GRAPHS]


def _values_in(tables: Iterable[dict[str, Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(table.values() for table in tables)


def _nested(values: Iterable[Any], depth: int = 6) -> Iterator[Any]:
    for value in values:
        yield value
        if depth and isinstance(value, list | tuple | dict):
            yield from _nested(value.values() if isinstance(value, dict) else value, depth - 1)
