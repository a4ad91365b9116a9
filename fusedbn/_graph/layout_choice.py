"""Whether a contiguous graph runs faster channels-last. The figures are from an H100."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from fusedbn._graph.layout import factors_of, is_dense, is_planar, rehearse
from fusedbn._graph.movable import inductor_would_meet_a_fault
from fusedbn._graph.nodes import example, is_dynamic, operation, tensor, usual_size
from fusedbn._graph.norms import is_batch_norm

Convolutions = dict[fx.Node, tuple[fx.Node, fx.Node]]
# Each says whether a fusion would take this node if it ran channels-last.
Wishes = Sequence[Callable[[fx.Node], bool]]

# The time of a change of format, where cuDNN's own is 1. Inductor fuses about half of them with a neighbour.
_INDUCTOR_COPY, _COPY_IN, _COPY_BACK = 0.5, 2.0, 3.0
_NORM_IN_ROWS = 0.2  # what our layer takes longer on a large tensor that is channels-last
_MOST_WORK_FOR_EACH_ELEMENT = 2000  # multiplications, for each element of a convolution's input and result


def gains_from_channels_last(graph: fx.Graph, inductor: bool, wishes: Wishes) -> bool:
    found = _convolutions(graph)
    starts = [example(node) for node in found if is_planar(node)]
    if inductor and inductor_would_meet_a_fault(graph):
        return False
    if inductor and inductor_moves(graph):
        is_tf32 = all(value.element_size() == 4 and _uses_tensor_cores(value) for value in starts)
        return not is_tf32 or _saves_copies(graph, found, inductor, wishes)
    if not starts or any(_is_grouped(node, *factors) for node, factors in found.items()):
        return False
    if all(value.element_size() == 2 and value.dim() == 4 for value in starts):
        return True
    if not all(map(_uses_tensor_cores, starts)) or (inductor and is_dynamic(starts)):
        return False
    return _saves_copies(graph, found, inductor, wishes)


def inductor_moves(graph: fx.Graph) -> bool:
    """Whether Inductor would choose the format itself, by its rule. It leaves 3-D convolutions alone."""
    found = _convolutions(graph)
    starts = [example(node) for node in found if is_planar(node) and example(node).dim() == 4]
    if not starts or is_dynamic(starts):
        return False
    grouped = [node for node, factors in found.items() if _is_grouped(node, *factors)]
    if not any(value.requires_grad for value in starts):
        work = {node: _multiplications(node, *factors) for node, factors in found.items()}
        return 3 * sum(work[node] for node in grouped) <= sum(work.values())
    weights = [[usual_size(size) for size in example(weight).shape] for _, weight in found.values()]
    narrows = any(2 * outputs <= inputs and height > 1 for outputs, inputs, height, *_ in weights)
    return not (grouped or narrows or all(max(weight[:2]) <= 64 for weight in weights))


def _convolutions(graph: fx.Graph) -> Convolutions:
    return {node: factors for node in graph.nodes if (factors := factors_of(node))}


def _is_transposed(node: fx.Node) -> bool:
    return "transpose" in (operation(node) or "")


def _is_grouped(node: fx.Node, input: fx.Node, weight: fx.Node) -> bool:
    """But not depthwise."""
    return not is_dense(node, input, weight) and usual_size(example(weight).size(1)) > 1


def _multiplications(node: fx.Node, input: fx.Node, weight: fx.Node) -> int:
    positions = example(input if _is_transposed(node) else node)
    return _elements(weight) * usual_size(positions.numel()) // max(usual_size(positions.size(1)), 1)


def _uses_tensor_cores(value: Tensor) -> bool:
    """Without them, cuDNN is faster on contiguous tensors."""
    if value.element_size() == 2:
        return True
    on_gpu = value.is_cuda and torch.cuda.is_available()
    is_old = on_gpu and torch.cuda.get_device_capability(value.device)[0] < 8
    return value.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32" and not is_old  # type: ignore[attr-defined]


def _saves_copies(graph: fx.Graph, found: Convolutions, inductor: bool, wishes: Wishes) -> bool:
    """cuDNN changes the format of a contiguous convolution's input and result, unless it is 1x1."""
    moved, copied = rehearse(graph)
    if any(_is_heavy_volume(node, *found[node]) for node in moved if node in found):
        return False
    saved = 0.0
    for node in moved:
        name, operands = operation(node), [source for source in node.all_input_nodes if source in moved]
        if node in found and math.prod(map(usual_size, example(found[node][1]).shape[2:])) > 1:
            saved += _elements(found[node][0]) + _elements(node)
        elif any(wants(node) for wants in wishes):  # A fusion saves about a copy.
            saved += sum(map(_elements, operands))
        elif is_batch_norm(node) and not inductor:
            saved -= _NORM_IN_ROWS * _elements(node)
        elif name == "avg_pool3d" and not inductor:  # PyTorch's kernel takes a contiguous copy
            saved -= _COPY_BACK * sum(map(_elements, operands))
    for node in copied:
        saved -= _elements(node) * (_INDUCTOR_COPY if inductor else _COPY_BACK if node in moved else _COPY_IN)
    return saved > 0


def _is_heavy_volume(node: fx.Node, input: fx.Node, weight: fx.Node) -> bool:
    """Its copies are a small part of its time, and cuDNN may pick a kernel that is a quarter slower."""
    most = _MOST_WORK_FOR_EACH_ELEMENT * (_elements(input) + _elements(node))
    return example(weight).dim() == 5 and _multiplications(node, input, weight) > most


def _elements(node: fx.Node) -> int:
    value = tensor(node)
    return 0 if value is None else usual_size(value.numel())
