"""Finds the ReLU gates that rounding can open or close.

A pre-activation within rounding of zero changes the output by nothing and the gradient by a whole
element of dy. Both answers are right, so neither may count as an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GATES = {"relu", "relu_", "leaky_relu", "leaky_relu_"}
# 32 float32 roundings of the largest pre-activation.
_MARGIN = 2.0**-18


class Gates(TorchFunctionMode):
    """Watches the float64 run. With `flipped` set, its backward lets dy through each doubtful gate again."""

    def __init__(self) -> None:
        super().__init__()
        self.flipped = False
        self._seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_gate = getattr(func, "__name__", "") in _GATES and torch.is_grad_enabled()
        if not (is_gate and args and args[0].requires_grad):
            return func(*args, **(kwargs or {}))
        magnitude = args[0].detach().abs()
        doubtful = magnitude <= _MARGIN * magnitude.max()
        arriving: list[Tensor] = []
        args[0].register_hook(lambda grad: grad + arriving.pop() * doubtful if arriving else grad)
        output = func(*args, **(kwargs or {}))
        output.register_hook(lambda grad: arriving.append(grad) if self.flipped else None)
        self._seen.append((output, doubtful))
        return output

    def silence(self, grad: Tensor, exact: Tensor, *others: Tensor) -> None:
        """Zeroes `grad` at the doubtful gates of an output, and wherever the models' gates differ.

        That hides no fault: the outputs themselves are compared everywhere.
        """
        for index, (output, doubtful) in enumerate(self._seen):
            if output is exact:
                grad.masked_fill_(doubtful, 0)
                for other in others:
                    grad.masked_fill_((other > 0) != (exact > 0), 0)
                del self._seen[index]
                return

    def any_left(self) -> bool:
        """Whether doubtful gates lie inside the model, beyond the reach of `silence`."""
        left = any(doubtful.any() for _, doubtful in self._seen)
        self._seen.clear()
        return left
