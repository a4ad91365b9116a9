"""BatchNorm and an activation, and then average pooling or the subtraction of each plane's mean.

Forward stores no normalised tensor. Backward forms its gradient, and hands that to deferred.py.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops.deferred import along_planes, defer
from fusedbn._ops.operands import Operands, Running, arguments_of
from fusedbn.extensions.loader import OPS

MOST_IN_A_WINDOW = 256  # one thread adds them up


def normalize_and_average(
    operands: Operands, running: Running, training: bool, eps: float, window: Sequence[int]
) -> Tensor:
    """The windows lie side by side, with no padding."""
    deferred = defer(operands, running, training, eps, "gate")
    if deferred.operands is None:
        pool: Any = F.avg_pool2d if len(window) == 2 else F.avg_pool3d
        return pool(deferred.value, window)
    return _Average.apply(deferred.value, deferred.stats, operands.activation, window)


def normalize_and_center(operands: Operands, running: Running, training: bool, eps: float) -> Tensor:
    deferred = defer(operands, running, training, eps, "mean")
    assert deferred.mean is not None
    if deferred.operands is None:
        return deferred.value - along_planes(deferred.mean, deferred.value)
    return _Center.apply(deferred.value, deferred.mean, deferred.stats, operands.activation)


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stats: Tensor, activation: Any, window: Sequence[int]) -> Tensor:
        ctx.plane, ctx.window = value.shape[2:], window
        return OPS._average_pool.default(*arguments_of(Operands(value, activation=activation)), stats, window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        rows = (grad / math.prod(ctx.window)).permute(0, *range(2, grad.dim()), 1)
        pairs = list(zip(rows.shape[1:-1], ctx.window, strict=True))
        batch, channels = grad.shape[:2]
        rows = rows.reshape(batch, *[size for count, _ in pairs for size in (count, 1)], channels)
        rows = rows.expand(batch, *[size for pair in pairs for size in pair], channels)
        rows = rows.reshape(batch, *map(math.prod, pairs), channels)
        unread = [(0, length % size) for length, size in zip(ctx.plane, ctx.window, strict=True)]
        if any(end for _, end in unread):
            rows = F.pad(rows, [0, 0, *[size for pair in reversed(unread) for size in pair]])
        return rows.permute(0, -1, *range(1, grad.dim() - 1)), None, None, None


class _Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, mean: Tensor, stats: Tensor, activation: Any) -> Tensor:
        return OPS._gate.default(*arguments_of(Operands(value, activation=activation)), stats, None, mean)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        return grad, -grad.sum(list(range(2, grad.dim()))), None, None
