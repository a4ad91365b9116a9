"""A convolution before a norm. The first producer that serves it computes it, and otherwise PyTorch does."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fusedbn._fusions.catalogue import PRODUCERS
from fusedbn._fusions.product import Convolution, Geometry, product_dtype
from fusedbn._norm.source import Source, check_source
from fusedbn._ops.checks import check_batch_size, check_operands, per_dimension
from fusedbn._ops.operands import Operands
from fusedbn._torch import is_exporting


def convolved(
    operands: Operands, source: Source, weight: Tensor, geometry: Geometry
) -> tuple[Operands, Source]:
    """The norm's arguments. `operands.input` is the convolution's input, and `pre_bias` its bias."""
    input, bias = operands.input, operands.pre_bias
    if weight.dim() not in (3, 4, 5):
        raise RuntimeError(f"conv_weight should have 3, 4 or 5 dimensions, but has shape {weight.shape}")
    convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[weight.dim() - 3]
    dtype = product_dtype(input, weight, bias)
    # An exporter should see the stock operators. Comparing sizes would also constrain its batch.
    shape = None if dtype is None or is_exporting() else _output_shape(input, weight, geometry)
    if dtype is None or shape is None:  # PyTorch raises, or knows what to make of it
        return operands._replace(input=convolve(input, weight, bias, *geometry), pre_bias=None), source

    # What the norm would raise, before the convolution is computed.
    result = input.new_empty((), dtype=dtype).expand(shape)
    check_source(source)
    check_operands(operands._replace(input=result), source.running, source.training, bool(source.limits))
    if source.training and source.exchange is None:
        check_batch_size(result)
    convolution = Convolution(weight, geometry, shape, dtype)
    for produce in PRODUCERS:
        if (produced := produce(convolution, operands, source)) is not None:
            return produced
    return operands._replace(input=convolve(input, weight, None, *geometry)), source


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
