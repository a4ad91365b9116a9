"""Makes a synchronised or renormalised training call one node of Dynamo's graph, as any other layer's is.

So the backend can fuse it, and every rank has the same graph, whatever its sizes. The operator is written in
Python. A compiler traces through it, and any other backend calls it.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fusedbn._norm.exchange import exchange_named
from fusedbn._norm.kernels import layer_kernels
from fusedbn._norm.layer import normalize
from fusedbn._norm.recomputation import are_numbers
from fusedbn._norm.source import Source, check_source
from fusedbn._ops.checks import check_operands
from fusedbn._ops.compiling import as_compiling, compiler_may_recompute, is_real, source_digest
from fusedbn._ops.dispatch import is_transformed_or_foreign, kernels_serve
from fusedbn._ops.operands import Operands, Running, arguments_of, operands_from
from fusedbn._torch import activation_memory_budget, can_trace_collectives, outside_compile
from fusedbn.extensions.loader import OPS
from fusedbn.extensions.sources import NAMESPACE

ONE_NODE = f"{NAMESPACE}::_normalize_as_one_node"
# It starts as that of `normalize`. An empty `group` is none. `code` is for the keys of PyTorch's caches.
_SCHEMA = (
    "(Tensor?[] operands, int activation, float activation_parameter, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_spread, Tensor(c!)? counter, float? momentum, bool training, float eps, "
    "float[] limits, str group, int ranks, bool recomputed, str code) -> Tensor"
)


def normalize_as_one_node(operands: Operands, source: Source) -> Tensor:
    """`normalize`, for a source that may have limits or an exchange."""
    running, training, eps, limits = source[:4]
    exchange: Any = source.exchange
    if not training or not torch.compiler.is_dynamo_compiling():
        return normalize(operands, source)
    check_source(source)
    on_kernels = kernels_serve(operands.input, layer_kernels)
    is_plain = are_numbers(running.momentum, eps, *limits) and not is_transformed_or_foreign(operands.input)
    if exchange is None:
        # With no memory to spare, the snapshot of the buffers has to be taken outside the graph.
        if not (is_plain and on_kernels and activation_memory_budget() > 0):
            return normalize(operands, source)
    elif not (is_plain and activation_memory_budget() == 1 and can_trace_collectives()):
        return _normalize_outside_graph(operands, source)  # To save memory, ranks might repeat collectives.
    check_operands(operands, running, True, source.is_renorm())
    group = ("", 1) if exchange is None else (exchange.group.group_name, exchange.size)
    settings = True, eps, limits, *group, compiler_may_recompute(), f"{source_digest()} {on_kernels}"
    return OPS._normalize_as_one_node.default(*arguments_of(operands), *running, *settings)


_normalize_outside_graph = outside_compile(normalize)


def _operator(*arguments: Any) -> Tensor:
    operands, running = operands_from(*arguments[:3]), Running(*arguments[3:7])
    training, eps, limits, group, ranks, recomputed, _ = arguments[7:]
    exchange = exchange_named(group, ranks, operands.input) if group else None
    with contextlib.nullcontext() if is_real(operands.input) else as_compiling(recomputed):
        return normalize(operands, Source(running, training, eps, limits, exchange))


def _define_one_node() -> None:
    if not hasattr(OPS, "_normalize_as_one_node"):  # an exported file may be run twice
        torch.library.define(ONE_NODE, _SCHEMA)
        torch.library.impl(ONE_NODE, "CompositeImplicitAutograd", _operator)


_define_one_node()
