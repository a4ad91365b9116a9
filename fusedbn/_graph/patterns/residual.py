"""`norm + residual`, either way round, in place or not."""

from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import REQUIRED, bind, is_in_place, operation, same_shape, tensor
from fusedbn._graph.site import Mismatch, Site, require_alike
from fusedbn._ops.activations import NO_ACTIVATION


def match(site: Site, memory: Memory) -> Site | None:
    if site.residual is not None or site.activation != NO_ACTIVATION:
        return None
    add = site.follower()
    given = bind(add, input=REQUIRED, other=REQUIRED, alpha=1) if operation(add) == "add" else None
    if given is None or given["alpha"] != 1:
        return None
    comes_first = given["input"] is not site.last
    other = given["input" if comes_first else "other"]
    residual = tensor(other)
    if other is site.last or residual is None or not same_shape(residual, site.output):
        raise Mismatch("what is added is not another tensor of its shape")
    # The kernels would round it, where PyTorch promotes the sum.
    if residual.dtype != site.output.dtype:
        raise Mismatch("what is added has another type")
    require_alike(add, site.last)
    if comes_first and is_in_place(add) and not memory.ends_at(other, add):
        raise Mismatch("it is added in place to a tensor that has other uses")
    return site.joined(add, residual=other)
