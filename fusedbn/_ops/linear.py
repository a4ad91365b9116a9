"""A Linear layer's product, which runs large float32 problems on tensor cores. See docs/gemm.md."""

import os

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function_variadic

from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._torch import is_exporting
from fusedbn.extensions.loader import OPS

# Below this many multiply-adds no GPU gains from the split, so nothing more is looked at.
_SPLIT_GEMM_MIN_WORK = 2**30


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, as `F.linear` gives it. `FUSEDBN_SPLIT_GEMM=0` makes it just that."""
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(linear, (input, weight, bias), input, weight, bias)
    return linear_product(input, weight, bias)


def linear_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For use inside another function. A TorchFunctionMode sees which operator this chooses."""
    if not _may_split(input, weight, bias):
        return F.linear(input, weight, bias)
    if input.dim() == 2:
        return OPS.split_linear.default(input, weight, None, bias)
    rows = OPS.split_linear.default(input.flatten(0, -2), weight, None, bias)
    return rows.unflatten(0, input.shape[:-1])


def _may_split(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """The operator itself weighs the sizes, the GPU and the TF32 setting. PyTorch reports bad input."""
    return (
        input.is_cuda
        and input.dtype == torch.float32
        and not is_exporting()  # before the sizes, since comparing them would constrain an exported batch
        and weight.dim() == 2
        and input.numel() * weight.size(0) >= _SPLIT_GEMM_MIN_WORK
        and input.dim() >= 2
        and all(_is_plain_float32(tensor, input) for tensor in (weight, bias) if tensor is not None)
        and input.size(-1) == weight.size(1)
        and (bias is None or bias.shape == weight.shape[:1])
        and not torch.is_autocast_enabled("cuda")
        and os.environ.get("FUSEDBN_SPLIT_GEMM") != "0"
        and kernels_serve(input, linear_kernels)
    )


def _is_plain_float32(tensor: Tensor, input: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.layout == torch.strided and tensor.device == input.device


def _fake_split_linear(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    if x.size(1) != weight.size(1):
        raise RuntimeError("x and weight must have as many columns each")
    return x.new_empty(x.size(0), weight.size(0))


linear_kernels = lazy_extension("linear", fakes={"split_linear": _fake_split_linear})
