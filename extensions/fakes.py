"""Shapes and types of the operators' results, for torch.compile. They mirror csrc/ops/."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from fusedbn.extensions.activations import RELU
from fusedbn.extensions.checks import real_type
from fusedbn.extensions.sources import NAMESPACE

# Rows of the statistics that forward saves for backward: `StatsRow` in csrc/kernels/arguments.h.
STATS_ROWS = ("mean", "mean_low", "invstd", "r", "d", "scale", "shift")


def _dense_like(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=suggest_memory_format(input))


def _accumulator(input: Tensor, *shape: int) -> Tensor:
    return input.new_empty(shape, dtype=real_type(input))


def _mask_bytes(input: Tensor) -> int:
    lanes = 16 // input.element_size()
    planar = input.dim() > 2 and suggest_memory_format(input) == torch.contiguous_format
    return input.numel() // lanes + (2 * input.size(0) * input.size(1) if planar else 1)


def _fake_forward(
    input: Tensor, residual: Tensor | None, activation: int, _parameter: float, for_backward: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    masked = for_backward and residual is not None and activation == RELU[0]
    stats = _accumulator(input, len(STATS_ROWS) if for_backward else 0, input.size(1))
    return _dense_like(input), stats, input.new_empty(_mask_bytes(input) if masked else 0, dtype=torch.uint8)


def _fake_backward(
    _grad: Tensor,
    input: Tensor,
    _stats: Tensor,
    _gate: Tensor | None,
    weight: Tensor | None,
    pre_scale: Tensor | None,
    pre_bias: Tensor | None,
    _training: bool,
    _eps: float,
    _activation: int,
    _parameter: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    dense = [_dense_like(input) for want in wanted[:2] if want]
    return dense + [
        _accumulator(input, input.size(1)) if like is None else like.new_empty(like.shape)
        for like, want in zip((weight, weight, pre_scale, pre_bias), wanted[2:], strict=True)
        if want
    ]


def _fake_batch_norm_backward(
    _grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any
) -> list[Tensor]:
    like = _accumulator(input, input.size(1)) if weight is None else weight
    results = (_dense_like(input), like.new_empty(like.shape), like.new_empty(like.shape))
    return [result for result, want in zip(results, rest[-1], strict=True) if want]


def _fake_channel_sums(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _accumulator(grad, grad.size(1)), _accumulator(grad, grad.size(1))


def _fake_split_linear(x: Tensor, weight: Tensor, _route: str | None = None) -> Tensor:
    torch._check(x.size(1) == weight.size(1), lambda: "x and weight must have as many columns each")
    return x.new_empty(x.size(0), weight.size(0))


_FAKES: dict[str, dict[str, Callable[..., object]]] = {
    "core": {"_train": _fake_forward, "_evaluate": _fake_forward, "_backward": _fake_backward},
    "bn_backward": {"batch_norm_backward": _fake_batch_norm_backward, "channel_sums": _fake_channel_sums},
    "split_gemm": {"split_linear": _fake_split_linear},
}


def _register_checked_fake(name: str, fake: Callable[..., Any]) -> None:
    """One meta argument sends a call to the fake, which must not answer real input with empty memory."""
    schema = getattr(getattr(torch.ops, NAMESPACE), name).default._schema
    names = [
        argument.name.replace("running_spread", "running_var or running_std") for argument in schema.arguments
    ]

    def checked(*arguments: Any) -> Any:
        tensors = {
            name: value for name, value in zip(names, arguments, strict=False) if isinstance(value, Tensor)
        }
        on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
        if 0 < len(on_meta) < len(tensors):
            raise RuntimeError(f"{on_meta[0]} is on the meta device, but other arguments are not")
        return fake(*arguments)

    torch.library.register_fake(f"{NAMESPACE}::{name}", checked)


def register_fakes(library: str) -> None:
    for name, fake in _FAKES.get(library, {}).items():
        _register_checked_fake(name, fake)
