"""Which sites Inductor serves at least as well. It can fuse nothing with a call of fusedbn's kernels."""

from fusedbn._graph.nodes import describe, operation, usual_size
from fusedbn._graph.operations import ELEMENTWISE
from fusedbn._graph.site import Site
from fusedbn._graph.trial import Trial

# Below this, a pass over the tensor takes less time than the call of an operator from Python.
FEWEST_ELEMENTS = 2**16


def why_inductor(site: Site, trial: Trial) -> str | None:
    if usual_size(site.output.numel()) < FEWEST_ELEMENTS:
        return "it is tiny"
    if not trial.stores_product or any("split_linear" in name for name in trial.operators):
        return None
    if not site.training:
        return "with fixed statistics it is one elementwise pass"
    followers = list(site.last.users)
    if len(followers) == 1 and operation(followers[0]) in ELEMENTWISE and site.activation[0] == 0:
        return f"it can fuse the {describe(followers[0])} that follows"
    return None
