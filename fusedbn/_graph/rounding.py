"""Keeps in 16 bits a result that PyTorch would promote, and that autocast then rounds for a convolution.

An activation, max-pooling or an add on the way takes 16-bit operands, as it does after any other BatchNorm.
Every other user is given the promoted type.
"""

import torch
from torch import fx

from fusedbn._graph.effects import Memory, storages, written
from fusedbn._graph.nodes import bind, example, is_in_place, nodes_in, operation, same_shape, tensor
from fusedbn._graph.operations import CONVOLUTIONS

Types = dict[fx.Node, torch.dtype]
_PASSED = ("max_pool2d", "relu", "relu6", "hardtanh", "leaky_relu", "silu", "hardswish", "gelu", "mish")


def rounded_anyway(sources: Types, memory: Memory, inductor: bool) -> Types:
    """In order, the sources and the nodes after them that may have these narrower types."""
    kept: Types = {}
    for node in next(iter(sources)).graph.nodes if sources else ():
        types = {sources[node]} if node in sources else {kept.get(operand) for operand in _operands(node)}
        if len(types) == 1 and (dtype := types.pop()) is not None and dtype.itemsize == 2:
            kept[node] = dtype

    def may_stay(node: fx.Node) -> bool:
        others = [user for user in node.users if user not in kept]
        wide = [user for user in others if not _rounds(user, node, kept[node])]
        is_rounded = len(wide) < len(others) or (bool(node.users) and not others)
        has_operands = node in sources or all(operand in kept for operand in _operands(node))
        return is_rounded and has_operands and (not wide or _may_be_copied(node, memory, inductor))

    while leaving := [node for node in kept if not may_stay(node)]:
        for node in leaving:
            del kept[node]
    return kept


def _operands(node: fx.Node) -> list[fx.Node]:
    """Empty for an operation that cannot be narrowed."""
    name, value, operands = operation(node), tensor(node), node.all_input_nodes
    if value is None or "out" in node.kwargs or any(tensor(operand) is None for operand in operands):
        return []
    if name == "add" and bind(node, "input", "other") is not None and len(operands) == 2:
        return operands if all(same_shape(example(operand), value) for operand in operands) else []
    return operands if name in _PASSED else []


def _rounds(user: fx.Node, node: fx.Node, dtype: torch.dtype) -> bool:
    is_input = user.args[:1] == (node,) and nodes_in(user.args, user.kwargs).count(node) == 1
    return operation(user) in CONVOLUTIONS and is_input and example(user).dtype == dtype


def _may_be_copied(node: fx.Node, memory: Memory, inductor: bool) -> bool:
    """Without Inductor, a caller can ask for the gradient of an output, and all uses must add to that."""
    later = [user for user in memory.users(node) if user > node]
    changes = [([] if inductor else None) if user.op == "output" else written(user) for user in later]
    return all(changed is not None and not storages(changed) & storages(node) for changed in changes)


def keep_in_16_bits(kept: Types, memory: Memory) -> None:
    for node, dtype in kept.items():
        promoted = example(node)
        wide = [user for user in node.users if user not in kept and not _rounds(user, node, dtype)]
        memory.forget(node)
        with torch.enable_grad():
            node.meta["example_value"] = example(node.args[0]) if is_in_place(node) else promoted.to(dtype)
        memory.note(node)
        if wide:
            with node.graph.inserting_after(node):
                copy = node.graph.call_method("to", (node, promoted.dtype))
            copy.meta["example_value"] = promoted
            memory.note(copy)
            for user in wide:
                user.replace_input_with(node, copy)
