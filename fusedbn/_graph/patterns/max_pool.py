"""2-D max-pooling after the BatchNorm and its activation."""

from torch import nn

from fusedbn._convert.patches import replaced_part
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import REQUIRED, bind, nodes_in, operation, tensor
from fusedbn._graph.patterns.fused_call import FusedCall
from fusedbn._graph.site import Mismatch
from fusedbn._ops.activations import never_falls
from fusedbn._ops.max_pool import Pooling, window_of

_PARAMETERS = {"input": REQUIRED, "kernel_size": REQUIRED, **Pooling._field_defaults, "return_indices": False}


def match(call: FusedCall, memory: Memory) -> None:
    users = list(call.node.users)
    if len(users) != 1 or operation(users[0]) != "max_pool2d":
        return
    (pool,) = users
    given = bind(pool, **_PARAMETERS)
    if given is None or tensor(pool) is None or call.output.dim() != 4:
        return
    pooling = Pooling(*(given[name] for name in Pooling._fields))
    if nodes_in(*pooling) or window_of(pooling) is None:
        raise Mismatch("its max-pooling is dilated, too large, or of a size that varies")
    if not never_falls(call["activation"]):
        raise Mismatch("max-pooling is fused only after an activation that never falls")
    if patch := replaced_part(nn.MaxPool2d):
        raise Mismatch(f"{patch} is patched")
    call.require_planes("max-pooling")
    call.require_free_path([pool], memory)
    call.extend("max-pool", max_pool=tuple(pooling))
    call.absorb([pool], memory)
