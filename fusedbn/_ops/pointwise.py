"""BatchNorm of a 1x1 convolution whose output is never stored: when its kernels serve, and their fakes.

They have no portable form of their own: where they do not serve, callers compute the product with PyTorch.
"""

from typing import Any

import torch
from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION, comes_first
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.normalize import layer_kernels, new_channel_gradient, new_real
from fusedbn._ops.operands import STATS_ROWS, Operands, operands_from, saves_mask
from fusedbn._torch import constant_under_compile

# The limits of csrc/pointwise/tiling.h and csrc/ops/pointwise.cpp.
_MAX_INPUTS = 256
_MAX_OUTPUTS = 2**22 - 1
_MAX_ROWS = 2**31 - 1 - 2**20
_FORMATS = {2: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


def pointwise_serves(
    operands: Operands, weight: Tensor, dtype: torch.dtype, rows: int, training: bool
) -> bool:
    """Whether the kernels can take this product of `rows` rows, and are faster than storing it."""
    input, outputs, inputs = operands.input, weight.size(0), weight.size(1)
    return (
        has_tensor_cores_for(input, dtype)
        and not comes_first(operands.activation)
        and inputs % 8 == 0
        and inputs <= _MAX_INPUTS
        and is_faster(rows, inputs, outputs, training, _replays(operands), rows * inputs != input.numel())
        and kernels_take(rows, outputs)
    )


def has_tensor_cores_for(input: Tensor, dtype: torch.dtype) -> bool:
    return (
        dtype in (torch.float16, torch.bfloat16)
        and kernels_serve(input, layer_kernels)
        and (input.is_cpu or _has_tensor_cores(input.device.index))
    )


def kernels_take(rows: int, outputs: int) -> bool:
    return outputs % 8 == 0 and 0 < outputs <= _MAX_OUTPUTS and rows <= _MAX_ROWS and pointwise_kernels()


def _replays(operands: Operands) -> bool:
    """Whether backward computes the activation's argument again, for want of a mask."""
    return operands.activation != NO_ACTIVATION and not saves_mask(operands)


def is_faster(rows: int, inputs: int, outputs: int, training: bool, replays: bool, strided: bool) -> bool:
    """From `python tools/sweep_convolution.py routes` on an H100.

    The kernels compute the product up to five times and move far fewer bytes. That always pays for a narrow
    input. A wider one needs enough rows to pay for the steps whose work grows with its square.
    """
    if inputs <= 64:
        return True
    if not training:
        return (
            inputs <= 128
            or (rows >= 10_000 and outputs >= 4 * inputs)
            or (rows >= 50_000 and outputs >= inputs)
        )
    if inputs <= 128:
        return rows >= (20_000 if replays else 10_000) or outputs <= 128
    return rows >= 40_000 and outputs >= 2 * inputs and not replays and not strided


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
    return operands._replace(input=input, projection=weight if stays else weight.to(dtype))


def _new_rows(input: Tensor, channels: int) -> Tensor:
    shape = (input.size(0), channels, *input.shape[2:])
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=_FORMATS[input.dim()])


def _fake_forward(
    tensors: list[Tensor | None], activation: int, parameter: float, for_backward: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    operands = operands_from(tensors, activation, parameter)
    assert operands.projection is not None
    input, outputs = operands.input, operands.projection.size(0)
    masked = for_backward and saves_mask(operands)
    mask_bytes = (input.numel() // input.size(1) + 15) // 16 * ((outputs + 31) // 32) * 64 if masked else 0
    stats = new_real(input, len(STATS_ROWS) if for_backward else 0, outputs)
    return _new_rows(input, outputs), stats, input.new_empty(mask_bytes, dtype=torch.uint8)


def _fake_backward(
    tensors: list[Tensor | None], activation: int, parameter: float, *rest: Any
) -> list[Tensor]:
    operands, wanted = operands_from(tensors, activation, parameter), rest[-1]
    input, weight = operands.input, operands.projection
    assert weight is not None

    def gradient_of(name: str) -> Tensor:
        if name in ("input", "residual"):
            return _new_rows(input, weight.size(1 if name == "input" else 0))
        if name == "projection":
            return torch.empty_like(weight) if weight.is_contiguous() else weight.new_empty(weight.shape)
        return new_channel_gradient(operands, name, weight.size(0))

    return [gradient_of(name) for name, want in zip(Operands._fields, wanted, strict=False) if want]


pointwise_kernels = lazy_extension(
    "pointwise",
    fakes={
        "_pointwise_train": _fake_forward,
        "_pointwise_evaluate": _fake_forward,
        "_pointwise_backward": _fake_backward,
    },
)
