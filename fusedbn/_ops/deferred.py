"""A BatchNorm whose result is not stored: the one call that uses it normalises the input as it reads it.

That call is another BatchNorm, which adds it as a residual, or `apply_gate`. Its mean over each plane may be
taken first, as in squeeze-excite. Backward then needs both gradients, so the gate's backward forms none of
full size. It hands on its own, and gives the gate and its sums for each plane as the gradient of `sums`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedbn._ops import measured
from fusedbn._ops.activations import NO_ACTIVATION, Activation, add_and_activate
from fusedbn._ops.differentiable_backward import replay
from fusedbn._ops.normalize import new_real, normalize
from fusedbn._ops.operands import STATS_ROWS, Operands, Running, arguments_of
from fusedbn._ops.wide_math import widen
from fusedbn.extensions.loader import OPS


class Deferred(NamedTuple):
    """Without `stats` the kernels did not serve, and `value` is the result itself."""

    use: str
    gates: list[bool]  # an entry for each that was applied
    value: Tensor  # the BatchNorm's input, but with the gradient of its result
    mean: Tensor | None = None  # of each plane, as a matrix
    stats: Tensor | None = None
    sums: Tensor | None = None  # it has no values
    operands: Operands | None = None
    eps: float = 0.0

    def require_use(self, *uses: str) -> None:
        if self.use not in uses:
            raise ValueError(f"this result was deferred for {self.use!r}, not for {uses[0]!r}")


def defer(operands: Operands, running: Running, training: bool, eps: float, use: str) -> Deferred:
    """`use` is "residual", "gate", or "mean", after which a gate may follow."""
    if use == "residual":
        serves = operands.activation == NO_ACTIVATION and measured.can_measure(operands, training)
    else:
        serves = measured.planes_serve(operands, training)
    if not serves:
        output = normalize(operands, running, training, eps)
        return Deferred(use, [], output, output.mean(list(range(2, output.dim()))) if use == "mean" else None)
    stats = measured.measure(operands, running, eps)
    value, sums, mean = _Defer.apply(*operands[: measured.TAKEN], operands.activation, stats, eps, use)
    return Deferred(use, [], value, mean, stats, sums, operands, eps)


def apply_gate(deferred: Deferred, gate: Tensor, residual: Tensor | None) -> Tensor:
    """`result * gate + residual`."""
    deferred.require_use("gate", "mean")
    if deferred.gates:  # Backward could not tell their gradients apart.
        raise ValueError("a deferred result takes only one gate")
    deferred.gates.append(True)
    value, operands = deferred.value, deferred.operands
    if operands is not None:
        state = operands.activation, deferred.stats, deferred.eps, *operands[: measured.TAKEN]
        # PyTorch keeps none of a frozen norm's operands, so a program may change them before backward.
        others_trained = gate.requires_grad or (residual is not None and residual.requires_grad)
        is_frozen = torch.is_grad_enabled() and others_trained and not value.requires_grad
        if _kernels_take(value, gate, residual) and not is_frozen:
            return _Gate.apply(value, deferred.sums, gate, residual, *state)
        ones = along_planes(value.new_ones(value.size(0), 1), value)
        value = _Gate.apply(value, deferred.sums, ones, None, *state)
    return value * gate if residual is None else value * gate + residual


def _kernels_take(value: Tensor, gate: Tensor, residual: Tensor | None) -> bool:
    """A gate for each sample or plane, and nothing to promote or broadcast."""
    if residual is not None and (residual.dtype != value.dtype or residual.shape != value.shape):
        return False
    if gate.dtype != value.dtype or gate.dim() != value.dim() or gate.size(0) != value.size(0):
        return False
    return all(size == 1 for size in gate.shape[2:]) and gate.size(1) in (1, value.size(1))


def normalize_for_inductor(operands: Operands, running: Running, training: bool, eps: float) -> Tensor:
    """Only the statistics come from a kernel, so Inductor can fuse the rest. It has no backward."""
    if not measured.can_measure(operands, training):
        return normalize(operands, running, training, eps)
    input, stats = operands.input, measured.measure(operands, running, eps)
    mean, scale, shift = (
        stats[STATS_ROWS.index(row)].view(-1, *[1] * (input.dim() - 2)) for row in ("mean", "scale", "shift")
    )
    return add_and_activate((input - mean) * scale + shift, None, operands.activation).to(input.dtype)


def along_planes(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.reshape(*matrix.shape, *[1] * (like.dim() - 2))


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        *taken, activation, stats, eps, use = arguments
        operands = Operands(*taken, activation=activation)  # type: ignore[misc]
        input = operands.input
        measured.keep(ctx, operands, eps, stats)
        sums = (
            None if use == "residual" else new_real(input, input.size(0), measured.PLANE_SUMS, input.size(1))
        )
        mean = OPS._plane_mean.default(*arguments_of(operands), stats) if use == "mean" else None
        return input.detach(), sums, mean

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad, sums, mean_grad), (operands, (stats,)) = grads, measured.kept(ctx)
        input, leading, wanted = operands.input, arguments_of(operands), measured.wanted_by(ctx)
        if grad is None and mean_grad is None:
            return measured.in_order(ctx, [])
        if measured.needs_more_than_kernels(*grads):
            terms = [] if grad is None else [grad if sums is None else grad * along_planes(sums[:, 0], input)]
            if mean_grad is not None:
                share = input.size(0) * input.size(1) / input.numel()
                terms.append(along_planes(mean_grad * share, input).expand(input.shape))
            return measured.backward_by_aten(ctx, operands, stats, sum(terms[1:], terms[0]).to(input.dtype))
        if sums is None and mean_grad is None:
            found = OPS._backward.default(*leading, grad, None, stats, None, True, ctx.eps, wanted)
        else:
            sums = OPS._gate_sums.default(*leading, stats, None, grad)[1] if sums is None else sums
            found = OPS._gate_backward.default(*leading, stats, grad, sums, mean_grad, ctx.eps, wanted)
        return measured.in_order(ctx, found)


class _Gate(torch.autograd.Function):
    """It takes the operands too, but only so that the gate's gradient can be differentiated again."""

    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        sums: Tensor,
        gate: Tensor,
        residual: Tensor | None,
        activation: Activation,
        stats: Tensor,
        eps: float,
        *taken: Any,
    ) -> Tensor:
        operands = Operands(*taken, activation=activation)  # type: ignore[misc]
        measured.keep(ctx, operands, eps, stats, gate)
        return OPS._gate.default(*arguments_of(operands._replace(residual=residual)), stats, gate, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return measured.in_order(ctx, [])
        operands, (stats, gate) = measured.kept(ctx)
        if measured.needs_more_than_kernels(grad):
            terms = widen(grad, grad) * replay(operands, stats, True, ctx.eps)
            gate_grad = terms.sum(list(range(2, grad.dim())))
            sums = (
                gate.reshape(gate.size(0), 1, -1)
                .expand(-1, measured.PLANE_SUMS, grad.size(1))
                .to(stats.dtype)
            )
        else:
            gate_grad, sums = OPS._gate_sums.default(*arguments_of(operands), stats, gate, grad)
        wants_gate, wants_residual = ctx.needs_input_grad[2:4]
        gate_grad = along_planes(gate_grad, grad).sum_to_size(gate.shape).to(gate.dtype)
        others = [None] * (3 + measured.TAKEN)
        return grad, sums, gate_grad if wants_gate else None, grad if wants_residual else None, *others
