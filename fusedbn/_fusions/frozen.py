"""A frozen layer, which spells out its arithmetic, as those of torchvision, Hugging Face and detectron2 do.

It becomes a BatchNorm in eval mode, so that every fusion serves it.
"""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional as F

from fusedbn._fusions.affine import is_per_channel
from fusedbn._graph.effects import Memory, storages, tidy
from fusedbn._graph.nodes import bind, difference, example, is_in_place, number, operation, tensor, usual_size
from fusedbn._graph.norms import NORM_KIND, layer_name
from fusedbn._graph.rounding import keep_in_16_bits, rounded_anyway
from fusedbn._graph.site import Mismatch, require_stock
from fusedbn._norm import layer_kernels
from fusedbn._ops.checks import check_per_channel
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.fakes import dense_like
from fusedbn._report import Outcome

# Capitals stand for the input, the weight, the bias, the mean, the variance and eps.
_SCALE = ("mul", "W", ("rsqrt", ("add", "V", "E")))
_FORM = ("add", ("mul", "X", _SCALE), ("sub", "B", ("mul", "M", _SCALE)))


class _Frozen(NamedTuple):
    operands: dict[str, Any]  # by their capitals
    members: list[fx.Node]  # in the graph's order


def recognise(graph: fx.Graph, inductor: bool) -> list[Outcome]:
    found = {node: frozen for node in graph.nodes if (frozen := _matched(_FORM, node, _Frozen({}, [])))}
    if not found:
        return []
    tidy(graph)
    memory, reasons = Memory(graph), {}
    for node, frozen in found.items():
        try:
            _check(node, frozen, memory)
        except Mismatch as mismatch:
            reasons[node] = str(mismatch)
    # Under autocast the float32 buffers promote a convolution's result, and the next one rounds it again.
    types = {node: example(frozen.operands["X"]).dtype for node, frozen in found.items()}
    promoted = {n: dtype for n, dtype in types.items() if n not in reasons and dtype != example(n).dtype}
    rounded = rounded_anyway(promoted, memory, inductor)
    reasons |= dict.fromkeys(promoted.keys() - rounded, "it is promoted, and no 16-bit convolution reads it")
    keep_in_16_bits(rounded, memory)
    for node in [node for node in found if node not in reasons]:
        _replace(node, _matched(_FORM, node, _Frozen({}, [])), memory)  # anew: its input may have changed
    return [Outcome(layer_name(node), reason=reasons[node]) for node in found if node in reasons]


def _matched(form: Any, node: Any, found: _Frozen) -> Any:
    """`found`, with what this node adds to it, or None if the node is not of this form."""
    if form == "E":
        is_number = not isinstance(example(node), torch.Tensor)
        return _with(found, form, node) if is_number else None
    if (value := tensor(node)) is None:
        return None
    if form == "X":
        return _with(found, form, node) if value.dim() >= 2 else None
    if form is not _FORM and _only_arranges(node, isinstance(form, str)):
        return _matched(form, node.args[0], _Frozen(found.operands, [*found.members, node]))
    if isinstance(form, str):
        return _with(found, form, node) if value.dim() == 1 else None
    name, *parts = form
    if operation(node) != name or is_in_place(node) or bind(node, *"ab"[: len(parts)]) is None:
        return None
    for arguments in [node.args] if name == "sub" else [node.args, node.args[::-1]]:
        larger: Any = _Frozen(found.operands, [*found.members, node])
        for part, argument in zip(parts, arguments, strict=True):
            larger = larger and _matched(part, argument, larger)
        if larger:
            return _Frozen(larger.operands, sorted(set(larger.members)))
    return None


def _with(found: _Frozen, letter: str, operand: Any) -> _Frozen | None:
    is_same = found.operands.get(letter, operand) == operand
    return _Frozen(found.operands | {letter: operand}, found.members) if is_same else None


def _only_arranges(node: fx.Node, is_operand: bool) -> bool:
    """A reshape of a vector, or the cast of a scale or a shift to the input's type."""
    source, value = tensor(node.args[0]) if node.args else None, example(node)
    if source is None or (source.device, value.is_floating_point()) != (value.device, True):
        return False
    is_vector = all(usual_size(t.numel()) in map(usual_size, t.shape) for t in (source, value))
    if operation(node) == "to":
        return is_vector and not is_operand
    return is_vector and operation(node) in ("reshape", "view") and source.dtype == value.dtype


def _check(node: fx.Node, frozen: _Frozen, memory: Memory) -> None:
    source, result = frozen.operands["X"], example(node)
    input, vectors = example(source), {letter: example(frozen.operands[letter]) for letter in "WBMV"}
    if not kernels_serve(input, layer_kernels):
        raise Mismatch(f"the kernels do not serve this {input.device.type} tensor")
    require_stock("batch_norm")
    (product,) = (member for member in frozen.members if source in member.args)
    if len(product.users) > 1:
        raise Mismatch("its scaled input has other uses")
    try:
        check_per_channel(input, **vectors)
    except RuntimeError as error:
        raise Mismatch("its buffers have another size or type than a BatchNorm's") from error
    factors = [factor for user in (product, node) for factor in user.args if factor not in (source, product)]
    is_alike = len({vector.dtype for vector in vectors.values()}) == 1
    is_alike = is_alike and result.dtype in (input.dtype, vectors["W"].dtype)
    is_alike = is_alike and not difference(dense_like(input).to(result.dtype), result)
    are_vectors = all(example(factor).numel() == input.size(1) for factor in factors)
    if not (is_alike and are_vectors and all(is_per_channel(factor, node) for factor in factors)):
        raise Mismatch("its arithmetic broadcasts, promotes or orders its result otherwise than a BatchNorm")
    if vectors["M"].requires_grad or vectors["V"].requires_grad:
        raise Mismatch("its statistics are trained")
    if not (number(frozen.operands["E"]) or 0) > 0:
        raise Mismatch("its eps is not a positive number")
    if obstacle := memory.obstacle(frozen.members):
        raise Mismatch(obstacle)
    # Backward will read it, where the arithmetic keeps only the scale.
    if result.requires_grad and (storages(source) & memory.outside or not memory.is_only_read(source)):
        raise Mismatch("its input may be changed before backward")


def _replace(node: fx.Node, frozen: _Frozen, memory: Memory) -> None:
    operands = frozen.operands
    state = [operands[letter] for letter in "MVWB"]
    with node.graph.inserting_before(node):
        # Copies, since the arithmetic keeps no buffer for backward, and DDP writes to them in each forward.
        for place in range(3) if example(node).requires_grad else ():
            with torch.enable_grad():
                value = example(state[place]).clone()
            state[place] = node.graph.call_method("clone", (state[place],))
            state[place].meta["example_value"] = value
    settings = False, 0.0, number(operands["E"])
    call = memory.replace([node], "batch_norm", F.batch_norm, operands["X"], *state, *settings)
    call.meta[NORM_KIND] = "FrozenBatchNorm"
    for member in reversed(frozen.members[:-1]):
        if not member.users:
            memory.forget(member)
            node.graph.erase_node(member)
