"""A bias-free Linear product."""

import torch


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return ``x @ weight.T`` for 2-D ``x``."""
    return torch.nn.functional.linear(x, weight)
