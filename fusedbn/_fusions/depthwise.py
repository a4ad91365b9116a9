"""A depthwise convolution, which is the consumer of the norm before it and the producer of the one after it.

Either norm may be missing. Backward is one kernel, to which the norm after it hands its second step.
The 2-D kernels take channels-last tensors, and the 1-D kernels planar ones. The operators of a 1-D 1x1
convolution have the same form, so it is served here too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusedbn._fusions import conv1d
from fusedbn._fusions.deferred import Deferred, defer, finished, input_of
from fusedbn._fusions.gate import stored_after_all
from fusedbn._fusions.planes import require_planes
from fusedbn._fusions.product import (
    Convolution,
    Geometry,
    Produced,
    convolution_after,
    convolution_at,
    convolve,
    is_worth_the_host,
    product_dtype,
    usual_rows,
    weighted_elements,
)
from fusedbn._graph.effects import Memory
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import example, operation, usual_size
from fusedbn._graph.operations import CONSUMER, FUSED
from fusedbn._graph.site import FusedCall
from fusedbn._norm import Normalized, Operands, Source, layer_kernels, why_stored
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume, total_of
from fusedbn._norm.recompute import gradients_of
from fusedbn._norm.source import Unfinished, new_mailbox
from fusedbn._norm.value import as_it_is
from fusedbn._ops.activations import NO_ACTIVATION, Activation, comes_first
from fusedbn._ops.checks import needs_gradient, per_dimension
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.fakes import fake_steps, new_rows, new_weight_gradient
from fusedbn._ops.operands import replaced
from fusedbn._ops.wide_math import batch_dims
from fusedbn._torch import suggest_memory_format
from fusedbn.extensions.loader import OPS

# The limits of tiling.h and binding.cpp in csrc/fusions/depthwise/.
_WINDOWS = (3, 5, 7)
_MAX_ROWS, _MAX_CHANNELS, _MAX_ROW_ELEMENTS = 2**29, 2**19, 2**29


class Stencil(NamedTuple):
    operator: str
    stride: int
    padding: list[int]


def stencil_of(
    input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype, trains: bool = False
) -> Stencil | None:
    """None unless the kernels take this convolution, once its input has their memory format."""
    (stride, padding, dilation, groups), channels, window = geometry, input.size(1), weight.size(-1)
    rank, trains = input.dim() - 2, trains or needs_gradient(input, weight)
    if rank == 1 and groups == 1:
        return Stencil("_planar1x1", 1, [0]) if conv1d.takes_1x1(input, weight, geometry, dtype) else None
    if groups != channels or rank not in (1, 2) or weight.shape != (channels, 1, *[window] * rank):
        return None
    strides = per_dimension(stride, rank)
    paddings = per_dimension(window // 2 if padding == "same" else 0 if padding == "valid" else padding, rank)
    suits = (
        strides in ([1] * rank, [2] * rank)
        and (padding != "same" or (strides[0] == 1 and window % 2 == 1))
        and per_dimension(dilation, rank) == [1] * rank
        and len(paddings) == rank
        and all(type(size) is int and size >= 0 for size in paddings)
        and all(input.size(2 + i) + 2 * paddings[i] >= window for i in range(rank))
        and dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
    if not suits:
        return None
    stencil = Stencil("_depthwise1d" if rank == 1 else "_depthwise", strides[0], paddings)
    if rank == 1:
        return stencil if conv1d.takes_depthwise(input, window, paddings[0], trains) else None
    return stencil if _takes_image(input, window, stencil, dtype, trains) else None


def _takes_image(input: Tensor, window: int, stencil: Stencil, dtype: torch.dtype, trains: bool) -> bool:
    (samples, channels, height, width), (_, stride, padding) = input.shape, stencil
    padded = width + 2 * padding[1]
    windows = (usual_size(padded) - window) // stride + 1
    return (
        window in _WINDOWS
        and max(padding) <= window
        and channels <= _MAX_CHANNELS
        and channels * dtype.itemsize % 16 == 0
        and samples * (height + 2 * padding[0]) <= _MAX_ROWS
        and channels * padded <= _MAX_ROW_ELEMENTS
        and is_faster(usual_rows(input.shape) * channels, channels * dtype.itemsize, windows, trains)
    )


def is_faster(elements: int, position_bytes: int, width: int, has_backward: bool) -> bool:
    """From `python tools/sweep_mobile.py routes` on an H200, in 16 bits.

    Most of the gain is in backward. Forward alone wins only if the channels nearly fill the kernel's stripes
    of 64 bytes, and the result's width its strips of 7.
    """
    stripes, strips = (position_bytes + 63) // 64, (width + 6) // 7
    return elements >= 2**18 and (has_backward or 5 * position_bytes * width >= 4 * 64 * stripes * 7 * strips)


def _kernels_for(input: Tensor) -> Callable[[], bool]:
    return conv1d_kernels if input.dim() == 3 else depthwise_kernels


def _serves(input: Tensor) -> bool:
    """PyTorch makes a 1-D convolution's input contiguous too."""
    has_format = input.dim() == 3 or suggest_memory_format(input) == torch.channels_last
    return has_format and kernels_serve(input, layer_kernels) and _kernels_for(input)()


def _will_have_format(node: fx.Node) -> bool:
    return example(node).is_contiguous() if example(node).dim() == 3 else runs_channels_last(node)


def produce(
    convolution: Convolution, operands: Operands, source: Source, before: Deferred | None = None
) -> Produced | None:
    """With `before`, the input is what that stands for."""
    input, (weight, geometry, _, dtype) = operands.input, convolution
    if is_compiling() and stencil_of(input, weight, geometry, dtype, trains=True) is not None:
        _serves(input)  # The backend's trial has no gradients, but must load what a cached graph will call.
    if (stencil := stencil_of(input, weight, geometry, dtype)) is None or not _serves(input):
        return None
    if (
        stencil.operator == "_planar1x1"
        and before is None
        and not is_worth_the_host(input.numel(), is_compiling())
    ):
        return None
    bias, is_scaled = None, operands.pre_scale is not None
    if source.exchange is not None and not is_scaled:  # Such a norm folds nothing, and would add it itself.
        bias, operands = operands.pre_bias, replaced(operands, pre_bias=None)
    # Otherwise the statistics are not those of z as it is stored.
    measures = source.training and not comes_first(operands.activation)
    measures = measures and not (is_scaled and source.exchange is not None)
    # Dynamo gives zeros for a gradient that was not sent, so a mailbox would never be empty.
    waits = measures and not (is_scaled or torch.compiler.is_dynamo_compiling()) and operands.residual is None
    depthwise = _Depthwise(stencil, bias is not None, measures, operands.activation if waits else None)
    z, moments, *mailbox = depthwise.run(input if before is None else before, weight, bias, dtype)
    if measures:
        source = replaced(source, moments=moments.detach(), mailbox=mailbox)
    return replaced(operands, input=z), source


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    is_normalized = held.normalized is not None and held.gate is None
    return produce(convolution, operands, source, held) if is_normalized else None


def match(call: FusedCall) -> None:
    if call.consumer or (found := convolution_after(call, call.node)) is None:
        return
    user, weight, geometry = found
    if not _will_have_format(user) or stencil_of(call.output, weight, geometry, call.output.dtype) is None:
        return
    kind = "1x1" if geometry.groups == 1 and call.output.dim() == 3 else "depthwise"
    if call.output.dim() == 3:
        call.require(f"a {kind} convolution", why_stored(call.operands), conv1d_kernels)
    else:
        require_planes(call, "a depthwise convolution", depthwise_kernels)
    call.require_free_path([user])
    call.extend(defer, f"the {kind} convolution after it", defer_for="convolution")


def replace_alone(node: fx.Node, memory: Memory, traced: bool) -> None:
    """A convolution that no fused norm follows."""
    if operation(node) == FUSED or (found := convolution_at(node)) is None or not _will_have_format(node):
        return
    input, (weight, bias, settings) = found
    x, dtype = example(input), example(node).dtype
    is_held = input.kwargs.get("defer_for") == "convolution"  # It cannot be PyTorch's input.
    pays = is_worth_the_host(weighted_elements(x, example(weight)), traced)
    suits = pays and stencil_of(x, example(weight), Geometry(*settings), dtype) is not None
    if is_held or (suits and kernels_serve(x, layer_kernels) and _kernels_for(x)()):
        memory.replace([node], CONSUMER, convolved_alone, input, weight, bias, settings)


def convolved_alone(input: Deferred | Tensor, weight: Tensor, bias: Any, settings: Sequence[Any]) -> Tensor:
    x = input_of(input)
    dtype = product_dtype(x, weight, bias)
    stencil = None if dtype is None else stencil_of(x, weight, Geometry(*settings), dtype)
    if stencil is None or not _serves(x):
        return convolve(stored_after_all(input), weight, bias, *settings)
    return _Depthwise(stencil, bias is not None, False, None).run(input, weight, bias, dtype)[0]


class _Depthwise(Consumer):
    """`after` is the activation of the norm after it, if that norm may hand over its second step."""

    def __init__(self, stencil: Stencil, has_bias: bool, measures: bool, after: Activation | None) -> None:
        self.operator, self.settings = stencil.operator, (stencil.stride, stencil.padding)
        self.has_bias, self.measures, self.after = has_bias, measures, after

    def run(self, input: Deferred | Tensor, weight: Tensor, bias: Tensor | None, dtype: Any) -> Tensors:
        """Casts as autocast would. Gives z, its moments, and any mailbox."""
        if isinstance(input, Deferred) and input.normalized is not None and input.value.dtype == dtype:
            value = input.normalized
        else:
            value = as_it_is(stored_after_all(input).to(dtype))
        return consume(self, value, weight.to(dtype), None if bias is None else bias.to(dtype))

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        weight, bias = others
        z, moments = getattr(OPS, self.operator).default(
            *value.arguments(), weight, *self.settings, bias, self.measures
        )
        if self.after is None or not for_backward:
            return [z, moments], [weight, None]
        return [z, moments, *new_mailbox(z)], [weight, z]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        (weight, z), (dz, _, *sent) = saved, grads
        if dz is None and not self.has_bias:
            after = z, *Unfinished(*sent).arguments(self.after)  # type: ignore[arg-type]
        else:
            dz = self._whole_gradient(z, dz, sent)
            after = None, *NO_ACTIVATION, dz, None, None, None, None
        dweight = steps.run(
            getattr(OPS, f"{self.operator}_backward").default, weight, *self.settings, *after
        )[0]
        return dweight, dz.sum(batch_dims(dz)) if self.has_bias else None

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        (weight, z), (dz, _, *sent) = saved, grads
        dz = self._whole_gradient(z, dz, sent)

        def by_aten(y: Tensor, weight: Tensor) -> Tensor:
            return convolve(y, weight, None, *self.settings, 1, y.size(1) // weight.size(1))

        return *gradients_of(by_aten, [y, weight], [True, True], dz), dz.sum(batch_dims(dz))

    def _whole_gradient(self, z: Tensor, dz: Tensor | None, sent: Tensors) -> Tensor:
        """Both come in the backward of a gradient that was itself taken with `create_graph=True`."""
        was_sent = self.after is not None and Unfinished(*sent).totals is not None
        return total_of([dz, finished(z, self.after, Unfinished(*sent)) if was_sent else None])  # type: ignore[arg-type]


def _new_result(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(shape) if like.dim() == 3 else new_rows(like, shape)


def _fake_forward(tensors: list[Any], *rest: Any) -> tuple[Tensor, Tensor]:
    input, (weight, stride, padding, _, measures) = tensors[0], rest[-5:]
    plane = [
        (input.size(2 + i) + 2 * padding[i] - weight.size(-1)) // stride + 1 for i in range(len(padding))
    ]
    moments = input.new_empty(3 * weight.size(0) + 1 if measures else 0, dtype=torch.float64)
    return _new_result(input, (input.size(0), weight.size(0), *plane)), moments


def _fake_backward(*arguments: Any) -> list[Tensor]:
    input, weight, sums = arguments[0][0], arguments[4], arguments[-4]
    found, count = fake_steps(*arguments, filtered=_new_result(input, input.shape)), sum(arguments[-1])
    if arguments[-1][0]:
        found[0] = _new_result(input, input.shape)
    return found if sums else [*found[:count], new_weight_gradient(weight), *found[count:]]


def _fakes(*operators: str) -> dict[str, Any]:
    return dict.fromkeys(operators, _fake_forward) | {
        f"{name}_backward": _fake_backward for name in operators
    }


depthwise_kernels = lazy_extension("depthwise", _fakes("_depthwise"))
conv1d_kernels = lazy_extension("conv1d", _fakes("_depthwise1d", "_planar1x1"))
