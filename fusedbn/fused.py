"""What the forward of a written ModelNew calls. See docs/kernelbench.md."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._assumptions import Assumptions
from fusedbn._fusions.affine import SCALES
from fusedbn._fusions.call import fused_batch_norm
from fusedbn._fusions.cat import joined, part
from fusedbn._fusions.catalogue import CONSUMERS
from fusedbn._fusions.deferred import input_of
from fusedbn._fusions.gate import gated, stored_after_all
from fusedbn._fusions.plane_mean import plane_mean
from fusedbn._fusions.product import product_dtype
from fusedbn._graph import layout
from fusedbn._live_layers import (
    ActivationSpelling,
    MovedConvolution,
    activation_of,
    norm_of,
    product_of,
    stock_product,
)
from fusedbn._plain_call import plain_call
from fusedbn._replay.calls import cuda_graph

__all__ = [
    "Assumptions",
    "batch_norm",
    "contiguous_gradient",
    "cuda_graph",
    "gated",
    "joined",
    "part",
    "plane_mean",
    "require",
]


def batch_norm(
    input: Any,
    norm: nn.Module | Mapping[str, Any],
    *,
    product: nn.Module | MovedConvolution | tuple[Any, ...] | None = None,
    before: Sequence[tuple[str, Any]] = (),
    after: Sequence[tuple[str, Any]] = (),
    residual: Any = None,
    activation: ActivationSpelling = None,
    first_activation: ActivationSpelling = None,
    **consumer: Any,
) -> Any:
    """`activation(after(norm(first_activation(before(product(input))))) + residual)`, with live layers.

    `consumer` says what else is done with the result: `max_pool`, `average_pool`, `centers`, `defer_for`
    or `twice`. The input may be a result that was deferred for a convolution.
    """
    if before or after:
        _check_steps(before, after)
    if not first_activation:
        result = plain_call(input, norm, product, before, after, residual, activation, consumer)
        if result is not None:
            return result
    if before or after:
        before, after = (_on_device(steps, input_of(input).device) for steps in (before, after))
    if consumer:
        consumer = {name: setting for name, setting in consumer.items() if setting or name not in CONSUMERS}
    product = product_of(product, input_of(input))
    if before or after or residual is not None:
        input, product = _in_stock_type(input, product, before, after, residual)
    arguments: Any = input, *norm_of(norm), product, before, after, residual
    return fused_batch_norm(*arguments, *map(activation_of, (activation, first_activation)), **consumer)


def _in_stock_type(input: Any, product: Any, before: Any, after: Any, residual: Any) -> tuple[Any, Any]:
    """The input and the product. A file is written for one type, and in another a step may promote.

    The product is then computed first, as it is where 16-bit parameters could not take in the steps before.
    """
    x = input_of(input)
    dtype = x.dtype if product is None else product_dtype(x, *product[:2]) or x.dtype
    if dtype.itemsize > 2:
        return input, product
    operands = [input_of(residual), *(operand for _, operand in (*before, *after))]
    types = [operand.dtype for operand in operands if isinstance(operand, Tensor) and operand.dim()]
    promoted = functools.reduce(torch.promote_types, types, dtype)
    if promoted == dtype and not (before and product):
        return input, product
    x = stored_after_all(input)
    return (x if product is None else stock_product(x, *product)).to(promoted), None


def _check_steps(before: Sequence[tuple[str, Any]], after: Sequence[tuple[str, Any]]) -> None:
    for name, operand in (*before, *after):
        if name not in ("add", "sub", "mul", "div"):
            raise ValueError(f"unknown step {name!r}; choose from add, sub, mul, div")
        if name == "div" and isinstance(operand, Tensor):
            raise TypeError("the step div takes a number, not a tensor")
    if len(before) > 1 and (scales := [name in SCALES for name, _ in before]) != sorted(scales):
        raise ValueError("in before, no shift may follow a scale")


def _on_device(steps: Sequence[tuple[str, Any]], device: torch.device) -> list[tuple[str, Any]]:
    """PyTorch's arithmetic takes a CPU tensor without dimensions beside a GPU's."""

    def moved(operand: Any) -> Any:
        is_scalar = isinstance(operand, Tensor) and operand.dim() == 0 and operand.is_cpu
        return operand.to(device) if is_scalar else operand

    return [(name, moved(operand)) for name, operand in steps]


def contiguous_gradient(value: Tensor | nn.Module) -> Any:
    """Stands for a contiguous tensor where it meets channels-last ones, and keeps its gradient contiguous.

    For a convolution layer, it does that for the weight. The result is called, or given as `product`.
    """
    return MovedConvolution(value) if isinstance(value, nn.Module) else layout.contiguous_gradient(value)


def require(condition: object, assumption: str) -> None:
    """Stands where the original forward would have gone another way."""
    if not condition:
        raise RuntimeError(f"forward was written for the case that {assumption}")
