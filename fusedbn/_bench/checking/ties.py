"""Keeps ties out of the verdict on a gradient.

A ReLU whose input is within rounding of zero may be open or shut. That changes the output by nothing, and
the gradient by a whole element of dy. So it is at every kink: a clamp, abs, the largest of a pooling window.
Both answers are right, so neither may count as an error.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedbn._bench.checking.compare import Comparison, Norms, norms_of, rounding_floor
from fusedbn._bench.checking.stepping import gradients_of, leaves_of, widened, without_cudnn
from fusedbn._bench.suites.case import Case, is_float

_GATES = {"relu", "relu_", "leaky_relu", "leaky_relu_"}
# 32 float32 roundings.
_MARGIN = 2.0**-18
# A nudge moves the output by this many times the reference's error, to reach the ties that rounding can.
_REACH = 16
_LARGEST_NUDGE = 2.0**-7


class _Gate(NamedTuple):
    output: Tensor
    is_open: Tensor
    doubtful: Tensor


class Gates(TorchFunctionMode):
    """Watches the ReLUs of a float64 run. Those in `pinned`, by their number, open as it says."""

    def __init__(self, pinned: Mapping[int, Tensor] | None = None) -> None:
        super().__init__()
        self._pinned = pinned
        self._count = 0
        self._seen: dict[int, _Gate] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_gate = getattr(func, "__name__", "") in _GATES and torch.is_grad_enabled()
        if not (is_gate and args and args[0].requires_grad and args[0].numel()):
            return func(*args, **(kwargs or {}))
        self._count += 1
        values = args[0].data
        if self._pinned is not None:
            if self._count in self._pinned:
                values.copy_(values.abs().where(self._pinned[self._count], -values.abs()))
            return func(*args, **(kwargs or {}))
        magnitude = values.abs()
        is_open, doubtful = values > 0, magnitude <= _MARGIN * magnitude.max()
        output = func(*args, **(kwargs or {}))
        self._seen[self._count] = _Gate(output, is_open, doubtful)
        return output

    def silence(
        self, grads: Sequence[Tensor], exact: Sequence[Tensor], *others: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Where an output comes from a ReLU: zeroes its dy at ties, and where the models' gates differ.

        That hides no fault, since the outputs themselves are compared everywhere. Returns these gates.
        """
        silenced = {}
        for number, gate in self._seen.items():
            for grad, output, *rivals in zip(grads, exact, *others, strict=True):
                if gate.output is output:
                    silenced[number] = gate.is_open
                    grad.masked_fill_(gate.doubtful, 0)
                    for rival in rivals:
                        grad.masked_fill_((rival > 0) != (output > 0), 0)
        self._seen.clear()
        return silenced


def allow_for_ties(comparison: Comparison, error: Tensor, jump: Tensor) -> None:
    """Ties excuse an error of their own size, but not one that is spread over far more elements."""
    rounding = replace(comparison, ties=Norms()).limit.rms
    wrong, reached = ((values.abs() > rounding).sum().item() for values in (error, 2 * jump))
    if wrong <= 2 * reached + error.numel() / 10:  # rounding alone takes some elements that far
        comparison.ties = comparison.ties.pooled(norms_of(jump))


class TieProbe:
    """Measures what the remaining ties can do to one step's gradients, whichever operators they are in.

    It nudges the float64 model's inputs and parameters by a little noise, once each way. A smooth gradient
    moves by equal and opposite amounts, which cancel. A tie falls to its other side in one run, and remains.
    """

    def __init__(
        self,
        case: Case,
        oracle: nn.Module,
        buffers: Mapping[str, Tensor],
        inputs: Sequence[Any],
        gates: Mapping[int, Tensor],
    ) -> None:
        """`buffers` are the oracle's from before the step. `gates` are the silenced ones, held still."""
        self.case = case
        self.oracle = oracle
        self.buffers = buffers
        self.inputs = inputs
        self.gates = gates

    def nudge_for(self, expected: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
        """Its relative size: some roundings of the type, or more if the reference is less exact than that."""
        dtype = self.case.dtype
        least = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 32)
        nudges = [least]
        with self._nudged(least, seed=0) as (outputs, _):
            for moved, rounded, true in zip(outputs, expected, exact, strict=True):
                if true.is_floating_point() and (shift := norms_of(moved.detach() - true).rms):
                    excess = norms_of(rounded - true).rms - rounding_floor(rounded.dtype) * norms_of(true).rms
                    nudges.append(min(least * _REACH * excess / shift, _LARGEST_NUDGE))
        return max(nudges)

    def jumps(
        self, nudge: float, seed: int, grads: Mapping[int, Tensor], truth: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """For each gradient in `truth`. `grads` holds dy by the output's index."""
        remainders = {name: -2 * gradient for name, gradient in truth.items()}
        for size in (nudge, -nudge):
            with self._nudged(size, seed) as (outputs, leaves):
                wide_grads = [grad.double() for grad in grads.values()]
                if any(outputs[index].shape != grad.shape for index, grad in grads.items()):
                    return {}  # the shape depends on the values
                found = gradients_of([outputs[index] for index in grads], leaves, wide_grads)
            for name in found.keys() & remainders.keys():
                remainders[name] += found.pop(name)
        return remainders

    @contextlib.contextmanager
    def _nudged(self, size: float, seed: int) -> Iterator[tuple[list[Tensor], dict[str, Tensor]]]:
        """The outputs and leaves of a nudged run. Afterwards the oracle is as it was."""
        generator = torch.Generator(self.case.device).manual_seed(seed)

        def noise(like: Tensor) -> Tensor:
            return like.new_empty(like.shape).normal_(generator=generator).mul_(size)

        state = self.oracle.state_dict()
        kept = {name: tensor.clone() for name, tensor in state.items()}
        for name, buffer in self.buffers.items():
            state[name].data.copy_(buffer)
        for parameter in filter(is_float, self.oracle.parameters()):
            parameter.data.mul_(noise(parameter).add_(1))
        inputs = widened(self.inputs)
        for x in filter(is_float, inputs):
            x.add_(noise(x).mul_(_scale_of_noise(x, abs(size)))).requires_grad_()
        with Gates(self.gates), without_cudnn():
            outputs = self.case.run(self.oracle, inputs)
        yield outputs, leaves_of(self.oracle, inputs, dict(self.oracle.named_parameters()))
        state = self.oracle.state_dict()
        for name, tensor in kept.items():
            state[name].data.copy_(tensor)


def _scale_of_noise(x: Tensor, nudge: float) -> Tensor:
    """Rounding grows with a value. Under a large mean, though, the noise must stay far below the spread."""
    finite = x.nan_to_num(0, 0, 0)
    spread = finite.std(correction=0)
    scale = finite.abs_().div_(4).add_(spread).clamp_(max=spread * max(1, _LARGEST_NUDGE / nudge))
    return scale.mul_(x != 0)  # an exact zero is no tie: rounding leaves it
