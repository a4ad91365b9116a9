"""Average pooling whose windows lie side by side. Several in a row are one with a larger window."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional as F

from fusedbn._fusions.planes import planes_serve, require_planes
from fusedbn._graph.movable import AVERAGE_POOL_SETTINGS
from fusedbn._graph.nodes import bind, example, operation, tensor
from fusedbn._graph.site import FusedCall, Mismatch, require_stock
from fusedbn._norm import Normalized, Operands, Source, normalize, normalized
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import new_rows
from fusedbn.extensions.loader import OPS

_POOLS = {4: nn.AvgPool2d, 5: nn.AvgPool3d}
_MOST_IN_A_WINDOW = 256  # one thread adds them up


def wants_channels_last(node: fx.Node) -> bool:
    return bool(window_of(node, example(node).dim()))


def match(call: FusedCall) -> None:
    pools, window = [call.node], [1] * (call.output.dim() - 2)
    while call.consumer is None and len(pools[-1].users) == 1:
        (pool,) = pools[-1].users
        larger = [a * b for a, b in zip(window, window_of(pool, call.output.dim()), strict=False)]
        if not larger or math.prod(larger) > _MOST_IN_A_WINDOW:
            break
        pools, window = [*pools, pool], larger
    if len(pools) == 1:
        return
    require_stock(_POOLS[call.output.dim()])
    if example(pools[-1]).dtype != call.output.dtype:
        raise Mismatch("its average has another type")
    require_planes(call, "average pooling", average_pool_kernels)
    call.require_free_path(pools[1:])
    call.extend(average_pooled, "average pool", average_pool=tuple(window))
    call.absorb(pools[1:])


def window_of(node: fx.Node, rank: int) -> list[int]:
    """Empty for anything else."""
    is_pool = rank in _POOLS and operation(node) == f"avg_pool{rank - 2}d" and tensor(node) is not None
    given = bind(node, "input", "kernel_size", **AVERAGE_POOL_SETTINGS) if is_pool else None
    if given is None or given["ceil_mode"] is not False or given["divisor_override"] is not None:
        return []
    settings = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
    sizes, strides, paddings = (per_dimension(setting, rank - 2) for setting in settings)
    is_plain = all(type(size) is int for size in sizes) and sizes == strides and not any(paddings)
    return sizes if is_plain else []


def average_pooled(operands: Operands, source: Source, average_pool: Sequence[int]) -> Tensor:
    """`average_pool` is the window's size."""
    pool = _AveragePool(average_pool)
    if not planes_serve(operands, average_pool_kernels):
        return pool.portable(normalize(operands, source))
    return consume(pool, normalized(operands, source))[0]


CONSUMERS = {"average_pool": average_pooled}


class _AveragePool(Consumer):
    def __init__(self, window: Sequence[int]) -> None:
        self.window = window

    def portable(self, y: Tensor) -> Tensor:
        return (F.avg_pool2d if len(self.window) == 2 else F.avg_pool3d)(y, self.window)  # type: ignore[operator, arg-type]

    def forward(self, value: Normalized, for_backward: bool, *_: Any) -> tuple[Tensors, Tensors]:
        return [OPS._average_pool.default(*value.arguments(), self.window)], []

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        """It spreads the gradient over the windows in operations that Inductor fuses with their source."""
        (grad,), plane = grads, steps.value.operands.input.shape[2:]
        rows = (grad / math.prod(self.window)).movedim(1, -1)
        pairs = list(zip(rows.shape[1:-1], self.window, strict=True))
        batch, channels = grad.shape[:2]
        rows = rows.reshape(batch, *[size for count, _ in pairs for size in (count, 1)], channels)
        rows = rows.expand(batch, *[size for pair in pairs for size in pair], channels)
        rows = rows.reshape(batch, *map(math.prod, pairs), channels)
        unread = [(0, length % size) for length, size in zip(plane, self.window, strict=True)]
        if any(end for _, end in unread):
            rows = F.pad(rows, [0, 0, *[size for pair in reversed(unread) for size in pair]])
        steps.run(OPS._store_backward.default, None, rows.movedim(-1, 1))
        return []


def _fake_forward(tensors: list[Any], *rest: Any) -> Tensor:
    input, window = tensors[0], rest[-1]
    plane = [length // size for length, size in zip(input.shape[2:], window, strict=True)]
    return new_rows(input, (*input.shape[:2], *plane))


average_pool_kernels = lazy_extension("average_pool", fakes={"_average_pool": _fake_forward})
