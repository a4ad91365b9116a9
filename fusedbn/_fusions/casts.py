"""Autocast rounds each convolution's weight in a launch of its own, and its gradient in another.

In a mobile network those are a fifth of all launches. Inductor makes one kernel of a list's copies.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._graph.effects import Memory, written
from fusedbn._graph.nodes import example, nodes_in, operation, tensor
from fusedbn._graph.operations import CONSUMER, CONVOLUTIONS, FUSED, OPERATION
from fusedbn._torch import copy_each

FEWEST_CASTS = 4


def finish(graph: fx.Graph) -> None:
    """The casts move to the start, but none moves past a node that could change a weight or a mode."""
    memory, found = Memory(graph), dict[tuple[torch.device, torch.dtype], list[fx.Node]]()
    for node in graph.nodes:
        if (changed := written(node)) is None or memory.changes_any_input(node, changed):
            break
        for weight, dtype in _rounded_by(node):
            found.setdefault((example(weight).device, dtype), []).append(weight)
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for (_, dtype), weights in found.items():
        if len(weights) < FEWEST_CASTS:
            continue
        users = [next(iter(weight.users)) for weight in weights]
        with graph.inserting_before(start):
            casts = graph.call_function(cast_together, (dtype, *weights))
            casts.meta[OPERATION] = CONSUMER
            for place, (weight, user) in enumerate(zip(weights, users, strict=True)):
                user.replace_input_with(weight, graph.call_function(operator.getitem, (casts, place)))


def _rounded_by(node: fx.Node) -> list[tuple[fx.Node, torch.dtype]]:
    """The trained parameters that only this node uses, and only as autocast's 16-bit copies."""
    if operation(node) == FUSED and node.kwargs["product"] is not None and node.kwargs["product"][2]:  # type: ignore[index]
        candidates: Any = node.kwargs["product"][:1]  # type: ignore[index]
    else:
        candidates = node.args[1:3] if operation(node) in CONVOLUTIONS else ()
    result = example(node)[0] if candidates and isinstance(example(node), tuple) else example(node)
    if not candidates or not isinstance(result, Tensor) or result.element_size() != 2:
        return []
    return [(weight, result.dtype) for weight in nodes_in(candidates) if _is_own_parameter(weight, node)]


def _is_own_parameter(weight: fx.Node, user: fx.Node) -> bool:
    value, is_own = tensor(weight), len(weight.users) == 1 == nodes_in(user.args, user.kwargs).count(weight)
    return (
        is_own
        and weight.op == "placeholder"
        and value is not None
        and value.dtype == torch.float32
        and value.requires_grad
    )


def cast_together(dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
    return _Casts.apply(dtype, *weights)


def _copies(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(value, dtype=dtype) for value in tensors]
    if copies:
        copy_each(copies, tensors)
    return copies


class _Casts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(_copies(list(weights), dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_copies([grad for grad in grads if grad is not None], torch.float32))
        return None, *[None if grad is None else next(copies) for grad in grads]
