"""BatchNorm or Renorm across ranks: four steps, with one collective between each direction's two.

One rank may run the kernels and another the portable form, since an empty batch needs no kernel. So both
exchange the same float64 vectors: moments (means, their low parts, squared deviations, count) and totals
(Σg, Σg(x - mean), count).
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedbn._ops.activations import NO_ACTIVATION, Activation, add_and_activate
from fusedbn._ops.checks import check_eps, check_operands, check_renorm
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.operands import Operands, Running, operands_from, tensors_of
from fusedbn._ops.recomputation import renorm_step
from fusedbn._ops.wide_math import (
    batch_dims,
    finish_output,
    input_gradient,
    move_running_stats,
    per_channel,
    renorm_corrections,
    widen,
)
from fusedbn.extensions.loader import OPS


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
    mean: Tensor,
    low: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    corrections: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """What forward saves: the rows of `STATS_ROWS`."""
    r, d = corrections or (torch.ones_like(mean), torch.zeros_like(mean))
    scale, offset = (invstd * r, d) if weight is None else (invstd * r * weight, d * weight)
    shift = offset - scale * low if bias is None else bias + offset - scale * low
    return torch.stack([mean, low, invstd, r, d, scale, shift])


def _gated(operands: Operands, grad: Tensor, stats: Tensor) -> Tensor:
    """The gradient before the activation."""
    input, residual = operands.input, operands.residual
    mean, *_, scale, shift = (per_channel(row, input) for row in stats)
    with torch.enable_grad():
        z = ((widen(input.detach(), input) - mean) * scale + shift).requires_grad_()
        added = None if residual is None else residual.to(input.dtype)
        output = add_and_activate(z, added, operands.activation)
    return torch.autograd.grad(output, z, widen(grad, input))[0]


class PortableSteps:
    """The operators of csrc/ops/sync_batch_norm.cpp, which keep the residual and no mask."""

    @staticmethod
    def rank_moments(input: Tensor) -> Tensor:
        x, dims, count = widen(input, input), batch_dims(input), max(input.numel() // input.size(1), 1)
        mean = x.sum(dims) / count
        low = (x - per_channel(mean, input)).sum(dims) / count
        return _with_count([mean, low, _centered(input, mean, low).square().sum(dims)], input)

    @staticmethod
    def pooled_forward(
        tensors: list[Tensor | None],
        activation: int,
        parameter: float,
        _for_backward: bool,
        moments: Tensor | None,
        *settings: Any,
    ) -> tuple[Tensor, Tensor, None]:
        operands = operands_from(tensors, activation, parameter)
        input = operands.input
        running, (eps, limits), corrections = Running(*settings[:-2]), settings[-2:], None
        if moments is None:
            assert running.mean is not None and running.spread is not None
            mean, invstd = widen(running.mean, input), widen(running.spread, input)
            low = torch.zeros_like(mean)
        else:
            exact, exact_low, squares, count = pool_moments(moments)
            mean = widen(exact, input)
            low = widen((exact - mean) + exact_low, input)
            std = (squares / count.clamp(min=1) + eps).sqrt()
            invstd = widen(std.reciprocal(), input)
            if running.counter is not None:
                running.counter.add_(1)
            if limits:
                r, d = renorm_corrections(running, exact + exact_low, std, limits)
                corrections = widen(r, input), widen(d, input)
            spread = std if limits else squares / (count - 1)
            move_running_stats(running, exact + exact_low, spread, only_if=count > 1)
        z = _centered(input, mean, low) * per_channel(invstd, input)
        if corrections is not None:
            z = z * per_channel(corrections[0], input) + per_channel(corrections[1], input)
        stats = stats_from(mean, low, invstd, operands.weight, operands.bias, corrections)
        return finish_output(z, operands), stats, None

    @staticmethod
    def rank_gradient_sums(
        tensors: list[Tensor | None],
        activation: int,
        parameter: float,
        grad: Tensor,
        stats: Tensor,
        _mask: None,
    ) -> list[Tensor]:
        operands = operands_from(tensors, activation, parameter)
        input, g = operands.input, _gated(operands, grad, stats)
        dims = batch_dims(input)
        total, dot = g.sum(dims), (g * _centered(input, stats[0], stats[1])).sum(dims)
        gated = [] if operands.residual is None else [g]
        _, _, invstd, r, d, _, _ = stats
        dweight = dot * invstd * r + (total * d).where(d != 0, 0)
        return [_with_count([total, dot], input), dweight, total, *gated]

    @staticmethod
    def pooled_input_gradient(
        tensors: list[Tensor | None],
        activation: int,
        parameter: float,
        grad: Tensor,
        stats: Tensor,
        totals: Tensor,
    ) -> Tensor:
        operands = operands_from(tensors, activation, parameter)
        input, g = operands.input, _gated(operands, grad, stats)
        mean, low, invstd, _, _, scale, _ = stats
        mean_g, mean_dot = (totals[:-1] / totals[-1]).chunk(2)
        return input_gradient(g, input, _centered(input, mean, low), invstd, scale, mean_g, mean_dot)


# The steps run outside torch.compile, so they need no fake kernels.
_sync_kernels = lazy_extension("sync_batch_norm", fakes={})


def steps_for(input: Tensor) -> Any:
    return OPS if kernels_serve(input, _sync_kernels) else PortableSteps


class NoExchange:
    """A rank on its own, which runs the same kernels as one of many."""

    def gather(self, moments: Tensor) -> Tensor:
        return moments[None]

    def add_up(self, totals: Tensor) -> None:
        """Sums in place over the ranks."""


class GroupExchange(NoExchange):
    def __init__(self, group: Any, size: int) -> None:
        self.group, self.size = group, size

    def gather(self, moments: Tensor) -> Tensor:
        gathered = moments.new_empty(self.size * moments.numel())
        # The older name is deprecated where the newer one exists.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        all_gather(gathered, moments, self.group)
        return gathered.view(self.size, -1)

    def add_up(self, totals: Tensor) -> None:
        dist.all_reduce(totals, group=self.group)


def exchange_within(group: Any) -> GroupExchange | None:
    """None where there is no other rank to exchange with."""
    size = dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1
    if size < 1:
        raise ValueError("this rank is not a member of the layer's process_group")
    return None if size == 1 else GroupExchange(group, size)


class _SyncedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        running: Running,
        eps: float,
        limits: Sequence[float],
        exchange: NoExchange,
        activation: Activation,
        *tensors: Any,
    ) -> Tensor:
        operands = operands_from(list(tensors), *activation)
        steps = steps_for(operands.input)
        moments = exchange.gather(steps.rank_moments(operands.input))
        output, stats, mask = steps.pooled_forward(
            tensors, *activation, any(ctx.needs_input_grad), moments, *running, eps, limits
        )
        mask = mask if mask is not None and mask.numel() else None
        residual = operands.residual if mask is None and activation != NO_ACTIVATION else None
        # PyTorch's operators do not keep the residual, so the caller may go on to change it.
        residual = residual.clone() if residual is not None and any(ctx.needs_input_grad) else None
        kept = [operands.input, operands.weight]
        if any(ctx.needs_input_grad) and not any(t is not None and t.requires_grad for t in tensors[:3]):
            kept = [None if t is None else t.clone() for t in kept]  # nor anything of a frozen layer
        ctx.save_for_backward(*kept, residual, stats, mask)
        ctx.steps, ctx.activation, ctx.exchange = steps, activation, exchange
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a synchronised layer has no double backward across ranks (create_graph=True)")
        input, weight, residual, stats, mask = ctx.saved_tensors
        needed = dict(zip(Operands._fields, ctx.needs_input_grad[5:], strict=False))
        activation = ctx.activation
        totals, dweight, dbias, *gated = ctx.steps.rank_gradient_sums(
            tensors_of(Operands(input, weight, residual=residual)), *activation, grad, stats, mask
        )
        if gated:
            grad, activation = gated[0], NO_ACTIVATION
        gradients = {"weight": dweight, "bias": dbias, "residual": grad}
        if needed["input"]:
            ctx.exchange.add_up(totals)
            gradients["input"] = ctx.steps.pooled_input_gradient(
                tensors_of(Operands(input)), *activation, grad, stats, totals
            )
        return *[None] * 5, *(gradients[name] if need else None for name, need in needed.items())


def synced_batch_norm(
    operands: Operands, running: Running, eps: float, exchange: NoExchange, limits: Sequence[float] = ()
) -> Tensor:
    """A training call. `limits` make it Renorm, as they do for `normalize`."""
    check_eps(eps, True)
    check_operands(operands, running, training=True, renorm=bool(limits))

    def step(moved: Running) -> Tensor:
        return _SyncedNorm.apply(moved, eps, limits, exchange, operands.activation, *tensors_of(operands))

    if not limits:
        return step(running)
    check_renorm(running, limits)
    return renorm_step(step, running, operands.input)
