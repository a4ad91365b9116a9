"""Which operations may run channels-last. In a layout that the backend chose, PyTorch's faults are ours.

tests/graph/test_movable.py compares both layouts on a GPU for everything that is allowed here.
"""

import math
import re

from torch import fx

from fusedbn._graph.nodes import bind, example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.operations import CONVOLUTIONS, ELEMENTWISE, FOR_ANY_FORMAT
from fusedbn._ops.checks import per_dimension

INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic", "trilinear", "area")
AVERAGE_POOL_SETTINGS: dict = {"stride": None, "padding": 0, "ceil_mode": False}
AVERAGE_POOL_SETTINGS |= {"count_include_pad": True, "divisor_override": None}
# For the operations whose move depends on a setting of their layer, that setting.
DECIDING_SETTINGS = {"avg_pool2d": "padding"}
# Several channels-last kernels count in 32 bits, such as bilinear upsampling's before torch 2.14.
_MOST_ELEMENTS = 2**31 - 1
_LARGEST_WINDOW_OF_INDUCTOR = 25


def is_movable(node: fx.Node) -> bool:
    name, value = operation(node) or "", tensor(node)
    if name not in FOR_ANY_FORMAT or value is None or _is_faulty_in_rows(node):
        return False
    # Without its batch dimension, a tensor's channels are not where the layout has put them.
    if (rank := re.search(r"(\d)d$", name)) and not 4 <= value.dim() == int(rank[1]) + 2:
        return False
    if name == "interpolate":
        mode = node.kwargs.get("mode", node.args[3] if len(node.args) > 3 else "nearest")
        if mode not in INTERPOLATIONS or value.dim() < 4:
            return False
    values = [example(source) for source in (node, *node.all_input_nodes) if tensor(source) is not None]
    return name in ELEMENTWISE | CONVOLUTIONS or max(usual_size(v.numel()) for v in values) <= _MOST_ELEMENTS


def is_idle(dropout: fx.Node) -> bool:
    """Whether it draws no mask, and gives its input."""
    given = bind(dropout, "input", p=0.5, training=True, inplace=False)
    is_off = given is not None and (given["training"] is False or given["p"] == 0)
    return is_off and tensor(dropout) is not None


def inductor_would_meet_a_fault(graph: fx.Graph) -> bool:
    """Inductor drops the copies that keep an operation contiguous, so such a graph cannot move at all.

    It has right kernels of its own for small average pools.
    """
    windows = [_padded_window(node) or math.inf for node in graph.nodes if _is_faulty_in_rows(node)]
    return any(window > _LARGEST_WINDOW_OF_INDUCTOR for window in windows)


def _is_faulty_in_rows(node: fx.Node) -> bool:
    """These give wrong gradients with no error.

    avg_pool2d ignores its padding before torch 2.14 (pytorch#188344). Under Inductor, adaptive_max_pool3d
    misreads its indices before torch 2.15 (pytorch#197888). A written ModelNew may run on any release.
    """
    return _padded_window(node) > 0 or operation(node) == "adaptive_max_pool3d"


def _padded_window(node: fx.Node) -> float:
    """For an avg_pool2d that may have padding, the number of values in its window. Otherwise 0."""
    if operation(node) != "avg_pool2d":
        return 0
    given = bind(node, "input", "kernel_size", **AVERAGE_POOL_SETTINGS)
    if given is not None and all(size == 0 for size in per_dimension(given["padding"])):
        return 0
    is_known = given is not None and not nodes_in(given["kernel_size"])
    return math.prod(per_dimension(given["kernel_size"], 2)) if given and is_known else math.inf
