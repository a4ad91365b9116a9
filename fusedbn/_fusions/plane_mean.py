"""The mean over each plane: alone in a network's head, beside a gate in squeeze-excite, or subtracted."""

from typing import Any

from torch import Tensor, fx, nn

from fusedbn._fusions import gate
from fusedbn._fusions.deferred import Deferred, backward_through_mean, defer, gate_kernels
from fusedbn._fusions.planes import planes_serve, require_planes
from fusedbn._graph.nodes import bind, difference, example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.site import FusedCall, Mismatch, require_stock
from fusedbn._norm import Normalized, Operands, Source, normalize, normalized
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.wide_math import plane_dims
from fusedbn.extensions.loader import OPS

_POOLS = {"adaptive_avg_pool2d": nn.AdaptiveAvgPool2d, "adaptive_avg_pool3d": nn.AdaptiveAvgPool3d}


def wants_channels_last(node: fx.Node) -> bool:
    return operation(node) in (*_POOLS, "mean")


def match(call: FusedCall) -> None:
    users = gate.users_of_values(call.node)
    if call.consumer or not users or not _is_plane_mean(users[0], call.output.dim()):
        return
    mean, *others = users
    found = gate.found_at(others[0], call.node, call.memory) if len(others) == 1 else None
    centers = len(others) == 1 and _subtracts(others[0], mean, call.node)
    if others and found is None and not centers:
        raise Mismatch("beside its mean, its result has another use than a gate or a subtraction")
    if example(mean).dtype != call.output.dtype:
        raise Mismatch("its mean has another type")
    if kind := _POOLS.get(operation(mean) or ""):
        require_stock(kind)
    require_planes(call, "the plane's mean", gate_kernels)
    if centers:
        call.require_free_path(users)
        call.extend(centered, "minus the mean", centers=True)
        call.absorb(users)
        return
    call.require_free_path([mean, *(found.nodes if found else ())])
    call.extend(defer, "mean", *(found.words if found else ()), defer_for="mean")
    if found:
        found.connect(call)
    # Where planes are 1x1, the strides still tell later operations which memory format to give.
    rank, is_last = example(mean).dim(), usual_size(example(mean).stride(-1)) > 1
    call.memory.replace([mean], "mean", plane_mean, call.node, rank, is_last)


def _subtracts(node: fx.Node, mean: fx.Node, source: fx.Node) -> bool:
    is_difference = operation(node) == "sub" and node.args == (source, mean) and not node.kwargs
    is_own = len(mean.users) == 1 and len(source.users) == 2 and example(mean).dim() == example(source).dim()
    return is_difference and is_own and not difference(example(node), example(source))


def _is_plane_mean(node: fx.Node, rank: int) -> bool:
    name = operation(node)
    if rank < 4 or tensor(node) is None or len(nodes_in(node.args, node.kwargs)) != 1:
        return False
    if name == f"adaptive_avg_pool{rank - 2}d":
        given = bind(node, "input", "output_size")
        return given is not None and set(per_dimension(given["output_size"])) == {1}
    given = bind(node, "input", "dim", keepdim=False) if name == "mean" else None
    dimensions = [] if given is None else per_dimension(given["dim"])
    are_numbers = all(type(dim) is int for dim in dimensions)
    return are_numbers and sorted(dim % rank for dim in dimensions) == list(range(2, rank))


def plane_mean(deferred: Deferred, rank: int, channels_last: bool) -> Tensor:
    """The mean over each plane of what `batch_norm(..., defer_for="mean")` stands for, with this rank."""
    deferred.require_use("mean")
    mean, stored = deferred.mean, deferred.value
    if mean is None and not channels_last and rank in (2, stored.dim()):  # A small call has taken none.
        return stored.mean(plane_dims(stored), keepdim=rank > 2)
    mean = stored.mean(plane_dims(stored)) if mean is None else mean
    (batch, channels), planes = mean.shape, [1] * (rank - 2)
    # A copy, since PyTorch's mean is no view, and a view refuses `detach_`.
    if channels_last:
        return mean.view(batch, *planes, channels).movedim(-1, 1).clone()
    return mean.view(batch, channels, *planes).clone()


def centered(operands: Operands, source: Source, centers: bool) -> Tensor:
    """The result, less its mean over each plane."""
    if not planes_serve(operands, gate_kernels):
        return _Centered().portable(normalize(operands, source))
    return consume(_Centered(), normalized(operands, source))[0]


CONSUMERS = {"centers": centered}


class _Centered(Consumer):
    def portable(self, y: Tensor) -> Tensor:
        return y - y.mean(plane_dims(y), keepdim=True)

    def forward(self, value: Normalized, for_backward: bool, *_: Any) -> tuple[Tensors, Tensors]:
        mean = OPS._plane_mean.default(*value.arguments())
        return [OPS._gate.default(*value.arguments(), None, mean, None)], []

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        (grad,) = grads
        backward_through_mean(steps, grad, None, -grad.sum(plane_dims(grad)))
        return []
