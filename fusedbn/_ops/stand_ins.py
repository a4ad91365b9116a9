"""Lets the backend rewrite a graph where no kernel can be built: each operator's fake kernel stands in."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fusedbn._ops import dispatch
from fusedbn._ops.fakes import dense_like, new_rows
from fusedbn._ops.operands import Operands
from fusedbn._torch import is_fake
from fusedbn.extensions.loader import OPS, Backend
from fusedbn.extensions.sources import NAMESPACE


@contextlib.contextmanager
def standing_in(on_cpu: bool) -> Iterator[None]:
    """Meanwhile every extension counts as built, and its operators give tensors without values."""
    fakes = {name: fake for table in dispatch.FAKE_KERNELS.values() for name, fake in table.items()}
    fakes |= {"normalize": _fake_layer, "_normalize_twice": lambda *given: (_fake_layer(*given),) * 2}
    operators = {name: _stand_in(name, fake) for name, fake in fakes.items()}
    operators["normalize"] = _as_one_node_under_dynamo(operators["normalize"])
    subjects = [*dispatch.FAKE_KERNELS, *range(torch.cuda.device_count())]
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, Backend, "on_cpu", Backend.on_cpu)
        Backend.on_cpu = on_cpu
        stack.enter_context(_with_entries(dispatch.OUTCOMES, dict.fromkeys(subjects, True)))
        packets = {name: SimpleNamespace(default=operator) for name, operator in operators.items()}
        stack.enter_context(_with_entries(vars(OPS), packets))
        yield


@contextlib.contextmanager
def _with_entries(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries:
            del table[key]
        table.update(before)


def _stand_in(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def operator(*arguments: Any) -> Any:
        if threading.get_ident() != thread:
            raise RuntimeError("fusedbn's kernels cannot run while another thread is in fusedbn.preview")
        if has_torch_function(arguments):  # so that a mode sees it, as it would the operator
            return handle_torch_function(operator, arguments, *arguments)
        first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
        with first.fake_mode if is_fake(first) else contextlib.nullcontext():
            return fake(*arguments)

    operator.stands_for = f"{NAMESPACE}::{name}"  # type: ignore[attr-defined]
    return operator


def _fake_layer(tensors: list[Any], *_: Any) -> Tensor:
    input, projection = tensors[0], Operands(*tensors).projection
    if projection is None:
        return dense_like(input)
    return new_rows(input, (input.size(0), projection.size(0), *input.shape[2:]))


def _as_one_node_under_dynamo(normalize: Callable[..., Any]) -> Callable[..., Any]:
    """Only a registered operator can be a node. This one is in Python, and the backend reads both alike."""

    def operator(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return OPS._normalize_as_one_node.default(*arguments, "", 1, False, "")
        return normalize(*arguments)

    return operator
