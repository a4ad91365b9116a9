"""The shortest way from live layers to the layer's operator. Deep networks at small batches wait for it."""

from typing import Any

import torch
from torch import Tensor

from fusedbn._fusions.producers import is_always_stored
from fusedbn._live_layers import ACTIVATIONS, NORMS, norm_of, product_of, stock_product
from fusedbn._norm import layer_kernels
from fusedbn._ops.dispatch import kernels_serve
from fusedbn.extensions.loader import OPS


def plain_call(
    input: Any, norm: Any, product: Any, residual: Any, activation: Any, twice: bool = False
) -> Any:
    """`fused.batch_norm` with only these arguments. None, before any work, where it needs the general call.

    It checks nothing, since PyTorch's convolution and the operator do.
    """
    if (
        type(input) is not Tensor
        or type(norm) not in NORMS
        or activation not in ACTIVATIONS
        or not (residual is None or (type(residual) is Tensor and residual.dtype == input.dtype))
        or torch.compiler.is_compiling()
        or not kernels_serve(input, layer_kernels)
    ):
        return None
    weight, bias, running, training, eps = norm_of(norm)
    if not training:
        running = *running[:2], None, 0.0
    if eps <= 0:
        return None
    pre_bias = None
    if product is not None:
        if residual is not None and torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
            return None  # The sum may have another type than the product.
        found: Any = product_of(product, input)
        kernel, pre_bias, settings = found
        if not is_always_stored(input, found):
            return None
        input = stock_product(input, kernel, None, settings)
    operator = OPS._normalize_twice.default if twice else OPS.normalize.default
    operands = [input, weight, bias, None, pre_bias, residual, None, None]
    return operator(operands, *ACTIVATIONS[activation], *running, training, eps, ())
