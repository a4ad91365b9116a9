"""What the operators share that take BatchNorm's statistics first, and apply them later.

They serve training alone. With fixed statistics there is no first step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.activations import comes_first
from fusedbn._ops.checks import check_eps, check_running_stats
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.differentiable_backward import differentiable_backward
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.normalize import dense_like, fake_gradients, layer_kernels, new_real
from fusedbn._ops.operands import Operands, Running, arguments_of
from fusedbn._ops.recomputation import compiler_may_recompute, step_then_move
from fusedbn._torch import is_transformed, suggest_memory_format
from fusedbn.extensions.loader import OPS

# `PlaneSum` in csrc/planes/arguments.h. The first is the gate itself.
PLANE_SUMS = 5
# The operands that these operators take: the input, the weight and bias, and a scale and shift before them.
TAKEN = Operands._fields.index("residual")


def can_measure(operands: Operands, training: bool) -> bool:
    others = operands[TAKEN:-1]
    return (
        training
        and all(other is None for other in others)
        and not comes_first(operands.activation)
        and kernels_serve(operands.input, layer_kernels)
    )


def planes_suit(input: Tensor) -> bool:
    """The limits of csrc/ops/planes.cpp, but for the memory format."""
    lanes = 16 // input.element_size()
    is_small = input.numel() // input.size(0) <= lanes * 2**30
    return input.dim() in (4, 5) and input.size(1) % lanes == 0 and is_small and plane_kernels()


def planes_serve(operands: Operands, training: bool) -> bool:
    input = operands.input
    return (
        can_measure(operands, training)
        and suggest_memory_format(input) != torch.contiguous_format
        and planes_suit(input)
    )


def measure(operands: Operands, running: Running, eps: float) -> Tensor:
    """Moves the buffers, and gives the statistics. The caller's backward must account for them."""
    check_eps(eps, True)
    if torch.is_grad_enabled() and any(buffer is not None and buffer.requires_grad for buffer in running[:2]):
        raise RuntimeError("normalisation is not differentiable with respect to running_mean or running_var")

    def step(buffers: Running) -> Tensor:
        with torch.no_grad():
            return OPS._measure.default(*arguments_of(operands), *buffers, eps)

    if is_compiling() and running.mean is not None and compiler_may_recompute():
        check_running_stats(operands.input, running.mean, running.spread, "running_var", True)
        return step_then_move(step, running, operands.input)
    return step(running)


def keep(ctx: Any, operands: Operands, eps: float, *others: Tensor) -> None:
    """PyTorch's operators keep neither bias, so a program may change one in place before backward."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(operands.input, operands.weight, operands.pre_scale, *others)
    ctx.bias, ctx.pre_bias, ctx.activation, ctx.eps = (
        operands.bias,
        operands.pre_bias,
        operands.activation,
        eps,
    )


def kept(ctx: Any) -> tuple[Operands, list[Tensor]]:
    input, weight, pre_scale, *others = ctx.saved_tensors
    return Operands(input, weight, ctx.bias, pre_scale, ctx.pre_bias, activation=ctx.activation), others


def wanted_by(ctx: Any) -> list[bool]:
    """A flag for each operand, where the function's first arguments are those that are taken."""
    return [*ctx.needs_input_grad[:TAKEN], *[False] * (len(Operands._fields) - 1 - TAKEN)]


def in_order(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """The wanted gradients, as the function's backward must return them."""
    found = iter(gradients)
    return tuple(next(found, None) if want else None for want in ctx.needs_input_grad)


def needs_more_than_kernels(*grads: Tensor | None) -> bool:
    """The kernels give plain first derivatives."""
    if torch.is_grad_enabled():
        return True
    return not is_compiling() and any(grad is not None and is_transformed(grad) for grad in grads)


def backward_by_aten(ctx: Any, operands: Operands, stats: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    """From the gradient of the normalised tensor, which forward did not store."""
    leading, wanted = arguments_of(operands), wanted_by(ctx)
    return in_order(ctx, differentiable_backward(*leading, grad, None, stats, None, True, ctx.eps, wanted))


def _fake_plane_values(tensors: list[Any], *_: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape[:2])


def _fake_gate_sums(tensors: list[Any], *_: Any) -> tuple[Tensor, Tensor]:
    input = tensors[0]
    return _fake_plane_values(tensors), new_real(input, input.size(0), PLANE_SUMS, input.size(1))


def _fake_max_pool(tensors: list[Any], *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    input, (size, for_backward) = tensors[0], rest[-2:]
    shape = (*input.shape[:2], *size)
    y = torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=torch.channels_last)
    return y, torch.empty_like(y), input.new_empty(y.numel() if for_backward else 0, dtype=torch.uint8)


def _fake_average_pool(tensors: list[Any], *rest: Any) -> Tensor:
    input, window = tensors[0], rest[-1]
    plane = [length // size for length, size in zip(input.shape[2:], window, strict=True)]
    return input.new_empty(input.size(0), *plane, input.size(1)).movedim(-1, 1)


plane_kernels = lazy_extension(
    "planes",
    fakes={
        "_plane_mean": _fake_plane_values,
        "_gate": lambda tensors, *_: dense_like(tensors[0]),
        "_average_pool": _fake_average_pool,
        "_gate_sums": _fake_gate_sums,
        "_gate_backward": fake_gradients,
        "_max_pool": _fake_max_pool,
        "_max_pool_backward": fake_gradients,
    },
)
