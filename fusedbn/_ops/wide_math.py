"""Small parts of the portable forms, which compute in a wider type than the input's."""

import torch
from torch import Tensor

from fusedbn._torch import functorch_is_active, is_jit_tracing, suggest_memory_format


def widen(tensor: Tensor, input: Tensor) -> Tensor:
    """`tensor` in a type with the spare digits that the kernels get from compensation."""
    narrow = input.element_size() < 4 or input.device.type == "mps"
    return tensor.to(torch.float32 if narrow else torch.float64)


def along_channels(vector: Tensor, input: Tensor) -> Tensor:
    return vector.reshape([input.size(1)] + [1] * (input.dim() - 2))


def per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return along_channels(widen(vector, input), input)


def batch_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def plane_dims(input: Tensor) -> list[int]:
    return list(range(2, input.dim()))


def along_planes(matrix: Tensor, input: Tensor) -> Tensor:
    return matrix.reshape(*matrix.shape, *[1] * (input.dim() - 2))


def like_input(result: Tensor, input: Tensor) -> Tensor:
    result = result.to(input.dtype)
    if functorch_is_active() or is_jit_tracing():  # they have no memory formats
        return result
    return result.contiguous(memory_format=suggest_memory_format(input))


def input_gradient(
    dy: Tensor, x: Tensor, centered: Tensor, invstd: Tensor, scale: Tensor, mean_dy: Tensor, mean_dot: Tensor
) -> Tensor:
    """Training mode's dx, from x less its mean and the batch's means of dy and of dy (x - mean)."""
    along_x = centered * per_channel(mean_dot * widen(invstd, x).square(), x)
    return like_input((widen(dy, x) - per_channel(mean_dy, x) - along_x) * per_channel(scale, x), x)
