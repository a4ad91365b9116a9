"""The functions that the backend puts into a graph. The first takes a site's place."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fusedbn._ops.activations import NO_ACTIVATION, Activation, put_first
from fusedbn._ops.averages import normalize_and_average, normalize_and_center
from fusedbn._ops.checks import real_type
from fusedbn._ops.compiling import as_compiling
from fusedbn._ops.conv_batch_norm import Geometry, normalize_convolution, normalize_transposed_convolution
from fusedbn._ops.deferred import Deferred, apply_gate, defer, normalize_for_inductor
from fusedbn._ops.linear_batch_norm import normalize_linear
from fusedbn._ops.max_pool import Pooling, normalize_and_pool
from fusedbn._ops.normalize import Finish, normalize, normalize_twice
from fusedbn._ops.operands import Operands, Running
from fusedbn._ops.recomputation import step_then_move
from fusedbn._torch import suggest_memory_format

# An operation's name, and its number or per-channel tensor.
Steps = Sequence[tuple[str, Any]]


@fx.node.has_side_effect
def fused_batch_norm(
    *,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Any, ...],
    training: bool,
    eps: float,
    product: tuple[Any, ...] | None,
    before: Steps,
    after: Steps,
    residual: Tensor | Deferred | None,
    activation: Activation,
    first_activation: Activation = NO_ACTIVATION,
    max_pool: tuple[Any, ...] | None = None,
    average_pool: tuple[int, ...] | None = None,
    centers: bool = False,
    defer_for: str | None = None,
    for_inductor: bool = False,
    twice: bool = False,
    traced: bool = False,
    recomputed: bool = False,
) -> Any:
    """`activation(after(norm(first_activation(before(product(input))))) + residual)`, then any one ending.

    `product` is a weight, a bias, and a convolution's settings or nothing. `traced` says that the graph goes
    on to Inductor, and `recomputed` that this part of it is checkpointed.

    `centers` subtracts each plane's mean. With `defer_for` the result is a `Deferred`, and with `twice` a
    pair of names for it. `for_inductor` leaves the last pass to Inductor.
    """
    if first_activation != NO_ACTIVATION:
        scales = any(name in ("mul", "div") for name, _ in before)
        ends = max_pool or average_pool or centers or defer_for
        others = activation != NO_ACTIVATION or residual is not None or ends
        if (first := put_first(first_activation)) is None or scales or others:
            raise ValueError(
                "first_activation must be ReLU, LeakyReLU, SiLU, exact GELU or Mish, with no scale before "
                "it, and no residual, activation or pooling after the norm"
            )
        activation = first
    pre_scale, pre_bias = None, None if product is None else product[1]
    if before or after:
        filled = functools.partial(input.new_full, (_channels(input, product),), dtype=real_type(input))
        if product is None and _only_steps_are_trained(after, before, input, weight, bias):
            input = input.clone()  # PyTorch would keep the norm's result, and its input may be changed.
        weight, bias = _fold(after, weight, bias, filled)
        pre_scale, pre_bias = _fold_before(before, pre_bias, filled)
    if product is not None and not traced and _is_always_stored(input, product):
        # Choosing a route, and checking ahead of the product, would take the host longer than a small layer.
        convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[input.dim() - 3]
        input, product = convolve(input, product[0], None, *product[2]), None
    stats = None
    if isinstance(residual, Deferred):
        residual.require_use("residual")
        stats, residual = residual.stats, residual.value
    operands = Operands(
        input, weight, bias, pre_scale, pre_bias, residual, residual_stats=stats, activation=activation
    )
    finish: Finish = normalize_twice if twice else normalize
    if max_pool is not None:
        finish = functools.partial(normalize_and_pool, pooling=Pooling(*max_pool), twice=twice)
    elif average_pool is not None:
        finish = functools.partial(normalize_and_average, window=average_pool)
    elif defer_for is not None:
        finish = functools.partial(defer, use=defer_for)
    elif centers or for_inductor:
        finish = normalize_and_center if centers else normalize_for_inductor
    buffers = Running(*running) if training else Running(running[0], running[1], None, 0.0)

    def step(buffers: Running) -> Any:
        if product is None:
            return finish(operands, buffers, training, eps)
        if _is_transposed(product):
            return normalize_transposed_convolution(
                operands, product[0], product[2], buffers, training, eps, finish
            )
        if product[2]:
            return normalize_convolution(
                operands, product[0], Geometry(*product[2]), buffers, training, eps, finish
            )
        return normalize_linear(operands, product[0], buffers, training, eps, finish)

    if not traced:
        return step(buffers)
    with as_compiling():
        moves_apart = recomputed and training and buffers.mean is not None
        output = step_then_move(step, buffers, input) if moves_apart else step(buffers)
    if defer_for is None:
        for name in output if twice else [output]:
            _ask_for_format(name)
    return output


def plane_mean(deferred: Deferred, rank: int, channels_last: bool) -> Tensor:
    """The mean that was taken with the statistics, as a tensor of this rank."""
    deferred.require_use("mean")
    assert deferred.mean is not None
    (batch, channels), planes = deferred.mean.shape, [1] * (rank - 2)
    # A copy, since PyTorch's mean is no view, and a view refuses `detach_`.
    if channels_last:
        return deferred.mean.view(batch, *planes, channels).movedim(-1, 1).clone()
    return deferred.mean.view(batch, channels, *planes).clone()


def gated(deferred: Deferred, gate: Tensor, residual: Tensor | None = None, traced: bool = False) -> Tensor:
    """`deferred * gate + residual`."""
    output = apply_gate(deferred, gate, residual)
    if traced:
        _ask_for_format(output)
    return output


def contiguous_gradient(tensor: Tensor) -> Tensor:
    """The same values, whose gradient will be contiguous, unless the tensor is channels-last itself.

    The backward of `view_as` must flatten the gradient, and that copies a channels-last one.
    """
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    if tensor.is_contiguous():
        return tensor.flatten().view_as(tensor)
    # A slice of the channels flattens without a copy only within each sample.
    is_planar = suggest_memory_format(tensor) == torch.contiguous_format
    return tensor.flatten(1).view_as(tensor) if is_planar else tensor


def _ask_for_format(output: Tensor) -> None:
    """Inductor then writes the gradient as the kernel reads it, and saves the kernel a copy."""
    if output.requires_grad:
        memory_format = suggest_memory_format(output)
        output.register_hook(
            lambda grad: None if grad is None else grad.contiguous(memory_format=memory_format)
        )


def _only_steps_are_trained(after: Steps, before: Steps, *others: Tensor | None) -> bool:
    def any_trained(values: Iterable[Any]) -> bool:
        return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)

    return not before and any_trained(operand for _, operand in after) and not any_trained(others)


def _is_always_stored(input: Tensor, product: tuple[Any, ...]) -> bool:
    """Whether it is a convolution that no kernel here could take: no stem, and of wide types or not 1x1."""
    weight, bias, settings = product
    if len(settings) != len(Geometry._fields) or input.size(1) < 16:
        return False
    device = "cuda" if input.is_cuda else input.device.type
    if input.element_size() > 2 and (input.is_meta or not torch.is_autocast_enabled(device)):
        return True
    return bias is None and weight.numel() != weight.size(0) * input.size(1)


def _is_transposed(product: tuple[Any, ...]) -> bool:
    """Only then is there an output padding among the settings."""
    return len(product[2]) > len(Geometry._fields)


def _channels(input: Tensor, product: tuple[Any, ...] | None) -> int:
    if product is None:
        return input.size(1)
    weight, _, settings = product
    groups = settings[3] if settings else 1
    return weight.size(1) * groups if _is_transposed(product) else weight.size(0)


def _fold(
    steps: Steps, scale: Tensor | None, shift: Tensor | None, filled: Callable[[float], Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """The coefficients of `x * scale + shift` followed by the steps, in the statistics' type."""
    if torch.is_grad_enabled() and any(name == "mul" and isinstance(by, Tensor) for name, by in steps):
        # The products keep their factors for backward, and PyTorch's layer would not have kept these.
        scale, shift = (None if given is None else given.clone() for given in (scale, shift))
    for name, operand in steps:
        if isinstance(operand, Tensor):
            vector = filled(0.0)
            operand = vector + operand.reshape(-1).to(vector.dtype)
        else:
            operand = filled(1 / operand if name == "div" else operand)
        if name in ("mul", "div"):
            scale = operand if scale is None else scale * operand
            shift = None if shift is None else shift * operand
        else:
            operand = operand if name == "add" else -operand
            shift = operand if shift is None else shift + operand
    # The bias's gradient has the weight's type.
    if steps and scale is not None and shift is not None:
        scale = scale.to(torch.promote_types(scale.dtype, shift.dtype))
    return scale, shift


def _fold_before(
    steps: Steps, shift: Tensor | None, filled: Callable[[float], Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """The coefficients of `(x + shift) * scale`. No shift comes after a scale."""
    scale, _ = _fold([step for step in steps if step[0] in ("mul", "div")], None, None, filled)
    return scale, _fold([step for step in steps if step[0] in ("add", "sub")], None, shift, filled)[1]
