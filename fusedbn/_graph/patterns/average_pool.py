"""Average pooling whose windows lie side by side. Several in a row are one with a larger window."""

import math

from torch import fx, nn

from fusedbn._convert.patches import replaced_part
from fusedbn._graph.effects import Memory
from fusedbn._graph.movable import AVERAGE_POOL_SETTINGS
from fusedbn._graph.nodes import REQUIRED, bind, example, operation, tensor
from fusedbn._graph.patterns.fused_call import FusedCall
from fusedbn._graph.site import Mismatch
from fusedbn._ops.averages import MOST_IN_A_WINDOW
from fusedbn._ops.checks import per_dimension

_POOLS = {4: nn.AvgPool2d, 5: nn.AvgPool3d}


def match(call: FusedCall, memory: Memory) -> None:
    pools, window = [call.node], [1] * (call.output.dim() - 2)
    while not call.outcome.ending and len(pools[-1].users) == 1:
        (pool,) = pools[-1].users
        larger = [a * b for a, b in zip(window, window_of(pool, call.output.dim()), strict=False)]
        if not larger or math.prod(larger) > MOST_IN_A_WINDOW:
            break
        pools, window = [*pools, pool], larger
    if len(pools) == 1:
        return
    if patch := replaced_part(_POOLS[call.output.dim()]):
        raise Mismatch(f"{patch} is patched")
    if example(pools[-1]).dtype != call.output.dtype:
        raise Mismatch("its average has another type")
    call.require_planes("average pooling")
    call.require_free_path(pools[1:], memory)
    call.extend("average pool", average_pool=tuple(window))
    call.absorb(pools[1:], memory)


def window_of(node: fx.Node, rank: int) -> list[int]:
    """Empty for anything else."""
    is_pool = rank in _POOLS and operation(node) == f"avg_pool{rank - 2}d" and tensor(node) is not None
    given = bind(node, input=REQUIRED, kernel_size=REQUIRED, **AVERAGE_POOL_SETTINGS) if is_pool else None
    if given is None or given["ceil_mode"] is not False or given["divisor_override"] is not None:
        return []
    settings = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
    sizes, strides, paddings = (per_dimension(setting, rank - 2) for setting in settings)
    is_plain = all(type(size) is int for size in sizes) and sizes == strides and not any(paddings)
    return sizes if is_plain else []
