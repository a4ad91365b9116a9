"""What is left to Inductor, which can fuse nothing with fusedbn's kernels: a site, or its last pass."""

from typing import Any

from torch import Tensor

from fusedbn._fusions.gate import alone_after
from fusedbn._fusions.parts import SPLITS
from fusedbn._fusions.second_norm import ADDED_BY_INDUCTOR
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import describe, operation, usual_size
from fusedbn._graph.operations import ELEMENTWISE, FOR_SHAPE_ALONE, POOLS
from fusedbn._graph.site import FusedCall, Site
from fusedbn._graph.trial import Trial
from fusedbn._norm import Normalized, Source, layer_kernels, normalize, normalized, portable, why_stored
from fusedbn._norm.consumer import Tensors, consume
from fusedbn._norm.store import Store
from fusedbn._ops.activations import NO_ACTIVATION
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import Coefficients, Operands

_FUSABLE = ELEMENTWISE | POOLS | {"mean", "sum", "softmax", "log_softmax", "cat", "clone", "contiguous"}
FUSABLE_WITH_BACKWARD = ELEMENTWISE | SPLITS | {"cat", "max_pool2d"}
# Below this, a pass over the tensor takes less time than the call of an operator from Python.
FEWEST_ELEMENTS = 2**16
# A tensor that is larger has left the L2 cache before the kernels read it.
MOST_CACHED_BYTES = 2**26


def why_inductor(site: Site, trial: Trial, moves: bool, is_copied: bool) -> str | None:
    """`moves`: the graph will run channels-last. `is_copied`: the result will then change its format."""
    if usual_size(site.output.numel()) < FEWEST_ELEMENTS:
        return "it is tiny"
    if not trial.stores_product or any("split_linear" in name for name in trial.operators):
        return None
    if not site.training:
        return "with fixed statistics it is one elementwise pass"
    is_large = usual_size(site.output.numel()) * site.output.element_size() > MOST_CACHED_BYTES
    if operation(site.input) == "cat" and is_large and not site.output.requires_grad:
        return "it can take the statistics as it joins the parts"
    if not site.output.requires_grad and site.residual is None and site.first_activation == NO_ACTIVATION:
        return None  # Inductor will be given the statistics, if it can fuse what follows.
    if is_copied and not site.output.requires_grad:
        return "it can fuse the change of memory format that follows"
    # A gate will be fused if the tensor is channels-last, and then what counts is what follows that.
    gate = alone_after(site.last, site.memory) if moves or runs_channels_last(site.last) else None
    followers = list((site.last if gate is None or site.residual is not None else gate.nodes[-1]).users)
    if len(followers) == 1 and operation(followers[0]) in ELEMENTWISE and site.activation[0] == 0:
        is_applied = followers[0].meta.get(ADDED_BY_INDUCTOR)
        return None if is_applied else f"it can fuse the {describe(followers[0])} that follows"
    return None


def match(call: FusedCall) -> None:
    """Inductor can apply the coefficients inside the operations that follow."""
    if not call.inductor or not call["training"] or call.consumer or why_stored(call.operands):
        return
    readers = {operation(user) for user in call.node.users} - FOR_SHAPE_ALONE
    if readers and readers <= (FUSABLE_WITH_BACKWARD if call.output.requires_grad else _FUSABLE):
        call.extend(applied_by_aten, "what Inductor fuses", for_inductor=True)


def applied_by_aten(operands: Operands, source: Source, for_inductor: bool) -> Tensor:
    if why_stored(operands) or not kernels_serve(operands.input, layer_kernels):
        return normalize(operands, source)
    return consume(_AppliedByAten(), normalized(operands, source), None, None, *source.mailbox)[0]


class _AppliedByAten(Store):
    """Backward is the layer's. Where another backward needs the result, Inductor can compute it again."""

    def forward(self, value: Normalized, for_backward: bool, *_: Any) -> tuple[Tensors, Tensors]:
        z = portable.apply(value.operands.input, Coefficients(*value.coefficients))
        return [portable.add_and_round(z, value.operands)], [None, None]


CONSUMERS = {"for_inductor": applied_by_aten}
