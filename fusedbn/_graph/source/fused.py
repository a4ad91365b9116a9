"""`fusedbn.fused`: what the forward of a written ModelNew calls. See docs/kernelbench.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fusedbn._graph import call
from fusedbn._graph.source.assumptions import Assumptions
from fusedbn._graph.source.layers import (
    ActivationSpelling,
    MovedConvolution,
    activation_from,
    norm_from,
    product_from,
)

__all__ = ["Assumptions", "batch_norm", "contiguous_gradient", "gated", "plane_mean", "require"]


def batch_norm(
    input: Tensor,
    norm: nn.Module | Mapping[str, Any],
    *,
    product: nn.Module | MovedConvolution | tuple[Any, ...] | None = None,
    before: Sequence[tuple[str, Any]] = (),
    after: Sequence[tuple[str, Any]] = (),
    residual: Any = None,
    activation: ActivationSpelling = None,
    first_activation: ActivationSpelling = None,
    max_pool: tuple[Any, ...] | None = None,
    average_pool: tuple[int, ...] | None = None,
    centers: bool = False,
    defer_for: str | None = None,
    twice: bool = False,
) -> Any:
    """`activation(after(norm(first_activation(before(product(input))))) + residual)`, with live layers.

    The last five arguments are the endings of `call.fused_batch_norm`.
    """
    if before or after:
        _check_steps(before, after)
    endings: dict[str, Any] = {}
    if max_pool or average_pool or centers or defer_for or twice:
        endings = {
            "max_pool": max_pool,
            "average_pool": average_pool,
            "centers": centers,
            "defer_for": defer_for,
            "twice": twice,
        }
        _check_endings(endings)
    weight, bias, running, training, eps = norm_from(norm)
    return call.fused_batch_norm(
        input=input,
        weight=weight,
        bias=bias,
        running=running,
        training=training,
        eps=eps,
        product=product_from(product, input),
        before=before,
        after=after,
        residual=residual,
        activation=activation_from(activation),
        first_activation=activation_from(first_activation),
        **endings,
    )


def _check_steps(before: Sequence[tuple[str, Any]], after: Sequence[tuple[str, Any]]) -> None:
    for name, operand in (*before, *after):
        if name not in ("add", "sub", "mul", "div"):
            raise ValueError(f"unknown step {name!r}; choose from add, sub, mul, div")
        if name == "div" and isinstance(operand, Tensor):
            raise TypeError("the step div takes a number, not a tensor")
    scales = [name in ("mul", "div") for name, _ in before]
    if scales != sorted(scales):
        raise ValueError("in before, no shift may follow a scale")


def _check_endings(endings: Mapping[str, Any]) -> None:
    chosen = sorted(name for name, value in endings.items() if value)
    if len(chosen) > 1 and chosen != ["max_pool", "twice"]:
        raise ValueError(f"{' and '.join(chosen)} exclude each other")
    if endings.get("defer_for") not in (None, "residual", "gate", "mean"):
        raise ValueError(f"defer_for must be residual, gate or mean, not {endings['defer_for']!r}")


def plane_mean(deferred: Any, rank: int, channels_last: bool) -> Tensor:
    """The mean over each plane of what `batch_norm(..., defer_for="mean")` stands for."""
    return call.plane_mean(deferred, rank, channels_last)


def gated(deferred: Any, gate: Tensor, residual: Tensor | None = None) -> Tensor:
    """`deferred * gate + residual`, for what `batch_norm` gives with `defer_for` "mean" or "gate"."""
    return call.gated(deferred, gate, residual)


def contiguous_gradient(value: Tensor | nn.Module) -> Any:
    """Stands for a contiguous tensor where it meets channels-last ones, and keeps its gradient contiguous.

    For a convolution layer, it does that for the weight. The result is called, or given as `product`.
    """
    return call.contiguous_gradient(value) if isinstance(value, Tensor) else MovedConvolution(value)


def require(condition: object, assumption: str) -> None:
    """Stands where the original forward would have gone another way."""
    if not condition:
        raise RuntimeError(f"forward was written for the case that {assumption}")
