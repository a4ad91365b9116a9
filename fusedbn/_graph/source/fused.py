"""`fusedbn.fused`: what the forward of a written ModelNew calls. See docs/kernelbench.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fusedbn._graph.call import fused_batch_norm
from fusedbn._graph.source.assumptions import Assumptions
from fusedbn._graph.source.layers import ActivationSpelling, activation_from, norm_from, product_from

__all__ = ["Assumptions", "batch_norm", "require"]


def batch_norm(
    input: Tensor,
    norm: nn.Module | Mapping[str, Any],
    *,
    product: nn.Module | tuple[Any, ...] | None = None,
    before: Sequence[tuple[str, Any]] = (),
    after: Sequence[tuple[str, Any]] = (),
    residual: Tensor | None = None,
    activation: ActivationSpelling = None,
    **more: Any,
) -> Any:
    """`activation(after(norm(before(product(input)))) + residual)`, with the layers as they are now."""
    for name, _ in (*before, *after):
        if name not in ("add", "sub", "mul", "div"):
            raise ValueError(f"unknown step {name!r}; choose from add, sub, mul, div")
    weight, bias, running, training, eps = norm_from(norm)
    return fused_batch_norm(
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
        **more,
    )


def require(condition: object, assumption: str) -> None:
    """Stands where the original forward would have gone another way."""
    if not condition:
        raise RuntimeError(f"forward was written for the case that {assumption}")
