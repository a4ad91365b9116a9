"""The layers as functions, their fusions with a product, and BatchNorm's backward and sums on their own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from fusedbn._batch_norm import running_state
from fusedbn._fusions.max_pool import Pooling, max_pooled
from fusedbn._fusions.producers import convolved, multiplied
from fusedbn._fusions.product import Geometry
from fusedbn._norm import Operands, Running, Source, normalize, normalize_as_one_node
from fusedbn._norm.backward_alone import batch_norm_backward, channel_dot, channel_sum, channel_sum_and_dot
from fusedbn._ops.activations import ActivationLike, parse_activation
from fusedbn._ops.linear import linear
from fusedbn._torch import BatchNormBase

__all__ = [
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_max_pool2d",
    "batch_renorm",
    "channel_dot",
    "channel_sum",
    "channel_sum_and_dot",
    "conv_batch_norm",
    "layer_arguments",
    "linear",
    "linear_batch_norm",
]


def _running(
    mean: Tensor | None, spread: Tensor | None, momentum: float | None, counter: Tensor | None, training: bool
) -> Running:
    if momentum is None and counter is None:
        raise TypeError("momentum must be a number: the cumulative average needs a layer's counter")
    return Running(mean, spread, counter, momentum) if training else Running(mean, spread, None, 0.0)


def _overridden(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Hands the call to a tensor subclass or a TorchFunctionMode, as PyTorch's functions do."""
    return handle_torch_function(function, (*args, *kwargs.values()), *args, **kwargs)


def layer_arguments(layer: BatchNormBase) -> dict[str, Any]:
    """The keywords with which a function here does what this BatchNorm layer does, in its present mode."""
    running, training = running_state(layer)
    momentum = 0.0 if running.momentum is None and running.counter is None else running.momentum
    buffers = {"running_mean": running.mean, "running_var": running.spread}
    settings = {"training": training, "momentum": momentum, "eps": layer.eps}
    parameters = {"weight": layer.weight, "bias": layer.bias}
    return {**buffers, **parameters, **settings, "num_batches_tracked": running.counter}


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(input, ...) + residual)`, with the arguments of PyTorch's function.

    In training, `num_batches_tracked` is advanced too. With it, `momentum=None` is the cumulative average.
    """
    tensors = (input, running_mean, running_var, weight, bias)
    if has_torch_function_variadic(*tensors, residual):
        fused = {"residual": residual, "activation": activation, "num_batches_tracked": num_batches_tracked}
        return _overridden(batch_norm, *tensors, training, momentum, eps, **fused)
    running = _running(running_mean, running_var, momentum, num_batches_tracked, training)
    operands = Operands(input, weight, bias, residual=residual, activation=parse_activation(activation))
    return normalize(operands, Source(running, training, eps))


def batch_norm_max_pool2d(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    activation: ActivationLike = None,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """`max_pool2d(activation(batch_norm(input, ...)), kernel_size, stride, padding, dilation, ceil_mode)`."""
    tensors = (input, running_mean, running_var, weight, bias)
    pooling = Pooling(kernel_size, stride, padding, dilation, ceil_mode)
    if has_torch_function_variadic(*tensors):
        fused = pooling._asdict() | {"activation": activation, "num_batches_tracked": num_batches_tracked}
        return _overridden(batch_norm_max_pool2d, *tensors, training, momentum, eps, **fused)
    running = _running(running_mean, running_var, momentum, num_batches_tracked, training)
    operands = Operands(input, weight, bias, activation=parse_activation(activation))
    return max_pooled(operands, Source(running, training, eps), pooling)


def batch_renorm(
    input: Tensor,
    running_mean: Tensor,
    running_std: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.01,
    eps: float = 1e-5,
    rmax: float = 3.0,
    dmax: float = 5.0,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
) -> Tensor:
    """`activation(batch_renorm(input, ...) + residual)`. `running_std` has eps inside it."""
    tensors = (input, running_mean, running_std, weight, bias)
    if has_torch_function_variadic(*tensors, residual):
        arguments = (*tensors, training, momentum, eps, rmax, dmax)
        return _overridden(batch_renorm, *arguments, residual=residual, activation=activation)
    running = _running(running_mean, running_std, momentum, None, training)
    operands = Operands(input, weight, bias, residual=residual, activation=parse_activation(activation))
    return normalize_as_one_node(operands, Source(running, training, eps, [rmax, dmax]))


def conv_batch_norm(
    input: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(conv(input, conv_weight, conv_bias, ...), ...) + residual)`.

    For 1 to 3 dimensions. The result of a 1x1 convolution of 16-bit, channels-last input is not stored.
    A depthwise one of channels-last or 1-D input takes the statistics as it stores its result.
    """
    geometry = Geometry(stride, padding, dilation, groups)
    tensors = (input, conv_weight, conv_bias, running_mean, running_var, weight, bias)
    if has_torch_function_variadic(*tensors, residual):
        fused = {"residual": residual, "activation": activation, "num_batches_tracked": num_batches_tracked}
        return _overridden(conv_batch_norm, *tensors, training, momentum, eps, **geometry._asdict(), **fused)
    running = _running(running_mean, running_var, momentum, num_batches_tracked, training)
    parsed = parse_activation(activation)
    operands = Operands(input, weight, bias, pre_bias=conv_bias, residual=residual, activation=parsed)
    return normalize(*convolved(operands, Source(running, training, eps), conv_weight, geometry))


def linear_batch_norm(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    activation: ActivationLike = None,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(linear(input, linear_weight, linear_bias) * scale, ...))`."""
    tensors = (input, linear_weight, linear_bias, running_mean, running_var, weight, bias)
    if has_torch_function_variadic(*tensors, scale):
        fused = {"scale": scale, "activation": activation, "num_batches_tracked": num_batches_tracked}
        return _overridden(linear_batch_norm, *tensors, training, momentum, eps, **fused)
    running = _running(running_mean, running_var, momentum, num_batches_tracked, training)
    operands = Operands(input, weight, bias, scale, linear_bias, activation=parse_activation(activation))
    return normalize(*multiplied(operands, Source(running, training, eps), linear_weight))
