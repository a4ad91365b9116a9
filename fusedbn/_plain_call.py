"""The shortest way from live layers to the layer's operator. Deep networks at small batches wait for it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._fusions.affine import Arithmetic
from fusedbn._fusions.deferred import Deferred
from fusedbn._fusions.producers import is_always_stored
from fusedbn._graph.layout import contiguous_gradient
from fusedbn._live_layers import (
    ACTIVATIONS,
    NORMS,
    MovedConvolution,
    norm_of,
    operators_serve,
    product_of,
    stock_product,
)
from fusedbn._ops.activations import NO_ACTIVATION, activate
from fusedbn._ops.linear import linear_product
from fusedbn._ops.wide_math import plane_dims
from fusedbn.extensions.loader import OPS

# Inside a network, our convolutions, pools and gates take the host up to 250 µs longer than PyTorch's. On
# tensors up to this size they save the GPU less. It is by `is_cuda`, since nothing else waits for a host.
SMALL_BYTES = {True: 64 << 20, False: -1}
# With fewer inputs or outputs in a group, cuDNN runs a contiguous 1x1 convolution without tensor cores.
_NARROW_GROUP = 64
# PyTorch's operators for these keep their result for backward, and a fused call's may be changed in place.
_KEEP_THEIR_RESULT = {"relu", "tanh", "sigmoid", *(name for name in ACTIVATIONS if name and "+" in name)}


def _average_pooled(output: Tensor, window: Any) -> Tensor:
    return F.avg_pool2d(output, window) if len(window) == 2 else F.avg_pool3d(output, window)


# What PyTorch does for a small call, in place of each keyword's kernels.
_AFTERWARDS: dict[str, Callable[[Tensor, Any], Any]] = {
    "max_pool": lambda output, settings: F.max_pool2d(output, *settings),
    "average_pool": _average_pooled,
    "centers": lambda output, _: output - output.mean(plane_dims(output), keepdim=True),
    "defer_for": lambda output, use: Deferred(use, [], output),
}


def plain_call(
    input: Any,
    norm: Any,
    product: Any,
    before: Arithmetic,
    after: Arithmetic,
    residual: Any,
    activation: Any,
    consumer: Any,
) -> Any:
    """`fused.batch_norm` with only these arguments. None, before any work, where it needs the general call.

    It checks little, since PyTorch's operators and the layer's do.
    """
    if type(residual) is Deferred and residual.normalized is None and residual.use == "residual":
        residual = residual.value
    if (
        type(norm) not in NORMS
        or activation not in ACTIVATIONS
        or not operators_serve(input)
        or not (residual is None or (type(residual) is Tensor and residual.dtype == input.dtype))
        or (after and (consumer or residual is not None or activation in _KEEP_THEIR_RESULT))
    ):
        return None
    ending = None
    if consumer and consumer.keys() != {"twice"} and (ending := _ending_of(consumer)) is None:
        return None
    weight, bias, running, training, eps = norm_of(norm)
    if eps <= 0:
        return None
    size, pre_bias, restores = input.nbytes, None, type(product) is MovedConvolution
    if product is not None:
        product = product_of(product.layer if restores else product, input)
        kernel, pre_bias, settings = product
        is_alone = residual is None and pre_bias is None and not before and not after
        is_typed = is_alone or not torch.is_autocast_enabled(input.device.type)
        if not is_typed or len(settings) > 4 or not (pre_bias is None or pre_bias.dtype == input.dtype):
            return None
        positions = math.prod(settings[0]) if settings and type(settings[0]) is tuple else 1  # of a stride
        size = max(size, size * kernel.size(0) // (input.size(1) * positions or 1))
    if (is_large := size > SMALL_BYTES[input.is_cuda]) and (
        ending or after or not (product is None or is_always_stored(input, (kernel, None, settings)))
    ):
        return None
    if (before or after) and not _need_no_folding(before, after, input, kernel if product else None):
        return None
    if restores and not kernel.is_contiguous():
        kernel, restores = contiguous_gradient(kernel), False
    if product is not None:
        if not settings:
            input = linear_product(input, kernel)
        elif is_large and _has_narrow_groups(input, kernel, settings):
            input = _as_products(input, kernel, settings[-1])
        else:
            input = stock_product(input, kernel, None, settings)
    twice = consumer.get("twice")
    operator = _operator(bool(twice and not ending), restores)
    operands = [input, weight, bias, before[0][1] if before else None, pre_bias, residual, None, None]
    running = running if training else (*running[:2], None, 0.0)
    if after:
        output = operator(operands, *NO_ACTIVATION, *running, training, eps, ())
        for name, operand in after:
            output = getattr(output, name)(operand)
        return activate(output, ACTIVATIONS[activation])
    output = operator(operands, *ACTIVATIONS[activation], *running, training, eps, ())
    if not ending:
        return output
    output = _AFTERWARDS[ending](output, consumer[ending])
    return (output, output) if twice else output


def _need_no_folding(before: Arithmetic, after: Arithmetic, input: Tensor, kernel: Tensor | None) -> bool:
    """Whether the operator takes the steps before as its scale, and PyTorch those after as they are."""
    channels = input.size(1) if kernel is None else kernel.size(0)
    if before and not (
        len(before) == 1 and before[0][0] == "mul" and _suits(before[0][1], input, [(channels,)])
    ):
        return False
    per_channel = channels, *[1] * (input.dim() - 2)
    shapes = [(), (1,), per_channel, (1, *per_channel)]
    return all(type(operand) in (int, float) or _suits(operand, input, shapes) for _, operand in after)


def _suits(operand: Any, input: Tensor, shapes: list[tuple[int, ...]]) -> bool:
    is_alike = isinstance(operand, Tensor) and operand.dtype == input.dtype and operand.device == input.device
    return is_alike and operand.shape in shapes


def _as_products(input: Tensor, weight: Tensor, groups: int) -> Tensor:
    """A 1x1 convolution in narrow groups is one batch of matrix products. cuDNN takes a launch for each."""
    (samples, _, *plane), (outputs, inputs, _, _) = input.shape, weight.shape
    weights = weight.expand(samples, -1, -1, -1, -1).reshape(samples * groups, -1, inputs)
    return torch.bmm(weights, input.view(samples * groups, inputs, -1)).view(samples, outputs, *plane)


def _has_narrow_groups(input: Tensor, weight: Tensor, settings: tuple[Any, ...]) -> bool:
    if settings[-1] == 1 or settings[:-1] != ((1, 1), (0, 0), (1, 1)) or weight.shape[2:] != (1, 1):
        return False
    (outputs, inputs, _, _), groups = weight.shape, settings[-1]
    cudnn: Any = torch.backends.cudnn
    return (
        input.size(1) == inputs * groups
        and outputs % groups == 0
        and 1 < min(inputs, outputs // groups) < _NARROW_GROUP
        and input.is_contiguous()
        and weight.stride() == (inputs, 1, 1, 1)  # Otherwise the result would be channels-last.
        and input.dtype == weight.dtype
        and not torch.backends.cuda.matmul.allow_fp16_accumulation
        and (torch.backends.cuda.matmul.fp32_precision != "tf32" or cudnn.conv.fp32_precision == "tf32")
    )


@functools.cache
def _operator(twice: bool, restores: bool) -> Any:
    name = "_normalize" + "_twice" * twice + "_restoring" * restores if twice or restores else "normalize"
    return getattr(OPS, name).default


def _ending_of(consumer: dict[str, Any]) -> str | None:
    """The one keyword that PyTorch can serve, if the general call would accept it."""
    name, *others = sorted(consumer)
    if name not in _AFTERWARDS or not consumer[name] or others not in ([], ["twice"] * (name == "max_pool")):
        return None
    return None if name == "defer_for" and consumer[name] not in ("residual", "gate", "mean") else name
