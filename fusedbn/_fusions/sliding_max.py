"""Max-pooling with a stride of 1, as in YOLO's pyramid: along the rows, and then along the columns.

Each value then lies in 5 + 5 windows and not in 5 x 5. PyTorch chooses the first of equal values and the last
NaN, counting row by row, and two passes in this order choose the same.
"""

from collections.abc import Sequence

from torch import Tensor, fx, nn
from torch.nn import functional as F

from fusedbn._fusions.max_pool import pooling_at, window_of
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import example, nodes_in
from fusedbn._graph.operations import CONSUMER
from fusedbn._patches import replaced_part

_SMALLEST = 5  # Below that, a second pass saves few comparisons.


def respell(node: fx.Node, memory: Memory) -> None:
    found = pooling_at(node)
    if found is None or nodes_in(*found[1]) or not example(node).requires_grad or replaced_part(nn.MaxPool2d):
        return
    window = window_of(found[1])
    if window and min(window[:2]) >= _SMALLEST and window[2:4] == [1, 1]:
        memory.replace([node], CONSUMER, sliding_max, found[0], tuple(window[:2]), tuple(window[4:]))


def sliding_max(input: Tensor, size: Sequence[int], padding: Sequence[int]) -> Tensor:
    rows = F.max_pool2d(input, (1, size[1]), 1, (0, padding[1]))
    return F.max_pool2d(rows, (size[0], 1), 1, (padding[0], 0))
