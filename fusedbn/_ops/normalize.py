"""The operator behind every layer: BatchNorm or Batch Renormalization, with what is fused around it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedbn._ops.activations import add_and_activate
from fusedbn._ops.checks import (
    check_batch_size,
    check_eps,
    check_operands,
    check_renorm,
    check_running_stats,
    real_type,
)
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.differentiable_backward import differentiable_backward
from fusedbn._ops.dispatch import is_foreign, kernels_serve, lazy_extension
from fusedbn._ops.ensembles import as_one_layer
from fusedbn._ops.on_cpu import cpu_serves, normalize_on_cpu
from fusedbn._ops.operands import STATS_ROWS, Operands, Running, arguments_of, operands_from, saves_mask
from fusedbn._ops.recomputation import compiler_may_recompute, renorm_step, step_then_move
from fusedbn._ops.wide_math import (
    after_first_activation,
    along_channels,
    finish_output,
    move_running_stats,
    per_channel,
    renorm_corrections,
    standardize,
    standardize_with,
    widen,
)
from fusedbn._torch import functorch_is_active, is_exporting, outside_compile, suggest_memory_format
from fusedbn.extensions.loader import OPS

# `normalize`, or a function that does more in its place.
Finish = Callable[[Operands, Running, bool, float], Any]


def normalize(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float] = ()
) -> Tensor:
    """BatchNorm, or with `limits` (rmax, dmax, then the steps of any schedule) Renorm."""
    check_eps(eps, training)
    if limits:
        check_renorm(running, limits)
    if functorch_is_active() and not is_compiling() and operands.input.numel() != 0:
        check_operands(operands, running, training, renorm=bool(limits))
        operands = after_first_activation(operands)
        run = functools.partial(normalize, training=training, eps=eps, limits=limits)
        output = as_one_layer(run, operands, running, training)
        if output is not None:
            return output
    if training and limits and operands.input.numel() != 0 and not is_exporting():
        if is_compiling():  # there the step is given copies, which would hide a bad buffer
            check_operands(operands, running, training, renorm=True)
        return renorm_step(lambda moved: _serve(operands, moved, True, eps, limits), running, operands.input)
    return _serve(operands, running, training, eps, limits)


def normalize_twice(
    operands: Operands, running: Running, training: bool, eps: float
) -> tuple[Tensor, Tensor]:
    """The result under two names, whose gradients the kernels add. Neither may be changed in place."""
    if not kernels_serve(operands.input, layer_kernels) or (is_compiling() and compiler_may_recompute()):
        output = normalize(operands, running, training, eps)
        return output, output
    check_eps(eps, training)
    return OPS._normalize_twice.default(*arguments_of(operands), *running, training, eps, ())


def _serve(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float]
) -> Tensor:
    input = operands.input
    if kernels_serve(input, layer_kernels):
        return normalize_on_kernels(operands, running, training, eps, limits)
    operands = after_first_activation(operands)
    if operands.residual_stats is not None:
        raise RuntimeError("only the kernels can add a deferred result, and they do not serve this input")
    cumulative = running.momentum is None and running.counter is not None
    if not limits and (is_foreign(input) or (is_exporting() and not cumulative)):
        return _normalize_with_stock_operator(operands, running, training, eps)
    return _normalize_portably(operands, running, training, eps, limits)


def normalize_on_kernels(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float] = ()
) -> Tensor:
    """The operator, once its extensions are loaded, in the form that suits any compiler that traces it."""
    if not is_compiling():
        return _call_operator(operands, running, training, eps, limits)
    # A graph cannot hand the value of a tensor, or of a NumPy number, to the operator.
    call = _call_operator if _are_numbers(eps, *limits) else _call_operator_outside_graph
    moves = training and running.mean is not None and not limits
    if moves and (compiler_may_recompute() or not _are_numbers(running.momentum)):
        if operands.projection is None:  # a convolution has checked them against its output
            check_running_stats(operands.input, running.mean, running.spread, "running_var", training)
        return step_then_move(lambda own: call(operands, own, True, eps, ()), running, operands.input)
    if running.mean is None or not training:
        running = running._replace(momentum=0.0)
    return call(operands, running, training, eps, limits)


def _are_numbers(*settings: object) -> bool:
    return all(setting is None or isinstance(setting, (int, float)) for setting in settings)


def _call_operator(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float]
) -> Tensor:
    return OPS.normalize.default(*arguments_of(operands), *running, training, eps, limits)


_call_operator_outside_graph = outside_compile(_call_operator)


def _normalize_with_stock_operator(
    operands: Operands, running: Running, training: bool, eps: float
) -> Tensor:
    """Runtimes, quantisers and tensor subclasses know PyTorch's operator."""
    x, momentum = operands.input, 0.0 if running.momentum is None else running.momentum
    if operands.pre_bias is not None:
        x = x + along_channels(operands.pre_bias, x).to(x.dtype)
    if operands.pre_scale is not None:
        x = x * along_channels(operands.pre_scale, x)
    if running.counter is not None:
        running.counter.add_(1)
        momentum = 1 / float(running.counter) if running.momentum is None else momentum
    state = running.mean, running.spread, operands.weight, operands.bias
    output = F.batch_norm(x, *state, training, momentum, eps)
    return add_and_activate(output, operands.residual, operands.activation)


def _normalize_portably(
    operands: Operands, running: Running, training: bool, eps: float, limits: Sequence[float]
) -> Tensor:
    input, renorm = operands.input, len(limits) > 0
    if input.dim() == 1 and input.numel() == 0:  # PyTorch lets this through, with no channels to check
        return input.clone()
    check_operands(operands, running, training, renorm)
    if training:
        check_batch_size(input)
        if running.counter is not None:
            running.counter.add_(1)
    if cpu_serves(operands, training):
        return normalize_on_cpu(operands, running, training, eps, limits)
    if not training:
        assert running.mean is not None and running.spread is not None
        spread = widen(running.spread, input)
        invstd = spread.reciprocal() if renorm else (spread + eps).rsqrt()
        return finish_output(standardize_with(operands, running.mean, invstd), operands)
    if input.numel() == 0:
        ones = input.new_ones(input.size(1))
        return finish_output(standardize_with(operands, ones, ones), operands)
    z, mean, variance = standardize(operands, eps)
    if renorm:
        std = (variance + eps).sqrt()
        r, d = renorm_corrections(running, mean, std, limits)
        z = z * per_channel(r, input) + per_channel(d, input)
        move_running_stats(running, mean, std)
    else:
        count = input.numel() // input.size(1)
        move_running_stats(running, mean, variance * count / (count - 1))
    return finish_output(z, operands)


def dense_like(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=suggest_memory_format(input))


def new_real(input: Tensor, *shape: int) -> Tensor:
    return input.new_empty(shape, dtype=real_type(input))


def new_channel_gradient(operands: Operands, name: str, channels: int) -> Tensor:
    like = getattr(operands, "weight" if name == "bias" else name)  # the bias is not always kept
    return new_real(operands.input, channels) if like is None else like.new_empty(like.shape)


def _mask_bytes(input: Tensor) -> int:
    lanes = 16 // input.element_size()
    planar = input.dim() > 2 and suggest_memory_format(input) == torch.contiguous_format
    return input.numel() // lanes + (2 * input.size(0) * input.size(1) if planar else 1)


def _fake_forward(
    tensors: list[Tensor | None], activation: int, parameter: float, for_backward: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    operands = operands_from(tensors, activation, parameter)
    input = operands.input
    masked = for_backward and saves_mask(operands)
    stats = new_real(input, len(STATS_ROWS) if for_backward else 0, input.size(1))
    return dense_like(input), stats, input.new_empty(_mask_bytes(input) if masked else 0, dtype=torch.uint8)


def fake_gradients(
    tensors: list[Tensor | None], activation: int, parameter: float, *rest: Any
) -> list[Tensor]:
    operands, wanted = operands_from(tensors, activation, parameter), rest[-1]
    input = operands.input

    def gradient_of(name: str) -> Tensor:
        if name in ("input", "residual"):
            return dense_like(input)
        return new_channel_gradient(operands, name, input.size(1))

    return [gradient_of(name) for name, want in zip(Operands._fields, wanted, strict=False) if want]


layer_kernels = lazy_extension(
    "batch_norm",
    fakes={
        "_measure": lambda tensors, *_: new_real(tensors[0], len(STATS_ROWS), tensors[0].size(1)),
        "_train": _fake_forward,
        "_evaluate": _fake_forward,
        "_backward": fake_gradients,
    },
    in_python={"_differentiable_backward": differentiable_backward},
)
