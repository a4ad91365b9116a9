"""A Linear layer, a scale and BatchNorm: on the pointwise kernels, or the product and then the layer."""

from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.linear import linear, linear_product
from fusedbn._ops.normalize import Finish, normalize
from fusedbn._ops.operands import Operands, Running
from fusedbn._ops.pointwise import pointwise_serves, with_projection
from fusedbn._ops.products import product_dtype


def normalize_linear(
    operands: Operands,
    weight: Tensor,
    running: Running,
    training: bool,
    eps: float,
    finish: Finish = normalize,
) -> Any:
    """`operands.input` is the Linear's input, `pre_bias` its bias, and `pre_scale` any factor after it."""
    input, scale, bias = operands.input, operands.pre_scale, operands.pre_bias
    dtype = product_dtype(input, weight, bias)
    if dtype is None or not _folds(input, weight, scale, dtype):
        product = linear(input, weight, bias)
        product = product if scale is None else product * scale
        return finish(operands._replace(input=product, pre_scale=None, pre_bias=None), running, training, eps)

    if scale is not None and scale.shape != weight.shape[:1]:
        operands = operands._replace(pre_scale=scale.reshape(-1).expand(weight.size(0)))
    promoted = dtype if scale is None else torch.promote_types(dtype, scale.dtype)
    if promoted == dtype and pointwise_serves(operands, weight, dtype, input.size(0), training):
        return finish(with_projection(operands, weight, dtype), running, training, eps)
    product = linear_product(input, weight)
    product = product if promoted == dtype else product.to(promoted)  # as multiplying by the scale would
    return finish(operands._replace(input=product), running, training, eps)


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
