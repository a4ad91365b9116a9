"""SyncBatchNorm's four steps, two on each side of a collective, on the kernels or in ATen operations.

Ranks may differ in which they use, since an empty batch needs no kernel. So both exchange the same float64
vectors: moments (means, their low parts, squared deviations, count) and totals (Σg, Σg(x - mean), count).
"""

from typing import Any

import torch
from torch import Tensor

from fusedbn.extensions.activations import add_and_activate
from fusedbn.extensions.loader import OPS, kernels_serve
from fusedbn.extensions.portable import (
    Operands,
    Running,
    batch_dims,
    finish_output,
    input_gradient,
    move_running_stats,
    per_channel,
    widen,
)


def _centered(input: Tensor, mean: Tensor, mean_low: Tensor) -> Tensor:
    return widen(input, input) - per_channel(mean, input) - per_channel(mean_low, input)


def _with_count(rows: list[Tensor], input: Tensor) -> Tensor:
    count = torch.full((1,), input.numel() // input.size(1), dtype=torch.float64, device=input.device)
    return torch.cat([*(row.double() for row in rows), count])


def pool_moments(moments: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean, its low part, the squared deviations and the count of all ranks, from a row for each."""
    counts, (means, lows, squares) = moments[:, -1:], moments[:, :-1].chunk(3, dim=1)
    count = counts.sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    gaps = (means - mean) + lows
    low = (shares * gaps).sum(0)
    return mean, low, (squares + counts * (gaps - low).square()).sum(0), count


def stats_from(
    mean: Tensor, low: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """What forward saves: the rows of `STATS_ROWS`."""
    scale = invstd if weight is None else invstd * weight
    shift = -scale * low if bias is None else bias - scale * low
    return torch.stack([mean, low, invstd, torch.ones_like(mean), torch.zeros_like(mean), scale, shift])


def _gated(grad: Tensor, input: Tensor, stats: Tensor, residual: Tensor | None, *activation: Any) -> Tensor:
    mean, *_, scale, shift = (per_channel(row, input) for row in stats)
    with torch.enable_grad():
        z = ((widen(input.detach(), input) - mean) * scale + shift).requires_grad_()
        output = add_and_activate(z, None if residual is None else residual.to(input.dtype), activation)
    return torch.autograd.grad(output, z, widen(grad, input))[0]


class PortableHalves:
    """The operators of csrc/ops/sync_batch_norm.cpp, with no mask: the gate is always the residual."""

    @staticmethod
    def rank_moments(input: Tensor) -> Tensor:
        x, dims, count = widen(input, input), batch_dims(input), max(input.numel() // input.size(1), 1)
        mean = x.sum(dims) / count
        low = (x - per_channel(mean, input)).sum(dims) / count
        return _with_count([mean, low, _centered(input, mean, low).square().sum(dims)], input)

    @staticmethod
    def pooled_forward(
        input: Tensor,
        residual: Tensor | None,
        activation: int,
        parameter: float,
        _for_backward: bool,
        weight: Tensor | None,
        bias: Tensor | None,
        moments: Tensor | None,
        *buffers_and_eps: Any,
    ) -> tuple[Tensor, Tensor, None]:
        running, eps = Running(*buffers_and_eps[:-1]), buffers_and_eps[-1]
        if moments is None:
            assert running.mean is not None and running.spread is not None
            mean, invstd = widen(running.mean, input), widen(running.spread, input)
            low = torch.zeros_like(mean)
        else:
            exact, exact_low, squares, count = pool_moments(moments)
            mean = widen(exact, input)
            low = widen((exact - mean) + exact_low, input)
            invstd = widen((squares / count.clamp(min=1) + eps).rsqrt(), input)
            if running.counter is not None:
                running.counter.add_(1)
            move_running_stats(running, exact + exact_low, squares / (count - 1), only_if=count > 1)
        z = _centered(input, mean, low) * per_channel(invstd, input)
        output = finish_output(z, Operands(input, residual, weight, bias), (activation, parameter))
        return output, stats_from(mean, low, invstd, weight, bias), None

    @staticmethod
    def rank_gradient_sums(
        grad: Tensor,
        input: Tensor,
        stats: Tensor,
        gate: Tensor | None,
        _weight: Tensor | None,
        *activation: Any,
    ) -> list[Tensor]:
        g, dims = _gated(grad, input, stats, gate, *activation), batch_dims(input)
        total, dot = g.sum(dims), (g * _centered(input, stats[0], stats[1])).sum(dims)
        return [_with_count([total, dot], input), dot * stats[2], total, *([] if gate is None else [g])]

    @staticmethod
    def pooled_input_gradient(
        grad: Tensor, input: Tensor, stats: Tensor, totals: Tensor, *activation: Any
    ) -> Tensor:
        mean, low, invstd, _, _, scale, _ = stats
        mean_g, mean_dot = (totals[:-1] / totals[-1]).chunk(2)
        g = _gated(grad, input, stats, None, *activation)
        return input_gradient(g, input, _centered(input, mean, low), invstd, scale, mean_g, mean_dot)


def halves_for(input: Tensor) -> Any:
    return OPS if kernels_serve(input, "sync_batch_norm") else PortableHalves
