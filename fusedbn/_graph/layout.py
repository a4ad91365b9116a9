"""Runs the convolutions of a contiguous model channels-last, as Inductor does.

Inductor gives a custom operator the strides that it was traced with, so left to itself it would copy around
every fused call. Here the format changes before a convolution, and changes back before anything that could
tell: a view, a random mask, foreign code, or the graph's end. Gradients change back where they leave.
"""

import math

import torch
from torch import Tensor, fx

from fusedbn._graph.effects import Memory, storages
from fusedbn._graph.movable import is_idle, is_movable
from fusedbn._graph.nodes import example, is_dynamic, is_in_place, nodes_in, operation, tensor, usual_size
from fusedbn._graph.operations import FOR_SHAPE_ALONE, FUSED, OPERATION, OWN_LAYER, POOLS
from fusedbn._torch import suggest_memory_format

_MOVED, _COPY_OF, _ENTERS = "fusedbn_channels_last", "fusedbn_copy_of", "fusedbn_enters_channels_last"
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")


def runs_channels_last(node: fx.Node) -> bool:
    """A node that was moved keeps the fake tensor that it was traced with."""
    return _MOVED in node.meta or suggest_memory_format(example(node)) != torch.contiguous_format


def rehearse(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that a move would run channels-last, and those whose result it would copy either way."""
    twins: dict[fx.Node, fx.Node] = {}
    twin = fx.Graph()
    twin.output(twin.graph_copy(graph, twins))
    move_to_channels_last(twin)
    copied = {node.meta.get(_COPY_OF) for node in twin.nodes}
    moved = {node for node in twins if _MOVED in twins[node].meta}
    return moved, {node for node in twins if twins[node] in copied}


def contiguous_gradient(tensor: Tensor) -> Tensor:
    """The same values, whose gradient will be contiguous, unless the tensor is channels-last itself.

    The backward of `view_as` must flatten the gradient, and that copies a channels-last one.
    """
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    if tensor.is_contiguous():
        return tensor.flatten().view_as(tensor)
    # A slice of the channels flattens without a copy only within each sample.
    is_planar = suggest_memory_format(tensor) == torch.contiguous_format
    return tensor.flatten(1).view_as(tensor) if is_planar else tensor


def restore_gradients(graph: fx.Graph) -> None:
    """Gives contiguous gradients to the tensors that a moved operation takes from outside, weights too."""
    inside = {node for node in graph.nodes if _MOVED in node.meta or _ENTERS in node.meta}
    for node in sorted(inside):
        for source in [source for source in node.all_input_nodes if source not in inside]:
            value = tensor(source)
            if value is None or not value.is_floating_point() or value.dim() < 3:
                continue
            with graph.inserting_before(node):
                view = graph.call_function(contiguous_gradient, (source,))
            view.meta |= {"example_value": value, OPERATION: "view"}
            node.replace_input_with(source, view)


def pin_weights(graph: fx.Graph, ranks: tuple[int, ...]) -> None:
    """Where Inductor chooses no format itself, it drops the copies of a move, and convolves contiguously.

    It does keep the strides that `as_strided` is given, and a channels-last weight settles the matter.
    """
    for node in [node for node in graph.nodes if _MOVED in node.meta]:
        weight = (factors_of(node) or (None, None))[1]
        if weight is None or weight.op != "placeholder" or nodes_in(node.args, node.kwargs).count(weight) > 1:
            continue
        value, dtype = example(weight), example(node).dtype
        if value.dim() not in ranks or is_dynamic(value) or value.storage_offset() != 0:
            continue
        if dtype.itemsize == 2 and math.prod(value.shape[2:]) == 1:  # A producer may read it as it is.
            continue
        rows = _FORMATS[value.dim()]
        strides = torch.empty(value.shape, device="meta", memory_format=rows).stride()
        with graph.inserting_before(node):
            cast = graph.call_method("to", (weight, dtype))  # as autocast would, but before the copy
            copy = graph.call_method("clone", (cast,), {"memory_format": rows})
            pinned = graph.call_method("as_strided", (copy, tuple(value.shape), strides))
        for added in (cast, copy, pinned):
            added.meta["example_value"] = value
        node.replace_input_with(weight, pinned)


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
        factors = factors_of(node)
        starts = factors is not None and is_planar(node)
        if factors is not None and starts and factors[0] not in certain:
            node.replace_input_with(factors[0], _in_rows(factors[0], node, factors[0] in moved))
        if given and operation(node) == "cat" and example(node).dim() in _FORMATS:
            # One contiguous part would make the whole contiguous.
            for part in node.all_input_nodes:
                value = tensor(part)
                if part not in moved and value is not None and value.dim() == example(node).dim():
                    node.replace_input_with(part, _in_rows(part, node, False))
        if not (given or starts) or (is_in_place(node) and node.args[0] not in moved):
            continue
        node.meta[_MOVED] = True
        if _copies_are_safe(node, memory):
            moved[node] = None
            if starts or (_keeps_format(node, given) and certain.issuperset(given)):
                certain.add(node)
        else:
            copy = _restored(node)
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]


def _keeps_format(node: fx.Node, given: list[fx.Node]) -> bool:
    """Whether its result is channels-last, if the moved tensors that it is given are."""
    if operation(node) == FUSED:
        return node.kwargs["product"] is None and node.kwargs["input"] in given
    return operation(node) in (*POOLS, "cat", "dropout")


def factors_of(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The input and the weight of a batched 2-D or 3-D convolution, fused or not."""
    found: tuple = node.args[:2] if operation(node) in _CONVOLUTIONS else ()
    if operation(node) == FUSED and node.kwargs["product"] is not None:
        found = node.kwargs["input"], node.kwargs["product"][0]  # type: ignore[index]
    values = [tensor(factor) for factor in (*found, node)] if len(found) == 2 else [None]
    return found if all(value is not None and value.dim() in _FORMATS for value in values) else None


def is_dense(node: fx.Node, input: fx.Node, weight: fx.Node) -> bool:
    """Whether a convolution has one group."""
    pairs = example(input).size(1) * example(node).size(1)
    return usual_size(pairs) == usual_size(example(weight).size(0) * example(weight).size(1))


def _has_standard_strides(value: Tensor) -> bool:
    """Those of a new tensor, also where a size is 1, so that a contiguous copy restores them exactly."""
    expected = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if usual_size(stride) != expected:
            return False
        expected *= usual_size(size)
    return True


def is_planar(node: fx.Node) -> bool:
    value = example(node)
    _, channels, *plane = map(usual_size, value.shape)
    return channels > 1 and math.prod(plane) > 1 and _has_standard_strides(value)


def _takes_any_format(node: fx.Node, memory: Memory) -> bool:
    if operation(node) == "dropout":
        return is_idle(node) and _has_standard_strides(example(node)) and not storages(node) & memory.reshaped
    # Channels-last, cuDNN takes up to 30 times as long for 3-D convolutions in groups.
    if (factors := factors_of(node)) and example(factors[1]).dim() == 5 and not is_dense(node, *factors):
        return False
    value = tensor(node) if operation(node) in (FUSED, OWN_LAYER) or is_movable(node) else None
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
    copy = _copy("clone", source, torch.contiguous_format, source.next)
    copy.meta[_COPY_OF] = source
    return copy


def _in_rows(source: fx.Node, user: fx.Node, is_moved: bool) -> fx.Node:
    copy = _copy("contiguous", source, _FORMATS[example(source).dim()], user)
    copy.meta[_ENTERS] = True
    if not is_moved and not runs_channels_last(source):
        copy.meta[_COPY_OF] = source
    return copy


def _copy(method: str, source: fx.Node, memory_format: torch.memory_format, before: fx.Node) -> fx.Node:
    with source.graph.inserting_before(before):
        copy = source.graph.call_method(method, (source,), {"memory_format": memory_format})
    copy.meta["example_value"] = example(source)
    return copy
