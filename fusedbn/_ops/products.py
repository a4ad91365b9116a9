"""What a convolution and a Linear have in common, as the product before a BatchNorm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedbn._ops.checks import check_batch_size, check_eps, check_operands
from fusedbn._ops.operands import Operands, Running


def product_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The product's type. None if PyTorch may refuse these tensors, or the bias cannot be folded."""
    device = input.device
    types = [input.dtype, weight.dtype, weight.dtype if bias is None else bias.dtype]
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        lower = torch.get_autocast_dtype(device.type)
        if types[2] not in (lower, torch.float32, torch.float64):
            return None
        types = [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in types]
    suits = (
        types[0] == types[1] == types[2]
        and types[0].is_floating_point
        and weight.device == device
        and input.layout == weight.layout == torch.strided
        and (bias is None or (bias.device == device and bias.shape == weight.shape[:1]))
    )
    return types[0] if suits else None


def check_before_product(
    operands: Operands, shape: Sequence[int], dtype: torch.dtype, running: Running, training: bool, eps: float
) -> None:
    """Raises what BatchNorm would raise for a product of this shape and type, before that is computed."""
    stand_in = operands.input.new_empty((), dtype=dtype).expand(shape)
    check_eps(eps, training)
    check_operands(operands._replace(input=stand_in), running, training)
    if training:
        check_batch_size(stand_in)
