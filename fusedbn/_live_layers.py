"""Reads layers, as they are at the time of a call, into the arguments of the fused call."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._batch_norm import running_state
from fusedbn._graph.layout import contiguous_gradient
from fusedbn._norm import layer_kernels
from fusedbn._ops import activations
from fusedbn._ops.activations import NO_ACTIVATION, SATURATING, Activation, parse_activation, rectified
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._torch import BUFFER_TABLE, PARAMETER_TABLE
from fusedbn.extensions.loader import OPS

# A name, or a name with its slope or alpha.
ActivationSpelling = str | tuple[str, float] | None

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
NORM_FIELDS = ("weight", "bias", "running", "training", "eps")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
PRODUCTS = (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)
_FUNCTION_NAMES = {
    (is_transposed, rank + 2): f"conv{'_transpose' * is_transposed}{rank}d"
    for is_transposed in (False, True)
    for rank in (1, 2, 3)
}

_SINGLE = {name: parse_activation(name) for name in activations.ACTIVATION_MODULES.values()}
_SINGLE |= {"gelu_tanh": parse_activation(nn.GELU("tanh")), **SATURATING}
ACTIVATIONS: dict[str | None, Activation] = dict([(None, NO_ACTIVATION), *_SINGLE.items()])
ACTIVATIONS |= {f"{key} + relu": two for key, one in _SINGLE.items() if (two := rectified(one) or one) != one}

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_read_buffers = operator.itemgetter(*_BUFFERS)


def _parameters(layer: Any) -> tuple[Any, Any]:
    """As attributes they take a microsecond each. DataParallel's copies have them only so."""
    table = vars(layer).get(PARAMETER_TABLE, ())
    has_both = "weight" in table and "bias" in table
    return (table["weight"], table["bias"]) if has_both else (layer.weight, layer.bias)


def norm_of(norm: Any) -> tuple[Any, ...]:
    """The values of `NORM_FIELDS`, from a layer or from what `functional.layer_arguments` gives."""
    if type(norm) in NORMS:
        buffers = vars(norm).get(BUFFER_TABLE, ())
        if norm.training and norm.track_running_stats and len(buffers) == len(_BUFFERS):
            return *_parameters(norm), (*_read_buffers(buffers), norm.momentum), True, norm.eps
        return *_parameters(norm), *running_state(norm), norm.eps
    if not isinstance(norm, Mapping):
        raise TypeError(f"norm must be PyTorch's BatchNorm1d, 2d or 3d, not {type(norm).__name__}")
    running = *_read_buffers(norm), norm["momentum"]
    return norm["weight"], norm["bias"], running, norm["training"], norm["eps"]


class MovedConvolution:
    """A convolution layer that is given channels-last input, and whose weight's gradient stays contiguous."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias, settings = product_of(self.layer, input)  # type: ignore[misc]
        if not (weight.is_contiguous() and operators_serve(input)):
            return stock_product(input, contiguous_gradient(weight), bias, settings)
        output = stock_product(input, weight, bias, settings)
        OPS._restore_weight_gradient.default(output)
        return output


def operators_serve(input: Any) -> bool:
    """Whether the layer's operators can be called, and no compiler or subclass sees that."""
    return type(input) is Tensor and not torch.compiler.is_compiling() and kernels_serve(input, layer_kernels)


def stock_product(input: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    """By PyTorch, from what `product_of` gives. Only a transposed convolution has a fifth setting."""
    if not settings:
        return nn.functional.linear(input, weight, bias)
    return getattr(torch, _FUNCTION_NAMES[len(settings) > 4, weight.dim()])(input, weight, bias, *settings)


def product_of(product: Any, input: Tensor) -> tuple[Any, ...] | None:
    if product is None:
        return None
    if is_moved := type(product) is MovedConvolution:
        product = product.layer
    kind = type(product)
    if kind is not tuple and kind not in PRODUCTS:
        raise TypeError(f"product must be PyTorch's Linear or one of its convolutions, not {kind.__name__}")
    weight, bias = product[:2] if kind is tuple else _parameters(product)
    if input.dim() != weight.dim():  # The norm's channels would not be the product's.
        raise ValueError(f"this fused product needs {weight.dim()}-D input, not shape {input.shape}")
    weight = contiguous_gradient(weight) if is_moved else weight
    if kind is tuple:
        return weight, *product[1:]
    if kind is nn.Linear:
        return weight, bias, ()
    if product.padding_mode != "zeros":
        raise ValueError(f"a fused {kind.__name__} pads with zeros, not in the mode {product.padding_mode!r}")
    stride, padding, dilation, groups = product.stride, product.padding, product.dilation, product.groups
    if kind in _TRANSPOSED:
        return weight, bias, (stride, padding, product.output_padding, groups, dilation)
    return weight, bias, (stride, padding, dilation, groups)


def activation_of(spelling: ActivationSpelling) -> Activation:
    if spelling in ACTIVATIONS:
        return ACTIVATIONS[spelling]  # type: ignore[index]
    name, parameter = spelling if isinstance(spelling, tuple) else (spelling, 0.0)
    if name not in ACTIVATIONS:
        known = ", ".join(filter(None, ACTIVATIONS))
        raise ValueError(f"unknown activation {name!r}; choose from {known}")
    return ACTIVATIONS[name][0], float(parameter)


def spelling_of(activation: Activation) -> ActivationSpelling:
    exact = [name for name, known in ACTIVATIONS.items() if known == activation]
    of_its_kind = (name for name, known in ACTIVATIONS.items() if name and known[0] == activation[0])
    return exact[0] if exact else (next(of_its_kind), activation[1])
