"""Finds the stretches of a graph whose operators can be replayed, and makes one call of each."""

import itertools
import operator
from collections.abc import Sequence

from torch import fx

from fusedbn._graph.nodes import FUSED, GATED, STORES_PRODUCT, example, operation, tensor, usual_size
from fusedbn._graph.operations import WITHOUT_HIDDEN_WRITES
from fusedbn._ops.replay import Replayed, can_replay

# PyTorch's functions that make tensors switch autograd off around their operator, which ends a recording.
_KNOWN = WITHOUT_HIDDEN_WRITES - {"zeros_like", "ones_like", "empty_like"} | {FUSED, GATED}
_ENDINGS_IN_PYTHON = ("max_pool", "average_pool", "centers", "defer_for")


def replay_stretches(module: fx.GraphModule) -> None:
    for stretch in _stretches(module.graph):
        if any(operation(node) == FUSED for node in stretch) and can_replay():
            _outline(stretch)
    module.recompile()


def _stretches(graph: fx.Graph) -> list[list[fx.Node]]:
    """Only plain tensors enter or leave one."""
    chosen = set(filter(_can_be_replayed, graph.nodes))
    others = [node for node in graph.nodes if not _is_tensor(node)]
    while True:
        runs = [list(run) for inside, run in itertools.groupby(graph.nodes, chosen.__contains__) if inside]
        numbers = {node: number for number, run in enumerate(runs) for node in run}
        cut = [
            (node, user) for node in others for user in node.users if numbers.get(node) != numbers.get(user)
        ]
        if not cut:
            return runs
        chosen -= {*itertools.chain(*cut)}


def _is_tensor(node: fx.Node) -> bool:
    return tensor(node) is not None and not node.kwargs.get("defer_for")


def _can_be_replayed(node: fx.Node) -> bool:
    value = example(node)
    values = [tensor(part) for part in (value if isinstance(value, tuple | list) else [value])]
    if operation(node) not in _KNOWN or not values or any(part is None for part in values):
        return False
    first = values[0]
    assert first is not None
    if operation(node) != FUSED or not first.requires_grad:
        return True
    # These have a backward in Python. A recording would be refused, and with it the whole stretch.
    planes = [[*map(usual_size, end.shape[2:])] for end in (example(node.kwargs["input"]), first)]
    subsamples = not node.meta[STORES_PRODUCT] and planes[0] != planes[1]
    return not subsamples and not any(map(node.kwargs.get, _ENDINGS_IN_PYTHON))


def _outline(stretch: Sequence[fx.Node]) -> None:
    graph, inside = stretch[0].graph, set(stretch)
    inputs = list(
        {source: None for node in stretch for source in node.all_input_nodes if source not in inside}
    )
    outputs = [node for node in stretch if not inside.issuperset(node.users)]
    part = fx.Graph()
    twins = {source: part.placeholder(source.name) for source in inputs}
    for node in stretch:
        twins[node] = part.node_copy(node, twins.__getitem__)
    part.output(tuple(twins[node] for node in outputs))
    with graph.inserting_before(stretch[0]):
        call = graph.call_function(Replayed(fx.GraphModule({}, part).forward).call, tuple(inputs))
        for place, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, place)))
    for node in reversed(stretch):
        graph.erase_node(node)
