"""The single layers that the grids time: BatchNorm of any rank with a residual and an activation."""

from typing import Any

import torch
from torch import Tensor, nn

import fusedbn
from fusedbn._bench.suites.case import Case, Data, Task
from fusedbn._bench.suites.tasks import BnAddRelu
from fusedbn._norm.source import Exchange
from fusedbn._sync import run_synced

_ACTIVATION_NAMES = {"relu": "ReLU", "leaky_relu": "LeakyReLU", "silu": "SiLU"}


class Layer(Task):
    def __init__(self, activation: str | None = None, residual: bool = False) -> None:
        self.activation = activation
        self.residual = residual
        self.name = "BN" + "+add" * residual + (f"+{_ACTIVATION_NAMES[activation]}" if activation else "")
        self.live_tensors = 7 if activation or residual else 4

    def reference(self, case: Case) -> nn.Module:
        return _Stock(_batch_norm(nn, case), self.activation)

    def ours(self, case: Case) -> nn.Module:
        return _Fused(_batch_norm(fusedbn, case), self.activation)

    def inputs(self, case: Case, data: Data) -> list[Any]:
        return BnAddRelu().inputs(case, data) if self.residual else super().inputs(case, data)


class OneRank(Layer):
    """What one rank of SyncBatchNorm computes, with the collectives left out on both sides."""

    def __init__(self) -> None:
        super().__init__("relu", residual=True)

    def eager(self, case: Case) -> nn.Module:
        return _Stock(_StockOneRank(case.shape[1]), self.activation)

    def ours(self, case: Case) -> nn.Module:
        return _FusedOneRank(case.shape[1])


def _batch_norm(library: Any, case: Case) -> nn.Module:
    return getattr(library, f"BatchNorm{max(1, len(case.shape) - 2)}d")(case.shape[1])


class _Stock(nn.Module):
    def __init__(self, bn: nn.Module, activation: str | None) -> None:
        super().__init__()
        self.bn = bn
        self.activation = getattr(nn.functional, activation) if activation else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.bn(x) if residual is None else self.bn(x) + residual
        return self.activation(y) if self.activation else y


class _Fused(nn.Module):
    def __init__(self, bn: nn.Module, activation: str | None) -> None:
        super().__init__()
        self.bn = bn
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.bn(x, residual, self.activation)


class _FusedOneRank(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = fusedbn.SyncBatchNorm(channels)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        if not self.training:
            return self.bn(x, residual, "relu")
        return run_synced(self.bn, x, residual, "relu", exchange=Exchange())


class _StockOneRank(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        return _StockSyncKernels.apply(input, self.weight, self.bias, self)


class _StockSyncKernels(torch.autograd.Function):
    """The five kernels of torch.nn.SyncBatchNorm. Its packing of the messages is left out, in its favour."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Tensor:
        mean, invstd = torch.batch_norm_stats(x, layer.eps)
        counts = mean.new_full((1,), x.numel() // x.shape[1])
        running = layer.running_mean, layer.running_var
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, mean[None], invstd[None], *running, layer.momentum, layer.eps, counts
        )
        ctx.save_for_backward(x, weight, mean, invstd, counts.int())
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, layer.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, invstd, counts = ctx.saved_tensors
        sum_dy, sum_dy_xmu, dweight, dbias = torch.batch_norm_backward_reduce(
            dy, x, mean, invstd, weight, True, True, True
        )
        dx = torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts)
        return dx, dweight, dbias, None
