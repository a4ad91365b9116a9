"""The call that takes a site's place: any producer, the norm, and one consumer."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, fx
from torch.nn import functional as F

from fusedbn._fusions import cat
from fusedbn._fusions.affine import SCALES, Arithmetic, fold_after, fold_before
from fusedbn._fusions.catalogue import CONSUMERS
from fusedbn._fusions.conv1x1 import takes_as_it_is
from fusedbn._fusions.deferred import Deferred
from fusedbn._fusions.gate import stored_after_all
from fusedbn._fusions.producers import convolved, convolved_after, is_always_stored, multiplied
from fusedbn._fusions.product import Geometry, Produced
from fusedbn._norm import Operands, Running, Source, exchange_named, normalize
from fusedbn._ops.activations import NO_ACTIVATION, Activation, put_first
from fusedbn._ops.checks import needs_gradient
from fusedbn._ops.compiling import as_compiling, ask_for_format
from fusedbn._ops.operands import replaced


@fx.node.has_side_effect
def fused_batch_norm(
    input: Tensor | Deferred,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Any, ...],
    training: bool,
    eps: float,
    product: tuple[Any, ...] | None,
    before: Arithmetic,
    after: Arithmetic,
    residual: Tensor | Deferred | None,
    activation: Activation,
    first_activation: Activation = NO_ACTIVATION,
    traced: bool = False,
    recomputed: bool = False,
    limits: Sequence[float] = (),
    group: tuple[str, int] | None = None,
    **keywords: Any,
) -> Any:
    """`activation(after(norm(first_activation(before(product(input))))) + residual)`.

    `product` is a weight, a bias, and a convolution's settings or nothing. `traced` says that a compiler
    traces the graph, and `recomputed` that this part of it is checkpointed. `limits` make it Renorm, and
    a process group's name and size synchronise it. `keywords` choose the consumer. Without any, the result is
    stored.
    """
    consumer = _consumer_for(keywords) if keywords else normalize
    held = None
    if isinstance(input, Deferred):
        input.claim("convolution")
        is_convolved = product is not None and len(product[2]) == len(Geometry._fields)
        is_alone = product is None and residual is None and not before and first_activation == NO_ACTIVATION
        if input.parts and input.of_parts is None and is_alone and keywords == {"defer_for": "convolution"}:
            consumer, input, keywords = functools.partial(cat.normalize_parts, input.parts), input.value, {}
        else:
            held, input = (input, input.value) if is_convolved else (None, stored_after_all(input))
    if first_activation != NO_ACTIVATION:
        scales = any(name in SCALES for name, _ in before)
        others = activation != NO_ACTIVATION or residual is not None
        if (first := put_first(first_activation)) is None or scales or others:
            raise ValueError(
                "first_activation must be ReLU, LeakyReLU, SiLU, exact GELU or Mish, with no scale before "
                "it, and no residual or activation after the norm"
            )
        activation = first
    pre_scale, pre_bias = None, None if product is None else product[1]
    if before or after:
        trains_steps = needs_gradient(*(operand for _, operand in after))
        if product is None and not before and trains_steps and not needs_gradient(input, weight, bias):
            input = input.clone()  # PyTorch would keep the norm's result, and its input may be changed.
        channels = _channels(input, product)
        weight, bias = fold_after(after, weight, bias, input, channels)
        pre_scale, pre_bias = fold_before(before, pre_bias, input, channels)
    if product is not None and not traced and held is None and is_always_stored(input, product):
        # Choosing a route, and checking ahead of the product, would take the host longer than a small layer.
        convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[input.dim() - 3]
        input, product = convolve(input, product[0], None, *product[2]), None
    theirs = None
    if isinstance(residual, Deferred):
        residual, theirs = residual.as_residual()
    operands = Operands(input, weight, bias, pre_scale, pre_bias, residual, None, theirs, activation)
    buffers = Running(*(running if training else (*running[:2], None, 0.0)))  # type: ignore[arg-type]
    source = Source(buffers, training, eps, limits, group and exchange_named(*group, input))
    if not traced:
        return consumer(*_produced(product, operands, source, held), **keywords)
    with as_compiling(in_checkpoint=recomputed):
        output = consumer(*_produced(product, operands, source, held), **keywords)
    if not isinstance(output, Deferred):
        for name in output if isinstance(output, tuple) else [output]:
            ask_for_format(name)
    return output


def _consumer_for(keywords: Collection[str]) -> Callable[..., Any]:
    consumers = [consumer for name, consumer in CONSUMERS.items() if name in keywords]
    if len(consumers) < len(keywords):
        raise TypeError(f"unexpected keyword argument {min(set(keywords) - set(CONSUMERS))!r}")
    if len(consumers) > 1 and not set(keywords) <= set(inspect.signature(consumers[0]).parameters):
        raise ValueError(f"{' and '.join(sorted(keywords))} exclude each other")
    return consumers[0]


def _produced(
    product: tuple[Any, ...] | None, operands: Operands, source: Source, held: Deferred | None
) -> Produced:
    if product is None:
        return operands, source
    weight, _, settings = product
    if not settings:
        return multiplied(operands, source, weight)
    if held is not None:
        return convolved_after(held, operands, source, weight, Geometry(*settings))
    if takes_as_it_is(operands, source, weight, settings):  # in half the host time of `convolved`
        return replaced(operands, projection=weight), source
    if not _is_transposed(product):
        return convolved(operands, source, weight, Geometry(*settings))
    convolve: Any = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.dim() - 3]
    return replaced(operands, input=convolve(operands.input, weight, None, *settings)), source


def _is_transposed(product: tuple[Any, ...]) -> bool:
    """Only then is there an output padding among the settings."""
    return len(product[2]) > len(Geometry._fields)


def _channels(input: Tensor, product: tuple[Any, ...] | None) -> int:
    if product is None:
        return input.size(1)
    weight, _, settings = product
    groups = settings[3] if settings else 1
    return weight.size(1) * groups if _is_transposed(product) else weight.size(0)
