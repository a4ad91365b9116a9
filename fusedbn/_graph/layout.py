"""Runs the convolutions of a contiguous model channels-last, as Inductor does.

Inductor gives a custom operator the strides that it was traced with, so left to itself it would copy around
every fused call. Here the format changes before a convolution, and changes back before anything that could
tell: a view, a random mask, foreign code, or the graph's end.
"""

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from fusedbn._graph.effects import Memory, storages
from fusedbn._graph.nodes import FUSED, OWN_LAYER, example, is_in_place, operation, tensor, usual_size
from fusedbn._graph.operations import FOR_ANY_FORMAT, FOR_SHAPE_ALONE, POOLS
from fusedbn._torch import suggest_memory_format

_MOVED = "fusedbn_channels_last"


def runs_channels_last(node: fx.Node) -> bool:
    """A node that was moved keeps the stand-in that it was traced with."""
    return _MOVED in node.meta or suggest_memory_format(example(node)) != torch.contiguous_format


def gains_from_channels_last(graph: fx.Graph, inductor: bool) -> bool:
    """Inductor's own rule, but that tensor cores make it worth while for more 16-bit models."""
    found = {node: factors for node in graph.nodes if (factors := _factors(node))}
    starts = [example(node) for node in found if _is_planar(node)]
    if not starts or any(_is_grouped(node, *factors) for node, factors in found.items()):
        return False
    if all(value.element_size() == 2 for value in starts):
        return True
    weights = [[usual_size(size) for size in example(weight).shape] for _, weight in found.values()]
    narrows = any(2 * outputs <= inputs and height > 1 for outputs, inputs, height, _ in weights)
    is_small = all(max(weight[:2]) <= 64 for weight in weights)
    has_backward = any(value.requires_grad for value in starts)
    return inductor and not has_free_symbols(starts) and not (has_backward and (narrows or is_small))


def _is_grouped(node: fx.Node, input: fx.Node, weight: fx.Node) -> bool:
    """But not depthwise."""
    channels = example(node if operation(node) == "conv_transpose2d" else input).size(1)
    return 1 < usual_size(example(weight).size(1)) < usual_size(channels)


def move_to_channels_last(graph: fx.Graph) -> None:
    memory = Memory(graph)
    moved: dict[fx.Node, fx.Node | None] = {}  # with its contiguous copy, once there is one
    certain: set[fx.Node] = set()  # those that no contiguous operand can have brought back
    for node in list(graph.nodes):
        if operation(node) in FOR_SHAPE_ALONE:
            continue
        given = [source for source in node.all_input_nodes if source in moved]
        if not _takes_any_format(node, memory):
            for source in given:
                copy = moved[source] = moved[source] or _restored(source)
                node.replace_input_with(source, copy)
            continue
        factors = _factors(node)
        starts = factors is not None and _is_planar(node)
        if factors is not None and starts and factors[0] not in certain:
            node.replace_input_with(factors[0], _copy("contiguous", factors[0], torch.channels_last, node))
        if not (given or starts) or (is_in_place(node) and node.args[0] not in moved):
            continue
        node.meta[_MOVED] = True
        if _copies_are_safe(node, memory):
            moved[node] = None
            if starts or (operation(node) in POOLS and certain.issuperset(given)):
                certain.add(node)
        else:
            copy = _restored(node)
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def _factors(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The input and the weight of a batched 2-D convolution, fused or not."""
    found: tuple = node.args[:2] if operation(node) in ("conv2d", "conv_transpose2d") else ()
    if operation(node) == FUSED and node.kwargs["product"] is not None:
        found = node.kwargs["input"], node.kwargs["product"][0]  # type: ignore[index]
    values = [tensor(factor) for factor in (*found, node)] if len(found) == 2 else [None]
    return found if all(value is not None and value.dim() == 4 for value in values) else None


def _has_standard_strides(value: Tensor) -> bool:
    """Those of a new tensor, also where a size is 1, so that a contiguous copy restores them exactly."""
    expected = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if usual_size(stride) != expected:
            return False
        expected *= usual_size(size)
    return True


def _is_planar(node: fx.Node) -> bool:
    value = example(node)
    _, channels, height, width = map(usual_size, value.shape)
    return channels > 1 and height * width > 1 and _has_standard_strides(value)


def _takes_any_format(node: fx.Node, memory: Memory) -> bool:
    value = tensor(node) if operation(node) in (*FOR_ANY_FORMAT, FUSED, OWN_LAYER) else None
    if value is None or "out" in node.kwargs:
        return False
    is_new = not storages(node) & storages(node.all_input_nodes) or operation(node) == FUSED
    is_known = (is_new or (is_in_place(node) and bool(node.args))) and not storages(node) & memory.reshaped
    return is_known and _has_standard_strides(value)


def _copies_are_safe(node: fx.Node, memory: Memory) -> bool:
    """Whether each user may be given either the tensor or a copy: none changes it, or hands it out."""
    users = list(node.users)
    if len(users) == 1 and is_in_place(users[0]) and _takes_any_format(users[0], memory):
        return memory.obstacle([node, *users]) is None  # The same is then asked of that node's result.
    return memory.is_only_read(node)


def _restored(source: fx.Node) -> fx.Node:
    """Made next to the source, in its grad mode. `contiguous` would leave the strides of a 1x1 plane."""
    return _copy("clone", source, torch.contiguous_format, source.next)


def _copy(method: str, source: fx.Node, memory_format: torch.memory_format, before: fx.Node) -> fx.Node:
    with source.graph.inserting_before(before):
        copy = source.graph.call_method(method, (source,), {"memory_format": memory_format})
    copy.meta["example_value"] = example(source)
    return copy
