"""Which sites Inductor serves at least as well. It can fuse nothing with a call of fusedbn's kernels."""

from torch import fx

from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import describe, operation, usual_size
from fusedbn._graph.operations import ELEMENTWISE, FUSED_IN_ROWS, POOLS
from fusedbn._graph.patterns.gate import alone_after, found_at
from fusedbn._graph.site import Site
from fusedbn._graph.trial import Trial

# Below this, a pass over the tensor takes less time than the call of an operator from Python.
FEWEST_ELEMENTS = 2**16
_REDUCTIONS = POOLS | {"mean", "sum", "softmax", "log_softmax"}


def why_inductor(site: Site, trial: Trial, memory: Memory, moves: bool, is_copied: bool) -> str | None:
    """`moves`: the graph will run channels-last. `is_copied`: the result will then change its format."""
    if usual_size(site.output.numel()) < FEWEST_ELEMENTS:
        return "it is tiny"
    if not trial.stores_product or any("split_linear" in name for name in trial.operators):
        return None
    if not site.training:
        return "with fixed statistics it is one elementwise pass"
    if is_copied:
        return "it can fuse the change of memory format that follows"
    if reduction := _unfused_reduction(site, memory, moves or runs_channels_last(site.last)):
        return f"it can fuse the {describe(reduction)} that follows"
    # A gate will be fused if the tensor is channels-last, and then what counts is what follows that.
    gate = alone_after(site.last, memory) if moves or runs_channels_last(site.last) else None
    followers = list((site.last if gate is None or site.residual is not None else gate.nodes[-1]).users)
    if len(followers) == 1 and operation(followers[0]) in ELEMENTWISE and site.activation[0] == 0:
        return f"it can fuse the {describe(followers[0])} that follows"
    return None


def _unfused_reduction(site: Site, memory: Memory, in_rows: bool) -> fx.Node | None:
    """One that no ending takes. With no backward to keep the result for, Inductor need never store it."""
    users = sorted(site.last.users)
    reductions = [user for user in users if operation(user) in _REDUCTIONS]
    if site.output.requires_grad or not reductions:
        return None
    if any(user not in reductions and operation(user) not in ELEMENTWISE for user in users):
        return None
    first, *others = users
    is_gated = len(others) == 1 and found_at(others[0], site.last, memory) is not None
    ends = operation(first) in FUSED_IN_ROWS and (not others or is_gated)
    return None if ends and in_rows else reductions[0]
