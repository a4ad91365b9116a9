"""`norm + residual`, either way round, in place or not."""

from torch import fx

from fusedbn._fusions.second_norm import ADDED_BY_INDUCTOR
from fusedbn._graph.effects import Memory
from fusedbn._graph.nodes import bind, example, is_in_place, operation, same_shape, tensor
from fusedbn._graph.site import Mismatch, Site, follower, require_alike
from fusedbn._ops.activations import NO_ACTIVATION


def after(site: Site) -> Site | None:
    if site.residual is not None or site.activation != NO_ACTIVATION:
        return None
    found = added_to(site.last, site.memory)
    return (
        None
        if found is None or found[0].meta.get(ADDED_BY_INDUCTOR)
        else site.joined(found[0], residual=found[1])
    )


def added_to(source: fx.Node, memory: Memory) -> tuple[fx.Node, fx.Node] | None:
    """The add that follows, and its other operand."""
    add = follower(source)
    given = bind(add, "input", "other", alpha=1) if operation(add) == "add" else None
    if given is None or given["alpha"] != 1:
        return None
    comes_first = given["input"] is not source
    other = given["input" if comes_first else "other"]
    residual = tensor(other)
    if other is source or residual is None or not same_shape(residual, example(source)):
        raise Mismatch("what is added is not another tensor of its shape")
    # The kernels would round it, where PyTorch promotes the sum.
    if residual.dtype != example(source).dtype:
        raise Mismatch("what is added has another type")
    require_alike(add, source)
    if comes_first and is_in_place(add) and not memory.ends_at(other, add):
        raise Mismatch("it is added in place to a tensor that has other uses")
    return add, other
