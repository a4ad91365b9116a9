"""Batch Renormalization layers (Ioffe, 2017)."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fusedbn._batch_norm import trace_as_leaf
from fusedbn._norm import Operands, Running, Source, exchange_within, normalize_as_one_node
from fusedbn._ops.activations import ActivationLike, parse_activation
from fusedbn._ops.checks import check_limits
from fusedbn._torch import BatchNormBase

_Layer = TypeVar("_Layer", bound="AnyBatchRenorm")
# sb3-contrib's names in a checkpoint, and torchrl's for the same. Both keep a variance, without eps.
SB3_NAMES = {
    "scale": "weight",
    "ra_mean": "running_mean",
    "ra_var": "running_var",
    "steps": "num_batches_tracked",
}
_DEFAULT_EPS = 1e-5


class _Steps(NamedTuple):
    warmup: int
    rmax_step: int
    dmax_step: int


class RenormSchedule(_Steps):
    """Plain BatchNorm for `warmup` steps, then limits that grow linearly until they are full at their steps.

    The defaults are the paper's: 5000, 40000 and 25000. Where the warmup is longer than a default step, that
    limit is full as soon as the warmup ends.
    """

    __slots__ = ()

    def __new__(
        cls, warmup: int = 5_000, rmax_step: int | None = None, dmax_step: int | None = None
    ) -> "RenormSchedule":
        rmax_step = max(warmup, 40_000) if rmax_step is None else rmax_step
        dmax_step = max(warmup, 25_000) if dmax_step is None else dmax_step
        return super().__new__(cls, warmup, rmax_step, dmax_step)


def _check_schedule(schedule: Sequence[int]) -> None:
    if len(schedule) != 3 or not 0 <= schedule[0] <= min(schedule[1], schedule[2]):
        rule = "(warmup, rmax_step, dmax_step), with a warmup of 0 or more and no step before it"
        raise ValueError(f"schedule must be {rule}, but is {schedule}")


class AnyBatchRenorm(nn.Module):
    """Batch Renormalization of input with any number of dimensions.

    It is no subclass of BatchNorm, so that tools which replace or fold those leave it alone. With `sync`, a
    training call takes its statistics from the batches of all ranks in `process_group`.
    """

    # Also for layers that were pickled without them.
    sync: bool = False
    process_group: Any = None

    _input_dims: tuple[int, ...] = ()
    running_mean: Tensor
    running_std: Tensor
    num_batches_tracked: Tensor
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_features: int,
        eps: float = _DEFAULT_EPS,
        momentum: float | None = 0.01,
        affine: bool = True,
        rmax: float = 3.0,
        dmax: float = 5.0,
        *,
        schedule: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
        sync: bool = False,
        process_group: Any = None,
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
        self.sync = sync or process_group is not None
        self.process_group = process_group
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
        if not type(bn).forward.__module__.startswith(("torch.", "fusedbn.")):
            raise TypeError(f"{type(bn).__name__} has a forward of its own, which the new layer would lose")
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

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also reads the checkpoints of torchrl's and sb3-contrib's layers. `state` is PyTorch's own copy."""
        if f"{prefix}ra_var" in state:
            self._rename_from_sb3(state, prefix)
        if isinstance(state.get(f"{prefix}running_var"), Tensor) and f"{prefix}running_std" not in state:
            variance = state.pop(f"{prefix}running_var").detach()
            wide = variance.to(torch.promote_types(variance.dtype, self.running_std.dtype))
            state[f"{prefix}running_std"] = (wide + self.eps).sqrt()
        super()._load_from_state_dict(state, prefix, *rest)

    def _rename_from_sb3(self, state: dict[str, Any], prefix: str) -> None:
        if self.eps == _DEFAULT_EPS:
            warnings.warn(
                f"{prefix}ra_var is from sb3-contrib, whose eps is 1e-3 unless it was set. "
                f"A checkpoint does not hold eps, and this layer's is {self.eps}: "
                "give it the one that the model was trained with.",
                stacklevel=2,
            )
        for theirs, ours in SB3_NAMES.items():
            if prefix + theirs in state:
                state[prefix + ours] = state.pop(prefix + theirs)
        for unused in () if self.affine else ("weight", "bias"):
            state.pop(prefix + unused, None)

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
        exchange = exchange_within(self.process_group) if self.sync and self.training else None
        return normalize_as_one_node(operands, Source(running, self.training, self.eps, limits, exchange))

    def extra_repr(self) -> str:
        names = ("eps", "momentum", "affine", "rmax", "dmax", "schedule", *(["sync"] if self.sync else []))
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
