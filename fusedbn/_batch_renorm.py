"""Batch Renormalization layers (Ioffe, 2017)."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fusedbn._batch_norm import trace_as_leaf
from fusedbn._ops.activations import ActivationLike, parse_activation
from fusedbn._ops.normalize import check_limits, normalize
from fusedbn._ops.operands import Operands, Running
from fusedbn._torch import BatchNormBase

_Layer = TypeVar("_Layer", bound="AnyBatchRenorm")


class RenormSchedule(NamedTuple):
    """Plain BatchNorm for `warmup` steps, then limits that grow linearly. The defaults are the paper's."""

    warmup: int = 5_000
    rmax_step: int = 40_000
    dmax_step: int = 25_000


def _check_schedule(schedule: Sequence[int]) -> None:
    if len(schedule) != 3 or not 0 <= schedule[0] < min(schedule[1], schedule[2]):
        raise ValueError(
            f"schedule must be (warmup, rmax_step, dmax_step), with both steps after a warmup of 0 or more, "
            f"but is {schedule}"
        )


class AnyBatchRenorm(nn.Module):
    """Batch Renormalization of input with any number of dimensions.

    It is no subclass of BatchNorm, so that tools which replace or fold those leave it alone.
    """

    _input_dims: tuple[int, ...] = ()
    running_mean: Tensor
    running_std: Tensor
    num_batches_tracked: Tensor
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.01,
        affine: bool = True,
        rmax: float = 3.0,
        dmax: float = 5.0,
        *,
        schedule: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_limits(rmax, dmax)
        if schedule is not None:
            _check_schedule(schedule)
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.rmax = rmax
        self.dmax = dmax
        self.schedule = None if schedule is None else RenormSchedule(*schedule)
        blank = torch.empty(num_features, device=device, dtype=dtype)
        self.register_parameter("weight", nn.Parameter(blank.clone()) if affine else None)
        self.register_parameter("bias", nn.Parameter(blank.clone()) if affine and bias else None)
        self.register_buffer("running_mean", blank.clone())
        self.register_buffer("running_std", blank)
        self.register_buffer("num_batches_tracked", torch.zeros((), dtype=torch.long, device=device))
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        self.running_mean.zero_()
        self.running_std.fill_(1)
        self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @classmethod
    def from_batch_norm(
        cls: type[_Layer],
        bn: BatchNormBase,
        *,
        momentum: float | None = 0.01,
        rmax: float = 3.0,
        dmax: float = 5.0,
        schedule: Sequence[int] | None = None,
    ) -> _Layer:
        """A layer with copies of `bn`'s parameters, statistics and counter: in eval, the same function."""
        if bn.running_mean is None or bn.running_var is None:
            raise ValueError("from_batch_norm needs a BatchNorm that tracks running statistics")
        layer = cls(bn.num_features, bn.eps, momentum, bn.affine, rmax, dmax, schedule=schedule)
        for name in ("weight", "bias"):
            source = getattr(bn, name)
            copy = None if source is None else nn.Parameter(source.detach().clone(), source.requires_grad)
            layer.register_parameter(name, copy)
        layer.running_mean = bn.running_mean.clone()
        layer.running_std = (bn.running_var + bn.eps).sqrt()
        counter = layer.num_batches_tracked if bn.num_batches_tracked is None else bn.num_batches_tracked
        layer.num_batches_tracked = counter.to(bn.running_mean.device, copy=True)
        return layer.train(bn.training)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, activation: ActivationLike = None
    ) -> Tensor:
        """`activation(renorm(input) + residual)`, in one kernel each way."""
        if isinstance(input, Proxy):
            return trace_as_leaf(self, input, residual, activation)
        if self._input_dims and input.dim() not in self._input_dims:
            expected = " or ".join([f"{dims}D" for dims in self._input_dims])
            raise ValueError(f"expected {expected} input (got {input.dim()}D input)")
        limits = [self.rmax, self.dmax]
        if self.schedule is not None:
            _check_schedule(self.schedule)
            limits += [float(step) for step in self.schedule]
        counter = self.num_batches_tracked if self.training else None
        running = Running(self.running_mean, self.running_std, counter, self.momentum)
        parsed = parse_activation(activation)
        operands = Operands(input, self.weight, self.bias, residual=residual, activation=parsed)
        return normalize(operands, running, self.training, self.eps, limits)

    def extra_repr(self) -> str:
        names = ("eps", "momentum", "affine", "rmax", "dmax", "schedule")
        return ", ".join([str(self.num_features), *(f"{name}={getattr(self, name)}" for name in names)])


class BatchRenorm1d(AnyBatchRenorm):
    """Batch Renormalization of (N, C) or (N, C, L) input."""

    _input_dims = (2, 3)


class BatchRenorm2d(AnyBatchRenorm):
    """Batch Renormalization of (N, C, H, W) input."""

    _input_dims = (4,)


class BatchRenorm3d(AnyBatchRenorm):
    """Batch Renormalization of (N, C, D, H, W) input."""

    _input_dims = (5,)
