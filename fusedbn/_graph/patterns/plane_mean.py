"""The mean over each plane: alone in a network's head, beside a gate in squeeze-excite, or subtracted."""

from torch import fx, nn

from fusedbn._convert.patches import replaced_part
from fusedbn._graph.call import plane_mean
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import REQUIRED, bind, difference, example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.patterns import gate
from fusedbn._graph.patterns.fused_call import FusedCall, release_type_lenders, replace, users_of_values
from fusedbn._graph.site import Mismatch
from fusedbn._ops.checks import per_dimension

_POOLS = {"adaptive_avg_pool2d": nn.AdaptiveAvgPool2d, "adaptive_avg_pool3d": nn.AdaptiveAvgPool3d}


def match(call: FusedCall, memory: Memory) -> None:
    users = users_of_values(call.node)
    if call.outcome.ending or not users or not _is_plane_mean(users[0], call.output.dim()):
        return
    mean, *others = users
    found = gate.found_at(others[0], call.node, memory) if len(others) == 1 else None
    centers = len(others) == 1 and _subtracts(others[0], mean, call.node)
    if others and found is None and not centers:
        raise Mismatch("beside its mean, its result has another use than a gate or a subtraction")
    if example(mean).dtype != call.output.dtype:
        raise Mismatch("its mean has another type")
    if operation(mean) in _POOLS and (patch := replaced_part(_POOLS[operation(mean) or ""])):
        raise Mismatch(f"{patch} is patched")
    call.require_planes("the plane's mean")
    if centers:
        call.require_free_path(users, memory)
        call.extend("minus the mean", centers=True)
        call.absorb(users, memory)
        return
    call.require_free_path([mean, *(found.nodes if found else ())], memory)
    call.extend("mean", *(found.words if found else ()), defer_for="mean")
    release_type_lenders(call.node)
    if found:
        found.connect(call, memory)
    # Where planes are 1x1, the strides still tell later operations which memory format to give.
    result = example(mean)
    replace([mean], plane_mean, (call.node, result.dim(), usual_size(result.stride(-1)) > 1), memory)


def _subtracts(node: fx.Node, mean: fx.Node, source: fx.Node) -> bool:
    is_difference = operation(node) == "sub" and node.args == (source, mean) and not node.kwargs
    is_own = len(mean.users) == 1 and len(source.users) == 2
    return (
        is_difference
        and is_own
        and example(mean).dim() == example(source).dim()
        and not difference(example(node), example(source))
    )


def _is_plane_mean(node: fx.Node, rank: int) -> bool:
    name = operation(node)
    if rank < 4 or tensor(node) is None or len(nodes_in(node.args, node.kwargs)) != 1:
        return False
    if name == f"adaptive_avg_pool{rank - 2}d":
        given = bind(node, input=REQUIRED, output_size=REQUIRED)
        return given is not None and set(per_dimension(given["output_size"])) == {1}
    given = bind(node, input=REQUIRED, dim=REQUIRED, keepdim=False) if name == "mean" else None
    dimensions = [] if given is None else per_dimension(given["dim"])
    return all(type(dim) is int for dim in dimensions) and sorted(dim % rank for dim in dimensions) == list(
        range(2, rank)
    )
