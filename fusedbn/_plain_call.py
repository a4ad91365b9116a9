"""The shortest way from live layers to the layer's operator. Deep networks at small batches wait for it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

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
from fusedbn._ops.linear import linear_product
from fusedbn._ops.wide_math import plane_dims
from fusedbn.extensions.loader import OPS

# Inside a network, our convolutions, pools and gates take the host up to 250 µs longer than PyTorch's. On
# tensors up to this size they save the GPU less. It is by `is_cuda`, since nothing else waits for a host.
SMALL_BYTES = {True: 64 << 20, False: -1}
# With fewer inputs or outputs in a group, cuDNN runs a contiguous 1x1 convolution without tensor cores.
_NARROW_GROUP = 64


def _average_pooled(output: Tensor, window: Any) -> Tensor:
    return F.avg_pool2d(output, window) if len(window) == 2 else F.avg_pool3d(output, window)


# What PyTorch does for a small call, in place of each keyword's kernels.
_AFTERWARDS: dict[str, Callable[[Tensor, Any], Any]] = {
    "max_pool": lambda output, settings: F.max_pool2d(output, *settings),
    "average_pool": _average_pooled,
    "centers": lambda output, _: output - output.mean(plane_dims(output), keepdim=True),
    "defer_for": lambda output, use: Deferred(use, [], output),
}


def plain_call(input: Any, norm: Any, product: Any, residual: Any, activation: Any, consumer: Any) -> Any:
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
        is_typed = (residual is None and pre_bias is None) or not torch.is_autocast_enabled(input.device.type)
        if not is_typed or len(settings) > 4 or not (pre_bias is None or pre_bias.dtype == input.dtype):
            return None
        positions = math.prod(settings[0]) if settings and type(settings[0]) is tuple else 1  # of a stride
        size = max(size, size * kernel.size(0) // (input.size(1) * positions or 1))
    if size > SMALL_BYTES[input.is_cuda] and (
        ending or not (product is None or is_always_stored(input, (kernel, None, settings)))
    ):
        return None
    if restores and not kernel.is_contiguous():
        kernel, restores = contiguous_gradient(kernel), False
    if product is not None:
        input = _convolved(input, kernel, settings) if settings else linear_product(input, kernel)
    twice = consumer.get("twice")
    operator = _operator(bool(twice and not ending), restores)
    operands = [input, weight, bias, None, pre_bias, residual, None, None]
    running = running if training else (*running[:2], None, 0.0)
    output = operator(operands, *ACTIVATIONS[activation], *running, training, eps, ())
    if not ending:
        return output
    output = _AFTERWARDS[ending](output, consumer[ending])
    return (output, output) if twice else output


def _convolved(input: Tensor, weight: Tensor, settings: tuple[Any, ...]) -> Tensor:
    """A 1x1 convolution in narrow groups is one batch of matrix products. cuDNN takes a launch for each."""
    groups = settings[-1]
    if groups == 1 or not _has_narrow_groups(input, weight, settings):
        return stock_product(input, weight, None, settings)
    (samples, _, *plane), (outputs, inputs, _, _) = input.shape, weight.shape
    weights = weight.expand(samples, -1, -1, -1, -1).reshape(samples * groups, -1, inputs)
    return torch.bmm(weights, input.view(samples * groups, inputs, -1)).view(samples, outputs, *plane)


def _has_narrow_groups(input: Tensor, weight: Tensor, settings: tuple[Any, ...]) -> bool:
    if settings[:-1] != ((1, 1), (0, 0), (1, 1)) or weight.shape[2:] != (1, 1):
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
