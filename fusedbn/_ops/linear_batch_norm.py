"""A Linear layer, a scale and BatchNorm: the product, then one kernel for all the rest."""

import torch
from torch import Tensor

from fusedbn._ops.linear import linear
from fusedbn._ops.normalize import normalize
from fusedbn._ops.operands import Operands, Running


def normalize_linear(
    operands: Operands, linear_weight: Tensor, running: Running, training: bool, eps: float
) -> Tensor:
    """`operands.input` is the Linear's input, `pre_bias` its bias, and `pre_scale` any factor after it."""
    input, scale, linear_bias = operands.input, operands.pre_scale, operands.pre_bias
    if not _is_per_channel(input, linear_weight, linear_bias, scale):
        product = linear(input, linear_weight, linear_bias)
        product, scale, linear_bias = product if scale is None else product * scale, None, None
    else:
        product = linear(input, linear_weight)
        if scale is not None and scale.shape != linear_weight.shape[:1]:
            scale = scale.reshape(-1).expand(linear_weight.size(0))
        if scale is not None and scale.dtype != product.dtype:  # under autocast, multiplying promotes it
            product = product.to(torch.promote_types(product.dtype, scale.dtype))
    operands = operands._replace(input=product, pre_scale=scale, pre_bias=linear_bias)
    return normalize(operands, running, training, eps)


def _is_per_channel(input: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> bool:
    """Whether the bias and the scale are constant within each channel, and so fold into BatchNorm."""
    if input.dim() != 2 or weight.dim() != 2:
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != weight.dtype):
        return False
    return scale is None or (
        isinstance(scale, Tensor)
        and scale.dtype == weight.dtype
        and 0 < scale.dim() <= 2
        and scale.numel() == scale.size(-1)
        and scale.size(-1) in (1, weight.size(0))
    )
