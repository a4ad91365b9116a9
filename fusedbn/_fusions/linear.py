"""A Linear layer and a scale before a norm. To the kernels of conv1x1.py, a Linear is a 1x1 convolution."""

import torch
from torch import Tensor

from fusedbn._fusions import conv1x1
from fusedbn._fusions.product import product_dtype
from fusedbn._norm.source import Source
from fusedbn._ops.linear import linear, linear_product
from fusedbn._ops.operands import Operands


def multiplied(operands: Operands, source: Source, weight: Tensor) -> tuple[Operands, Source]:
    """The norm's arguments. `operands.input` is the Linear's input, `pre_bias` its bias, `pre_scale` the scale."""
    input, scale, bias = operands.input, operands.pre_scale, operands.pre_bias
    dtype = product_dtype(input, weight, bias)
    if dtype is None or not _folds(input, weight, scale, dtype):
        product = linear(input, weight, bias)
        product = product if scale is None else product * scale
        return operands._replace(input=product, pre_scale=None, pre_bias=None), source

    if scale is not None and scale.shape != weight.shape[:1]:
        operands = operands._replace(pre_scale=scale.reshape(-1).expand(weight.size(0)))
    promoted = dtype if scale is None else torch.promote_types(dtype, scale.dtype)
    if promoted == dtype and conv1x1.serves(operands, source, weight, dtype, input.size(0)):
        return conv1x1.with_projection(operands, weight, dtype), source
    product = linear_product(input, weight)
    product = product if promoted == dtype else product.to(promoted)  # as multiplying by the scale would
    return operands._replace(input=product), source


def _folds(input: Tensor, weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether the bias and the scale are constant within each of BatchNorm's channels."""
    if input.dim() != 2 or weight.dim() != 2 or input.size(1) != weight.size(1):
        return False
    return scale is None or (
        isinstance(scale, Tensor)
        and scale.dtype == weight.dtype
        and weight.dtype in (dtype, torch.float32)
        and 0 < scale.dim() <= 2
        and scale.numel() == scale.size(-1)
        and scale.size(-1) in (1, weight.size(0))
    )
