"""The shape of the split product's result, for torch.compile. It mirrors csrc/ops/linear.cpp."""

import torch
from torch import Tensor

from fusedbn.extensions.fakes import register_checked_fake


def _fake_split_linear(x: Tensor, weight: Tensor, _route: str | None = None) -> Tensor:
    torch._check(x.size(1) == weight.size(1), lambda: "x and weight must have as many columns each")
    return x.new_empty(x.size(0), weight.size(0))


def register_linear_fakes() -> None:
    register_checked_fake("split_linear", _fake_split_linear)
