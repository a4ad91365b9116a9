"""Puts an average pooling before the 1x1 convolution that it follows, as in DenseNet's transitions.

Both are linear, so only the rounding changes. The convolution then has fewer positions, and the pooling can
be fused with the BatchNorm before it.
"""

import torch
from torch import fx, nn
from torch.nn import functional as F

from fusedbn._fusions.average_pool import window_of
from fusedbn._graph.nodes import bind, example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.norms import is_batch_norm
from fusedbn._graph.operations import ELEMENTWISE
from fusedbn._patches import replaced_part
from fusedbn._torch import suggest_memory_format

_PLAIN = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def prepare(graph: fx.Graph, inductor: bool) -> None:
    if not inductor:  # Without it, a model keeps PyTorch's own sums, and so their rounding in TF32.
        return
    for conv in [node for node in graph.nodes if operation(node) == "conv2d"]:
        pool = conv.next  # so that nothing can come between
        window = window_of(pool, 4) if list(conv.users) == [pool] else []
        source = _input_of_1x1(conv) if window else None
        if source is None or not _follows_batch_norm(source) or replaced_part(nn.AvgPool2d):
            continue
        with torch.set_grad_enabled(example(conv).requires_grad):
            pooled = F.avg_pool2d(example(source), window)
        values = [example(source), example(conv), example(pool), pooled]
        if len({(value.dtype, suggest_memory_format(value)) for value in values}) > 1:
            continue
        pool.replace_all_uses_with(conv)
        pool.replace_input_with(conv, source)
        conv.replace_input_with(source, pool)
        conv.prepend(pool)
        conv.meta["example_value"], pool.meta["example_value"] = example(pool), pooled


def _input_of_1x1(conv: fx.Node) -> fx.Node | None:
    given = bind(conv, "input", "weight", **_PLAIN)
    if given is None or any(tensor(node) is None for node in (conv, *conv.all_input_nodes)):
        return None
    stride, padding = given["stride"], given["padding"]
    is_dense = stride in (1, (1, 1), [1, 1]) and padding in (0, (0, 0), [0, 0], "valid", "same")
    is_1x1 = is_dense and all(usual_size(size) == 1 for size in example(given["weight"]).shape[2:])
    is_alone = nodes_in(conv.args, conv.kwargs).count(given["input"]) == 1
    return given["input"] if is_1x1 and is_alone and example(conv).dim() == 4 else None


def _follows_batch_norm(node: fx.Node) -> bool:
    """At once, or after an activation."""
    return any(map(is_batch_norm, node.all_input_nodes if operation(node) in ELEMENTWISE else [node]))
