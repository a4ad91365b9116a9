"""The report's lines for layers that are in no site, with the cure."""

import inspect
import itertools
import re
import warnings
from pathlib import Path

from torch import fx, nn

from fusedbn._graph.nodes import graphs_in, operator_name
from fusedbn._graph.norms import layer_name
from fusedbn._norm import exchange_within
from fusedbn._report import Outcome

_EXPORTED = "it is an ATen operator, as in an exported program. Cure: compile the model itself"
_BREAKS = (
    "the graph breaks inside PyTorch's layer, as it does for SyncBatchNorm and for momentum=None. "
    "Cure: call fusedbn.convert(model) before torch.compile"
)


def out_of_reach(module: fx.GraphModule) -> list[Outcome]:
    nodes = [node for part in graphs_in(module) for node in part.graph.nodes]
    exported = [n for n in nodes if re.fullmatch(r"aten::\w*batch_norm\w*", operator_name(n.target) or "")]
    outcomes = [Outcome(layer_name(node), reason=_EXPORTED) for node in exported]
    if (place := _break_in_a_layer(module)) is None:
        return outcomes
    if exchange_within(None) is not None:  # Every layer then breaks it, so say so without being asked.
        warnings.warn(f"The fusedbn backend cannot fuse a BatchNorm: {_BREAKS}.", stacklevel=1)
    return [*outcomes, Outcome(place, reason=_BREAKS)]


def _break_in_a_layer(module: fx.GraphModule) -> str | None:
    """The line that calls it. Dynamo runs such a layer outside any graph, but says why each graph ends."""
    frames = getattr(getattr(module, "compile_subgraph_reason", None), "user_stack", ())
    for caller, frame in itertools.pairwise(frames):
        if frame.filename == inspect.getfile(nn.SyncBatchNorm):
            return f"{Path(caller.filename).name}:{caller.lineno}"
    return None
