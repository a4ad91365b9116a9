"""Which sites Inductor serves at least as well. It can fuse nothing with a call of fusedbn's kernels."""

from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import describe, operation, usual_size
from fusedbn._graph.operations import ELEMENTWISE
from fusedbn._graph.patterns.gate import alone_after
from fusedbn._graph.site import Site
from fusedbn._graph.trial import Trial

# Below this, a pass over the tensor takes less time than the call of an operator from Python.
FEWEST_ELEMENTS = 2**16


def why_inductor(site: Site, trial: Trial, memory: Memory, moves: bool) -> str | None:
    if usual_size(site.output.numel()) < FEWEST_ELEMENTS:
        return "it is tiny"
    if not trial.stores_product or any("split_linear" in name for name in trial.operators):
        return None
    if not site.training:
        return "with fixed statistics it is one elementwise pass"
    # A gate will be fused if the tensor is channels-last, and then what counts is what follows that.
    gate = alone_after(site.last, memory) if moves or runs_channels_last(site.last) else None
    followers = list((site.last if gate is None or site.residual is not None else gate.nodes[-1]).users)
    if len(followers) == 1 and operation(followers[0]) in ELEMENTWISE and site.activation[0] == 0:
        return f"it can fuse the {describe(followers[0])} that follows"
    return None
