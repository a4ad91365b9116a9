"""A convolution and its BatchNorm: on the pointwise kernels, or PyTorch's convolution and then the layer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops import stem
from fusedbn._ops.activations import comes_first
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.normalize import Finish, normalize
from fusedbn._ops.operands import Operands, Running
from fusedbn._ops.pointwise import has_tensor_cores_for, kernels_take, pointwise_serves, with_projection
from fusedbn._ops.products import check_before_product, product_dtype
from fusedbn._torch import functorch_is_active, is_exporting, suggest_memory_format


class Geometry(NamedTuple):
    """The settings of a convolution, as PyTorch's functions take them."""

    stride: int | Sequence[int]
    padding: int | Sequence[int] | str
    dilation: int | Sequence[int]
    groups: int


def normalize_convolution(
    operands: Operands,
    weight: Tensor,
    geometry: Geometry,
    running: Running,
    training: bool,
    eps: float,
    finish: Finish = normalize,
) -> Any:
    """`operands.input` is the convolution's input, and `pre_bias` its bias."""
    input, bias = operands.input, operands.pre_bias
    if weight.dim() not in (3, 4, 5):
        raise RuntimeError(f"conv_weight should have 3, 4 or 5 dimensions, but has shape {weight.shape}")
    convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[weight.dim() - 3]
    dtype = product_dtype(input, weight, bias)
    # An exporter should see the stock operators. Comparing sizes would also constrain its batch.
    shape = None if dtype is None or is_exporting() else _output_shape(input, weight, geometry)
    if dtype is None or shape is None:  # PyTorch raises, or knows what to make of it
        product = convolve(input, weight, bias, *geometry)
        return finish(operands._replace(input=product, pre_bias=None), running, training, eps)

    check_before_product(operands, shape, dtype, running, training, eps)
    rows = math.prod([shape[0], *shape[2:]])
    if _is_pointwise(input, weight, geometry) and pointwise_serves(operands, weight, dtype, rows, training):
        operands = operands._replace(
            input=_subsample(input, per_dimension(geometry.stride, weight.dim() - 2))
        )
        return finish(with_projection(operands, weight, dtype), running, training, eps)
    if (first := _as_stem(input, weight, geometry, shape, dtype)) and rows >= stem.FEWEST_ROWS:
        if first.suits_patches() and not comes_first(operands.activation) and kernels_take(rows, shape[1]):
            patches, flat = first.as_patches()
            return finish(
                with_projection(operands._replace(input=patches), flat, dtype), running, training, eps
            )
        # A zero weight spreads a NaN to more positions. In training its whole channel is NaN either way.
        if training and first.suits_blocks():
            input, weight, geometry = *first.as_blocks(), Geometry(1, 0, 1, 1)
    product = convolve(input, weight, None, *geometry)
    return finish(operands._replace(input=product), running, training, eps)


def normalize_transposed_convolution(
    operands: Operands,
    weight: Tensor,
    settings: Sequence[Any],
    running: Running,
    training: bool,
    eps: float,
    finish: Finish = normalize,
) -> Any:
    """For arguments that PyTorch has accepted. `settings` are those of its function, after the bias."""
    convolve: Any = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.dim() - 3]
    product = convolve(operands.input, weight, None, *settings)
    return finish(operands._replace(input=product), running, training, eps)


def _output_shape(input: Tensor, weight: Tensor, geometry: Geometry) -> list[int] | None:
    """None for anything but a batch that plainly suits the convolution."""
    groups, named = geometry.groups, isinstance(geometry.padding, str)
    settings = [geometry.stride, 0 if named else geometry.padding, geometry.dilation]
    strides, paddings, dilations = [per_dimension(setting, weight.dim() - 2) for setting in settings]
    if (
        input.dim() != weight.dim()
        or not len(strides) == len(paddings) == len(dilations) == weight.dim() - 2
        or not all(type(value) is int for value in [groups, *strides, *paddings, *dilations])
        or min([groups, *strides, *dilations]) < 1
        or min(paddings) < 0
        or input.size(1) != weight.size(1) * groups
        or weight.numel() == 0
    ):
        return None
    if named and geometry.padding != "valid":
        same = geometry.padding == "same" and max(strides) == 1
        return [input.size(0), weight.size(0), *input.shape[2:]] if same else None
    shape = [input.size(0), weight.size(0)]
    for place, stride in enumerate(strides):
        room = input.size(place + 2) + 2 * paddings[place] - dilations[place] * (weight.size(place + 2) - 1)
        if room < 1:
            return None
        shape.append((room - 1) // stride + 1)
    return shape


def _is_pointwise(input: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Whether it is a matrix product, for which PyTorch too would give a channels-last result."""
    return (
        geometry.groups == 1
        and weight.numel() == weight.size(0) * weight.size(1)
        and (isinstance(geometry.padding, str) or max(per_dimension(geometry.padding)) == 0)
        and suggest_memory_format(input) != torch.contiguous_format
    )


def _as_stem(
    input: Tensor, weight: Tensor, geometry: Geometry, shape: list[int], dtype: torch.dtype
) -> stem.Stem | None:
    if (
        weight.dim() != 4
        or weight.size(1) > stem.MOST_CHANNELS
        or geometry.groups != 1
        or isinstance(geometry.padding, str)
        or max(per_dimension(geometry.dilation)) > 1
        or suggest_memory_format(input) != torch.channels_last
        or not has_tensor_cores_for(input, dtype)
    ):
        return None
    strides, paddings = (per_dimension(setting, 2) for setting in geometry[:2])
    reads_pixels = all(paddings[i] < weight.size(2 + i) for i in range(2))  # in every window
    return stem.Stem(input, weight, strides, paddings, shape, dtype) if reads_pixels else None


def _subsample(input: Tensor, strides: list[int]) -> Tensor:
    """The positions that a strided 1x1 convolution reads, as a view. The kernels read them in place."""
    if max(strides) == 1:
        return input
    index = (slice(None), slice(None), *[slice(None, None, stride) for stride in strides])
    return input[index] if is_compiling() else _Subsample.apply(input, index)


class _Subsample(torch.autograd.Function):
    """Slicing, whose own backward would take a pass for each dimension, and lose the memory format."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, index: tuple[slice, ...]) -> Tensor:
        ctx.shape, ctx.index = input.shape, index
        return input[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        batch, channels, *plane = ctx.shape
        spread, rows = grad.new_zeros(batch, *plane, channels), grad.movedim(1, -1)
        index = (ctx.index[0], *ctx.index[2:])
        if (
            torch.is_grad_enabled()
            or type(grad) is not Tensor
            or functorch_is_active()
            or not rows.is_contiguous()
            or rows.storage_offset() != 0
        ):
            spread[index] = rows
        else:  # PyTorch's strided copy moves one element at a time, so make the elements wide
            _as_words(spread)[index] = _as_words(rows)
        return spread.movedim(-1, 1), None


def _as_words(rows: Tensor) -> Tensor:
    """Flat first, since a contiguous tensor may have any stride where its size is 1."""
    return rows.view(-1).view(torch.int64).view(*rows.shape[:-1], -1)
