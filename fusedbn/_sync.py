"""BatchNorm over the batches of all ranks: one all_gather forward, one all_reduce backward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Proxy

from fusedbn._batch_norm import _FusedBatchNorm, running_state
from fusedbn._normalize import check_eps
from fusedbn.extensions.activations import NO_ACTIVATION, Activation, ActivationLike, parse_activation
from fusedbn.extensions.halves import halves_for
from fusedbn.extensions.portable import Operands, Running, check_operands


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


class _SyncedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        eps: float,
        activation: Activation,
        exchange: NoExchange,
    ) -> Tensor:
        halves = halves_for(input)
        moments = exchange.gather(halves.rank_moments(input))
        output, stats, mask = halves.pooled_forward(
            input, residual, *activation, any(ctx.needs_input_grad), weight, bias, moments, *running, eps
        )
        gate = mask if mask is not None and mask.numel() else residual
        ctx.save_for_backward(input, stats, None if activation == NO_ACTIVATION else gate, weight)
        ctx.halves, ctx.activation, ctx.exchange = halves, activation, exchange
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("SyncBatchNorm has no double backward across ranks (create_graph=True)")
        input, stats, gate, weight = ctx.saved_tensors
        halves, activation = ctx.halves, ctx.activation
        totals, dweight, dbias, *gated = halves.rank_gradient_sums(
            grad, input, stats, gate, weight, *activation
        )
        if gated:
            grad, activation = gated[0], NO_ACTIVATION
        dx = None
        if ctx.needs_input_grad[0]:
            ctx.exchange.add_up(totals)
            dx = halves.pooled_input_gradient(grad, input, stats, totals, *activation)
        gradients = (dx, grad, dweight, dbias, None, None, None, None)
        return tuple(g if needed else None for g, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def synced_batch_norm(
    layer: "SyncBatchNorm",
    input: Tensor,
    residual: Tensor | None,
    activation: ActivationLike,
    exchange: NoExchange,
) -> Tensor:
    parsed, running = parse_activation(activation), running_state(layer)[0]
    weight, bias = layer.weight, layer.bias
    check_eps(layer.eps, True)
    check_operands(Operands(input, residual, weight, bias), running, training=True)
    return _SyncedNorm.apply(input, residual, weight, bias, running, layer.eps, parsed, exchange)


_synced_outside_compile = torch._disable_dynamo(synced_batch_norm)


class SyncBatchNorm(_FusedBatchNorm):
    """BatchNorm with the statistics of all ranks. Call it as `layer(input, residual=None, activation=None)`.

    It is no subclass of PyTorch's, which DistributedDataParallel refuses on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if input.size(1) == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    def forward(
        self, input: Tensor, residual: Tensor | None = None, activation: ActivationLike = None
    ) -> Tensor:
        """`activation(norm(input) + residual)`. In training, every rank of the group must call it."""
        distributed = self.training and dist.is_available() and dist.is_initialized()
        size = dist.get_world_size(self.process_group) if distributed else 1
        if size == 1 or isinstance(input, Proxy):
            return super().forward(input, residual, activation)
        if size < 1:
            raise ValueError("this rank is not a member of the layer's process_group")
        self._check_input_dim(input)
        run = _synced_outside_compile if torch.compiler.is_compiling() else synced_batch_norm
        return run(self, input, residual, activation, GroupExchange(self.process_group, size))
