"""Computes the product before a norm: by the first producer that serves it, and otherwise by PyTorch."""

from typing import Any

import torch
from torch import Tensor

from fusedbn._fusions import conv1x1
from fusedbn._fusions.catalogue import LOADERS, PRODUCERS
from fusedbn._fusions.deferred import Deferred
from fusedbn._fusions.gate import stored_after_all
from fusedbn._fusions.product import (
    Convolution,
    Geometry,
    Produced,
    convolve,
    is_worth_the_host,
    product_dtype,
    weighted_elements,
)
from fusedbn._norm import Operands, Source, check_source
from fusedbn._ops.checks import check_batch_size, check_operands, per_dimension
from fusedbn._ops.linear import linear, linear_product
from fusedbn._ops.operands import replaced
from fusedbn._torch import is_exporting


def is_always_stored(input: Tensor, product: tuple[Any, ...]) -> bool:
    """Whether a call that no compiler traces should leave this convolution to PyTorch. It errs towards no."""
    weight, bias, settings = product
    if len(settings) != len(Geometry._fields):
        return False
    device = "cuda" if input.is_cuda else input.device.type
    is_wide = input.element_size() > 2 and (input.is_meta or not torch.is_autocast_enabled(device))
    if bias is not None and not is_wide:  # Its type may keep it from being folded.
        return False
    inputs = input.size(1)
    if input.dim() > 3 and input.is_contiguous() and input.stride(1) > 1 < inputs:
        return True
    if weight.size(1) == 1 < inputs and is_worth_the_host(weighted_elements(input, weight), False):
        return False
    may_be_a_stem, is_1x1 = inputs < 16, weight.numel() == weight.size(0) * inputs
    return is_wide or not (may_be_a_stem or (is_1x1 and inputs <= conv1x1.MAX_INPUTS))


def convolved(operands: Operands, source: Source, weight: Tensor, geometry: Geometry) -> Produced:
    """The norm's arguments. `operands.input` is the convolution's input, and `pre_bias` its bias."""
    input, convolution = operands.input, _checked(operands, source, weight, geometry)
    if convolution is None:  # PyTorch raises, or knows what to make of it
        result = convolve(input, weight, operands.pre_bias, *geometry)
        return replaced(operands, input=result, pre_bias=None), source
    for produce in PRODUCERS:
        if (produced := produce(convolution, operands, source)) is not None:
            return produced
    return replaced(operands, input=convolve(input, weight, None, *geometry)), source


def convolved_after(
    held: Deferred, operands: Operands, source: Source, weight: Tensor, geometry: Geometry
) -> Produced:
    """The same for an input that was deferred for this convolution."""
    convolution = _checked(operands, source, weight, geometry)
    for load in () if convolution is None else LOADERS:
        if (produced := load(held, convolution, operands, source)) is not None:
            return produced
    return convolved(replaced(operands, input=stored_after_all(held)), source, weight, geometry)


def _checked(operands: Operands, source: Source, weight: Tensor, geometry: Geometry) -> Convolution | None:
    if weight.dim() not in (3, 4, 5):
        raise RuntimeError(f"conv_weight should have 3, 4 or 5 dimensions, but has shape {weight.shape}")
    input, dtype = operands.input, product_dtype(operands.input, weight, operands.pre_bias)
    # An exporter should see the stock operators. Comparing sizes would also constrain its batch.
    shape = None if dtype is None or is_exporting() else _output_shape(input, weight, geometry)
    if dtype is None or shape is None:
        return None

    # What the norm would raise, before the convolution is computed.
    result = input.new_empty((), dtype=dtype).expand(shape)
    check_source(source)
    check_operands(replaced(operands, input=result), source.running, source.training, source.is_renorm())
    if source.training and source.exchange is None:
        check_batch_size(result)
    return Convolution(weight, geometry, shape, dtype)


def _output_shape(input: Tensor, weight: Tensor, geometry: Geometry) -> list[int] | None:
    """None for anything but a batch that plainly suits the convolution."""
    if input.dim() != weight.dim() or weight.numel() == 0:
        return None
    (batch, channels, *lengths), (outputs, inputs, *kernel) = input.shape, weight.shape
    (stride, padding, dilation, groups), rank = geometry, len(kernel)
    strides, dilations = per_dimension(stride, rank), per_dimension(dilation, rank)
    paddings = per_dimension(0 if isinstance(padding, str) else padding, rank)
    if (
        not len(strides) == len(paddings) == len(dilations) == rank
        or not all(type(value) is int for value in [groups, *strides, *paddings, *dilations])
        or min(groups, *strides, *dilations) < 1
        or min(paddings) < 0
        or channels != inputs * groups
    ):
        return None
    if isinstance(padding, str) and padding != "valid":
        return [batch, outputs, *lengths] if padding == "same" and max(strides) == 1 else None
    shape = [batch, outputs]
    for i in range(rank):
        room = lengths[i] + 2 * paddings[i] - dilations[i] * (kernel[i] - 1)
        if room < 1:
            return None
        shape.append((room - 1) // strides[i] + 1)
    return shape


def multiplied(operands: Operands, source: Source, weight: Tensor) -> Produced:
    """The same for a Linear and the scale after it. To conv1x1.py, a Linear is a 1x1 convolution."""
    input, scale, bias = operands.input, operands.pre_scale, operands.pre_bias
    dtype = product_dtype(input, weight, bias)
    if dtype is None or not _folds(input, weight, scale, dtype):
        product = linear(input, weight, bias)
        product = product if scale is None else product * scale
        return replaced(operands, input=product, pre_scale=None, pre_bias=None), source

    if scale is not None and scale.shape != weight.shape[:1]:
        operands = replaced(operands, pre_scale=scale.reshape(-1).expand(weight.size(0)))
    promoted = dtype if scale is None else torch.promote_types(dtype, scale.dtype)
    if promoted == dtype and conv1x1.serves(operands, source, weight, dtype, input.shape):
        return conv1x1.with_projection(operands, weight, dtype), source
    product = linear_product(input, weight)
    product = product if promoted == dtype else product.to(promoted)  # as multiplying by the scale would
    return replaced(operands, input=product), source


def _folds(input: Tensor, weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether the bias and the scale are constant within each of BatchNorm's channels."""
    if input.dim() != 2 or weight.dim() != 2 or input.size(1) != weight.size(1):
        return False
    if not isinstance(scale, Tensor):
        return scale is None
    is_row = 0 < scale.dim() <= 2 and scale.numel() == scale.size(-1) in (1, weight.size(0))
    return is_row and scale.dtype == weight.dtype and weight.dtype in (dtype, torch.float32)
