"""Max-pooling with a stride of 1, as in YOLO's pyramid: along the rows, and then along the columns.

Each value then lies in 5 + 5 windows and not in 5 x 5. PyTorch chooses the first of equal values and the last
NaN, counting row by row, and two passes in this order choose the same.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fusedbn._fusions.max_pool import pooling_at, window_of
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import example, nodes_in
from fusedbn._graph.operations import CONSUMER
from fusedbn._ops.compiling import kept_for_backward
from fusedbn._patches import replaced_part
from fusedbn._torch import suggest_memory_format

_SIZES = range(3, 16, 2)


def replace_alone(node: fx.Node, memory: Memory, traced: bool) -> None:
    found = pooling_at(node) if traced else None
    if found is None or nodes_in(*found[1]) or replaced_part(nn.MaxPool2d):
        return
    window, output = window_of(found[1]), example(node)
    if window is None or not output.requires_grad or any(size not in _SIZES for size in window[:2]):
        return
    if window[2:] == [1, 1, window[0] // 2, window[1] // 2]:
        memory.replace([node], CONSUMER, sliding_max, found[0], tuple(window[:2]))


def sliding_max(input: Tensor, window: Sequence[int]) -> Tensor:
    """The window's sizes are odd, and the padding keeps the input's size."""
    return _SlidingMax.apply(input, window)


def _neighbours(values: Tensor, dim: int, size: int, padding: float) -> list[Tensor]:
    padded = F.pad(values, [0, 0] * (3 - dim) + [size // 2] * 2, value=padding)
    return [padded.narrow(dim, place, values.size(dim)) for place in range(size)]


class _SlidingMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, window: Sequence[int]) -> Tensor:
        output, saved = input, []
        for dim, size in (3, window[1]), (2, window[0]):
            output, *others = _neighbours(output, dim, size, -torch.inf)
            # Where all are minus infinity, the first that is no padding is chosen.
            index = torch.arange(input.size(dim), device=input.device, dtype=torch.int32)
            places = (size // 2 - index).clamp(min=0).view(-1, *[1] * (3 - dim))
            for place, other in enumerate(others, 1):
                wins = (other > output) | other.isnan()
                output, places = other.where(wins, output), torch.where(wins, place, places)
            with kept_for_backward():
                saved.append(places.to(torch.int8))
        ctx.save_for_backward(*saved)
        ctx.window = window
        return output.contiguous(memory_format=suggest_memory_format(input))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = grad.to(torch.promote_types(grad.dtype, torch.float32))
        for dim, size, places in zip((2, 3), ctx.window, ctx.saved_tensors[::-1], strict=True):
            pairs = zip(_neighbours(total, dim, size, 0), _neighbours(places, dim, size, 0), strict=True)
            total = sum(term.where(chosen == size - 1 - i, 0) for i, (term, chosen) in enumerate(pairs))
        return total.to(grad.dtype), None
