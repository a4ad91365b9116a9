"""Makes the second derivative of a traced `autograd.Function` an error, where it would silently be zero.

Dynamo traces the function's backward with gradients switched off, and that cannot be undone: the trace does
not show which parts the function itself had kept from autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def apply_first_order(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`apply` is Dynamo's operator. As with `once_differentiable`, `create_graph=True` alone is no error."""
    from_inputs = _refusing_zero(*args)
    result = apply(*args, **kwargs)
    outputs = _trained(*result) if isinstance(result, tuple | list) else _trained(result)
    node = outputs[0].grad_fn if outputs else None
    if node is None:
        return result
    creates_graph = False

    def before(_: Any) -> None:
        nonlocal creates_graph
        creates_graph = torch.is_grad_enabled()  # The traced backward leaves it changed.

    def after(gradients: tuple[Any, ...], incoming: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not creates_graph:
            return None
        with torch.enable_grad():
            zero = from_inputs + _refusing_zero(*incoming)
            return tuple(None if gradient is None else gradient + zero for gradient in gradients)

    node.register_prehook(before)
    node.register_hook(after)
    return result


def _trained(*values: Any) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def _refusing_zero(*values: Any) -> Tensor | int:
    """A zero that depends on these tensors, and raises if it is differentiated. It keeps none of them."""
    sources = _trained(*values)
    return _Refusal.apply(*sources) if sources and torch.is_grad_enabled() else 0


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*sources: Tensor) -> Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func asks for it."""

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "torch.compile cannot differentiate an autograd.Function or a gradient hook twice. Call it from "
            "a function that is decorated with torch.compiler.disable."
        )
