"""BatchNorm, an activation and 2-D max-pooling, with no tensor between them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops import measured
from fusedbn._ops.activations import Activation, never_falls
from fusedbn._ops.checks import per_dimension, smaller
from fusedbn._ops.normalize import normalize
from fusedbn._ops.operands import Operands, Running, arguments_of
from fusedbn.extensions.loader import OPS

_MOST = 256  # places in a window, since each is kept in a byte


class Pooling(NamedTuple):
    """The arguments of `F.max_pool2d`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False


def window_of(pooling: Pooling) -> list[int] | None:
    """The pairs of sizes, strides and paddings, if the kernels take them."""
    window: list[Any] = []
    stride = pooling.kernel_size if pooling.stride in (None, (), []) else pooling.stride
    for setting in (pooling.kernel_size, stride, pooling.padding, pooling.dilation):
        values = per_dimension(setting, 2)
        if len(values) != 2 or not all(type(value) is int for value in values):
            return None
        window += values
    sizes, strides, paddings, dilations = window[:2], window[2:4], window[4:6], window[6:]
    suits = min(sizes + strides) > 0 and max([sizes[0] * sizes[1], *strides]) <= _MOST and dilations == [1, 1]
    return window[:6] if suits and all(0 <= 2 * paddings[i] <= sizes[i] for i in range(2)) else None


def _pooled_size(input: Tensor, window: list[int], ceil_mode: bool) -> list[int] | None:
    lengths: list[Any] = []
    for i in range(2):
        length, (size, stride, padding) = input.size(2 + i), window[i::2]
        if length + 2 * padding < size:
            return None
        last = (length + 2 * padding - size + (stride - 1 if ceil_mode else 0)) // stride
        # No window starts in the padding at the end.
        lengths.append((smaller(last, (length + padding - 1) // stride) if ceil_mode else last) + 1)
    return lengths


def normalize_and_pool(
    operands: Operands, running: Running, training: bool, eps: float, pooling: Pooling, twice: bool = False
) -> Any:
    """With `twice`, the result comes under two names, as from `normalize_twice`."""
    input, window = operands.input, window_of(pooling)
    size = _pooled_size(input, window, pooling.ceil_mode) if window and input.dim() == 4 else None
    # If PyTorch refuses the settings, it must do so before the buffers move.
    if size is None and operands.projection is None:
        F.max_pool2d(torch.empty_like(input, device="meta"), *pooling)
    if size is None or not never_falls(operands.activation) or not measured.planes_serve(operands, training):
        output = F.max_pool2d(normalize(operands, running, training, eps), *pooling)
        return (output, output) if twice else output
    stats = measured.measure(operands, running, eps)
    taken = operands[: measured.TAKEN]
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in taken):  # type: ignore[union-attr]
        return _MaxPool.apply(*taken, operands.activation, stats, eps, window, size, twice)
    output = OPS._max_pool.default(*arguments_of(operands), stats, window, size, False)[0]
    return (output, output) if twice else output


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        pre_scale: Tensor | None,
        pre_bias: Tensor | None,
        activation: Activation,
        stats: Tensor,
        eps: float,
        window: list[int],
        size: list[int],
        twice: bool,
    ) -> Any:
        operands = Operands(input, weight, bias, pre_scale, pre_bias, activation=activation)
        output, chosen, places = OPS._max_pool.default(*arguments_of(operands), stats, window, size, True)
        measured.keep(ctx, operands, eps, stats, chosen, places)
        ctx.window = window
        return (output, output.detach()) if twice else output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, (stats, chosen, places) = measured.kept(ctx)
        given = [grad for grad in grads if grad is not None]
        if not given:
            return measured.in_order(ctx, [])
        grad, second = given[0], given[1] if len(given) > 1 else None
        if measured.needs_more_than_kernels(*given):
            spread = _unpool(grad if second is None else grad + second, places, ctx.window, operands.input)
            return measured.backward_by_aten(ctx, operands, stats, spread)
        arguments = stats, ctx.window, chosen, places, grad, second, ctx.eps, measured.wanted_by(ctx)
        return measured.in_order(ctx, OPS._max_pool_backward.default(*arguments_of(operands), *arguments))


def _unpool(grad: Tensor, places: Tensor, window: list[int], input: Tensor) -> Tensor:
    batch, channels, height, width = grad.shape
    places = places.view(batch, height, width, channels).permute(0, 3, 1, 2).long()
    tops, lefts = (
        torch.arange(grad.size(2 + i), device=grad.device) * window[2 + i] - window[4 + i] for i in range(2)
    )
    indices = (tops[:, None] + places // window[1]) * input.size(3) + lefts + places % window[1]
    planes = grad.new_zeros(batch, channels, input.size(2) * input.size(3))
    flat = (batch, channels, height * width)
    return planes.scatter_add(2, indices.reshape(flat), grad.reshape(flat)).view(input.shape)
