"""2-D max-pooling after the norm and its activation.

A non-decreasing activation keeps the order of a window's values, so the kernel chooses among the inputs, and
normalises only the chosen. Backward takes its sums from those too.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fusedbn._fusions.planes import planes_serve, require_planes
from fusedbn._graph.nodes import bind, nodes_in, operation, tensor
from fusedbn._graph.site import FusedCall, Mismatch, require_stock
from fusedbn._norm import Normalized, Operands, Source, normalize, normalized
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume, total_of
from fusedbn._ops.activations import Activation, is_non_decreasing
from fusedbn._ops.checks import per_dimension, smaller
from fusedbn._ops.compiling import computed_again_for_backward
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import fake_steps, new_rows
from fusedbn._ops.operands import replaced
from fusedbn.extensions.loader import OPS

_MOST = 256  # places in a window, since each is kept in a byte


class Pooling(NamedTuple):
    """The arguments of `F.max_pool2d`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False


def wants_channels_last(node: fx.Node) -> bool:
    return operation(node) == "max_pool2d"


def pooling_at(node: fx.Node) -> tuple[fx.Node, Pooling] | None:
    """The input and the settings, if the node max-pools a batch and gives no indices."""
    if operation(node) != "max_pool2d" or (output := tensor(node)) is None or output.dim() != 4:
        return None
    given = bind(node, "input", "kernel_size", **Pooling._field_defaults, return_indices=False)
    return None if given is None else (given["input"], Pooling(*(given[name] for name in Pooling._fields)))


def match(call: FusedCall) -> None:
    users = list(call.node.users)
    if len(users) != 1 or (found := pooling_at(users[0])) is None:
        return
    pool, pooling = users[0], found[1]
    if nodes_in(*pooling):
        raise Mismatch("its max-pooling is of a size that varies")
    call.require("max-pooling", _why_not(window_of(pooling), call["activation"]))
    require_stock(nn.MaxPool2d)
    require_planes(call, "max-pooling", max_pool_kernels)
    call.require_free_path([pool])
    options: Any = {"for_inductor": True} if call.inductor else {}
    call.extend(max_pooled, "max-pool", max_pool=tuple(pooling), **options)
    call.absorb([pool])


def _why_not(window: list[int] | None, activation: Activation) -> str | None:
    if window is None:
        return "where it is dilated or too large"
    return None if is_non_decreasing(activation) else "unless the activation is non-decreasing, as ReLU is"


def window_of(pooling: Pooling) -> list[int] | None:
    """The pairs of sizes, strides and paddings, if the kernels take them."""
    size, stride, padding, dilation, _ = pooling
    window: list[Any] = []
    for setting in (size, size if stride in (None, (), []) else stride, padding, dilation):
        pair = per_dimension(setting, 2)
        if len(pair) != 2 or type(pair[0]) is not int or type(pair[1]) is not int:
            return None
        window += pair
    if window[6:] != [1, 1] or min(window[:4]) < 1 or max(window[0] * window[1], *window[2:4]) > _MOST:
        return None
    return window[:6] if 0 <= 2 * window[4] <= window[0] and 0 <= 2 * window[5] <= window[1] else None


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


def max_pooled(
    operands: Operands,
    source: Source,
    max_pool: tuple[Any, ...],
    twice: bool = False,
    for_inductor: bool = False,
) -> Any:
    """`max_pool` holds the fields of `Pooling`. two_gradients.py explains `twice`.

    Backward keeps the chosen inputs. Inductor need not keep the result too, which is a small pass over them.
    """
    input, pooling = operands.input, Pooling(*max_pool)
    window = window_of(pooling)
    size = _pooled_size(input, window, pooling.ceil_mode) if window and input.dim() == 4 else None
    # If PyTorch refuses the settings, it must do so before the buffers move.
    if size is None and operands.projection is None:
        F.max_pool2d(torch.empty_like(input, device="meta"), *pooling)
    if size is None or _why_not(window, operands.activation) or not planes_serve(operands, max_pool_kernels):
        output = F.max_pool2d(normalize(operands, source), *pooling)
        return (output, output) if twice else output
    outputs = consume(_MaxPool(window, size, twice, for_inductor), normalized(operands, source))
    return tuple(outputs) if twice else outputs[0]


CONSUMERS = {"max_pool": max_pooled}


class _MaxPool(Consumer):
    def __init__(self, window: Any, size: list[int], twice: bool, for_inductor: bool) -> None:
        self.window, self.size, self.twice, self.for_inductor = window, size, twice, for_inductor

    def forward(self, value: Normalized, for_backward: bool, *_: Any) -> tuple[Tensors, Tensors]:
        chosen, places = OPS._max_pool.default(*value.arguments(), self.window, self.size, for_backward)
        pooled = replaced(value, operands=Operands(chosen, activation=value.operands.activation))
        with computed_again_for_backward() if self.for_inductor else contextlib.nullcontext():
            output = OPS._store.default(*pooled.arguments(), False)[0]
            return [output, output.detach()] if self.twice else [output], [chosen, places]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        given = [grad for grad in grads if grad is not None] + [None]
        steps.run(OPS._max_pool_backward.default, self.window, *saved, *given[:2])
        return []

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        """To the places that the kernel chose, since PyTorch could settle a tie otherwise."""
        grad, window = total_of(grads), self.window
        batch, channels, height, width = grad.shape
        places = saved[1].view(batch, height, width, channels).permute(0, 3, 1, 2).long()
        counts = [torch.arange(size, device=grad.device) for size in (height, width)]
        tops, lefts = (counts[i] * window[2 + i] - window[4 + i] for i in range(2))
        indices = (tops[:, None] + places // window[1]) * y.size(3) + lefts + places % window[1]
        planes, flat = grad.new_zeros(batch, channels, y.size(2) * y.size(3)), (batch, channels, -1)
        return [planes.scatter_add(2, indices.reshape(flat), grad.reshape(flat)).view(y.shape)]


def _fake_forward(tensors: list[Any], *rest: Any) -> tuple[Tensor, Tensor]:
    input, (size, for_backward) = tensors[0], rest[-2:]
    chosen = new_rows(input, (*input.shape[:2], *size))
    return chosen, input.new_empty(chosen.numel() if for_backward else 0, dtype=torch.uint8)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    chosen = arguments[5]
    return fake_steps(*arguments, filtered=new_rows(chosen, chosen.shape))


_FAKES: Any = {"_max_pool": _fake_forward, "_max_pool_backward": _fake_backward}
max_pool_kernels = lazy_extension("max_pool", _FAKES)
