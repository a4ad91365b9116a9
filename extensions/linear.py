"""A bias-free Linear product that runs large float32 problems on tensor cores. See docs/gemm.md."""

import os

import torch

from fusedbn.extensions.loader import OPS, kernels_serve
from fusedbn.extensions.tracing import is_exporting

# Below this many multiply-adds no GPU gains from the split, so nothing more is looked at.
_SPLIT_GEMM_MIN_WORK = 2**30


def _may_split_gemm(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """The operator itself weighs the sizes, the GPU and the TF32 setting."""
    return (
        x.is_cuda
        and not is_exporting()  # before the sizes, since comparing them would constrain an exported batch
        and x.numel() * weight.size(0) >= _SPLIT_GEMM_MIN_WORK
        and x.dtype == weight.dtype == torch.float32
        and x.layout == weight.layout == torch.strided
        and x.dim() == weight.dim() == 2
        and not torch.is_autocast_enabled("cuda")
        and os.environ.get("FUSEDBN_SPLIT_GEMM") != "0"
        and kernels_serve(x, "gemm_scale_bn")
    )


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return ``x @ weight.T``, as ``F.linear`` does. ``FUSEDBN_SPLIT_GEMM=0`` makes it just that."""
    if _may_split_gemm(x, weight):
        return OPS.split_linear(x, weight)
    return torch.nn.functional.linear(x, weight)
