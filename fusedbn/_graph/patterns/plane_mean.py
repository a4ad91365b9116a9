"""The mean over each plane: the result's only use in a network's head, or beside a gate in squeeze-excite."""

from typing import Any

from torch import fx, nn

from fusedbn._convert.patches import replaced_part
from fusedbn._graph.call import plane_mean
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import REQUIRED, bind, example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.patterns import gate
from fusedbn._graph.patterns.fused_call import FusedCall, release_type_lenders, replace, users_of_values
from fusedbn._graph.site import Mismatch

_POOLS = {"adaptive_avg_pool2d": nn.AdaptiveAvgPool2d, "adaptive_avg_pool3d": nn.AdaptiveAvgPool3d}


def match(call: FusedCall, memory: Memory) -> None:
    users = users_of_values(call.node)
    if call.outcome.ending or not users or not _is_plane_mean(users[0], call.output.dim()):
        return
    mean, *others = users
    found = gate.found_at(others[0], call.node, memory) if len(others) == 1 else None
    if others and found is None:
        raise Mismatch("beside its mean, its result has another use than a gate")
    if example(mean).dtype != call.output.dtype:
        raise Mismatch("its mean has another type")
    if operation(mean) in _POOLS and (patch := replaced_part(_POOLS[operation(mean) or ""])):
        raise Mismatch(f"{patch} is patched")
    call.require_planes("the plane's mean")
    call.require_free_path([mean, *(found.nodes if found else ())], memory)
    call.extend("mean", *(found.words if found else ()), defer_for="mean")
    release_type_lenders(call.node)
    if found:
        found.connect(call, memory)
    # Where planes are 1x1, the strides still tell later operations which memory format to give.
    result = example(mean)
    replace([mean], plane_mean, (call.node, result.dim(), usual_size(result.stride(-1)) > 1), memory)


def _is_plane_mean(node: fx.Node, rank: int) -> bool:
    name = operation(node)
    if rank < 4 or tensor(node) is None or len(nodes_in(node.args, node.kwargs)) != 1:
        return False
    if name == f"adaptive_avg_pool{rank - 2}d":
        given = bind(node, input=REQUIRED, output_size=REQUIRED)
        return given is not None and set(_listed(given["output_size"])) == {1}
    given = bind(node, input=REQUIRED, dim=REQUIRED, keepdim=False) if name == "mean" else None
    dimensions = [] if given is None else _listed(given["dim"])
    return all(type(dim) is int for dim in dimensions) and sorted(dim % rank for dim in dimensions) == list(
        range(2, rank)
    )


def _listed(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, (list, tuple)) else [setting]
