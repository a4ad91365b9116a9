"""A 1x1 convolution whose result is never stored: the norm's kernels compute it wherever they need it.

Its weight becomes the operand `projection`, with which the layer's autograd calls the operators here.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedbn._fusions.product import Convolution, Produced, product_dtype, usual_rows
from fusedbn._norm import Source, layer_kernels
from fusedbn._norm.projection import recomputes
from fusedbn._ops.activations import comes_first
from fusedbn._ops.checks import per_dimension
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.fakes import new_coefficients, new_gradient, new_rows, new_weight_gradient
from fusedbn._ops.operands import Operands, operands_from, replaced, saves_mask
from fusedbn._torch import constant_under_compile, functorch_is_active, suggest_memory_format

# The limits of tiling.h and binding.cpp in csrc/fusions/conv1x1/.
MAX_INPUTS = 256
_MAX_OUTPUTS = 2**22 - 1
_MAX_ROWS = 2**31 - 1 - 2**20


def produce(convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    weight, (stride, padding, _, groups), shape, dtype = convolution
    if (
        groups != 1
        or weight.numel() != weight.size(0) * weight.size(1)
        or not (isinstance(padding, str) or max(per_dimension(padding)) == 0)
        or suggest_memory_format(operands.input) == torch.contiguous_format  # The result is channels-last.
        or not serves(operands, source, weight, dtype, shape)
    ):
        return None
    input = _subsample(operands.input, per_dimension(stride, weight.dim() - 2))
    return with_projection(replaced(operands, input=input), weight, dtype), source


def takes_as_it_is(operands: Operands, source: Source, weight: Tensor, settings: tuple[Any, ...]) -> bool:
    """The usual case, which needs no cast. So the operator's own checks come before any kernel."""
    input = operands.input
    return (
        not is_compiling()  # A fake kernel checks nothing.
        and settings == ((1, 1), (0, 0), (1, 1), 1)
        and input.dim() == 4
        and weight.shape[1:] == (input.size(1), 1, 1)
        and weight.dtype in (input.dtype, torch.float32)
        and suggest_memory_format(input) == torch.channels_last
        and serves(operands, source, weight, input.dtype, input.shape)
        and product_dtype(input, weight, operands.pre_bias) == input.dtype
    )


def serves(
    operands: Operands, source: Source, weight: Tensor, dtype: torch.dtype, shape: Sequence[int]
) -> bool:
    """Whether the kernels can take this product, and are faster than storing it. `shape` gives its rows."""
    input, outputs, inputs = operands.input, weight.size(0), weight.size(1)
    rows = shape[0] * math.prod(shape[2:])
    is_strided = rows * inputs != input.numel()
    if not has_tensor_cores_for(input, dtype) or inputs % 8 != 0 or inputs > MAX_INPUTS:
        return False
    pays = is_faster(usual_rows(shape), inputs, outputs, source.training, recomputes(operands), is_strided)
    return pays and kernels_take(operands, source, rows, outputs)


def has_tensor_cores_for(input: Tensor, dtype: torch.dtype) -> bool:
    is_served = dtype in (torch.float16, torch.bfloat16) and kernels_serve(input, layer_kernels)
    return is_served and (input.is_cpu or _has_tensor_cores(input.device.index))


def kernels_take(operands: Operands, source: Source, rows: int, outputs: int) -> bool:
    # Ranks exchange the moments of the norm's own input, which is after any bias or scale.
    folds = source.exchange is None or (operands.pre_bias is None and operands.pre_scale is None)
    is_plain = folds and not comes_first(operands.activation) and source.moments is None
    fits = outputs % 8 == 0 and 0 < outputs <= _MAX_OUTPUTS and rows <= _MAX_ROWS
    return is_plain and fits and conv1x1_kernels()


def is_faster(rows: int, inputs: int, outputs: int, training: bool, recomputes: bool, strided: bool) -> bool:
    """From `python tools/sweep_convolution.py routes` on an H100.

    The kernels compute the product up to five times and move far fewer bytes. That always pays for a narrow
    input. A wider one needs enough rows to pay for the steps whose work grows with its square.
    """
    if inputs <= 64:
        return True
    if not training:
        widens = (rows >= 10_000 and outputs >= 4 * inputs) or (rows >= 50_000 and outputs >= inputs)
        return inputs <= 128 or widens
    if inputs <= 128:
        return rows >= (20_000 if recomputes else 10_000) or outputs <= 128
    return rows >= 40_000 and outputs >= 2 * inputs and not recomputes and not strided


_majors: dict[int, int] = {}


@constant_under_compile
def _has_tensor_cores(device: int) -> bool:
    if device not in _majors:
        _majors[device] = torch.cuda.get_device_capability(device)[0]
    return _majors[device] >= 8


def with_projection(operands: Operands, weight: Tensor, dtype: torch.dtype) -> Operands:
    """Casts as autocast would. The kernels round a float32 weight themselves, as they read it.

    For backward the operator then copies that weight. A compiler would drop the copy, but not a cast.
    """
    input = operands.input if operands.input.dtype == dtype else operands.input.to(dtype)
    stays_wide = weight.dtype == torch.float32 and not (is_compiling() and torch.is_grad_enabled())
    stays = stays_wide or weight.dtype == dtype
    return replaced(operands, input=input, projection=weight if stays else weight.to(dtype))


def _subsample(input: Tensor, strides: list[int]) -> Tensor:
    """The positions that a strided 1x1 convolution reads, as a view. The kernels read them in place."""
    if max(strides) == 1:
        return input
    index = (slice(None), slice(None), *[slice(None, None, stride) for stride in strides])
    return input[index] if is_compiling() else _Subsample.apply(input, index)


class _Subsample(torch.autograd.Function):
    """Slicing, whose own backward would take a pass for each dimension, and lose the memory format."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, index: tuple[slice, ...]) -> Tensor:
        ctx.shape, ctx.index = input.shape, index
        return input[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        batch, channels, *plane = ctx.shape
        spread, rows = grad.new_zeros(batch, *plane, channels), grad.movedim(1, -1)
        index = (ctx.index[0], *ctx.index[2:])
        is_plain = type(grad) is Tensor and not torch.is_grad_enabled() and not functorch_is_active()
        if not is_plain or not rows.is_contiguous() or rows.storage_offset() != 0:
            spread[index] = rows
        else:  # PyTorch's strided copy moves one element at a time, so make the elements wide
            _as_words(spread)[index] = _as_words(rows)
        return spread.movedim(-1, 1), None


def _as_words(rows: Tensor) -> Tensor:
    """Flat first, since a contiguous tensor may have any stride where its size is 1."""
    return rows.view(-1).view(torch.int64).view(*rows.shape[:-1], -1)


def _new_rows(input: Tensor, channels: int) -> Tensor:
    return new_rows(input, (input.size(0), channels, *input.shape[2:]))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    operands, for_backward = operands_from(*arguments[:3]), arguments[3]
    assert operands.projection is not None
    input, outputs = operands.input, operands.projection.size(0)
    masked = for_backward and saves_mask(operands)
    mask_bytes = (input.numel() // input.size(1) + 15) // 16 * ((outputs + 31) // 32) * 64 if masked else 0
    coefficients = new_coefficients(input, outputs, for_backward)
    return _new_rows(input, outputs), coefficients, input.new_empty(mask_bytes, dtype=torch.uint8)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    operands, wanted = operands_from(*arguments[:3]), arguments[-1]
    input, weight = operands.input, operands.projection
    assert weight is not None

    def gradient_of(name: str) -> Tensor:
        if name in ("input", "residual"):
            return _new_rows(input, weight.size(1 if name == "input" else 0))
        if name == "projection":
            return new_weight_gradient(weight)
        return new_gradient(operands, name, weight.size(0))

    return [gradient_of(name) for name, want in zip(Operands._fields, wanted, strict=False) if want]


def _fake_moments(*arguments: Any) -> Tensor:
    weight: Any = operands_from(*arguments[:3]).projection
    return weight.new_empty(3 * weight.size(0) + 1, dtype=torch.float64)


def _fake_store_backward(*arguments: Any) -> list[Tensor]:
    weight: Any = operands_from(*arguments[:3]).projection
    (outputs, inputs), (own_moments, sums) = weight.shape[:2], arguments[10:12]
    found = _fake_backward(*arguments)
    if own_moments is not None and not sums:
        found.append(weight.new_empty((outputs + inputs) * (inputs + 8) + inputs // 2, dtype=torch.float32))
        found.append(own_moments.new_empty(2 * outputs + 1))
    return found


_FAKES: Any = {
    **dict.fromkeys(("_conv1x1_train", "_conv1x1_evaluate"), _fake_forward),
    "_conv1x1_backward": _fake_backward,
    "_conv1x1_moments": _fake_moments,
    "_conv1x1_store": lambda *arguments: _fake_forward(*arguments[:3], arguments[-1])[::2],
    "_conv1x1_store_backward": _fake_store_backward,
}
conv1x1_kernels = lazy_extension("conv1x1", _FAKES)
