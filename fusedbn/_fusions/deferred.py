"""A norm whose consumer is a later call: another norm that adds it, a gate, a mean or a convolution.

The buffers move at once. The later call is given a stand-in, which holds the norm's *input* but has the place
of its *result* in autograd's graph. So it hands back the result's gradient, as it would for a stored tensor.
A convolution with no gate before it needs none: it is the only consumer, and takes the norm's steps itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedbn._fusions.planes import planes_serve
from fusedbn._norm import Normalized, Operands, Source, layer_kernels, normalize, normalized, why_stored
from fusedbn._norm.consumer import Consumer, Steps, Tensors, consume, total_of
from fusedbn._norm.source import PLANE_SUMS, Unfinished
from fusedbn._ops.activations import NO_ACTIVATION, Activation
from fusedbn._ops.dispatch import kernels_serve, lazy_extension
from fusedbn._ops.fakes import dense_like, fake_steps, new_real
from fusedbn._ops.operands import ONLY_INPUT, arguments_of
from fusedbn._ops.wide_math import along_planes, plane_dims
from fusedbn.extensions.loader import OPS


class Deferred(NamedTuple):
    """Without `normalized` the kernels did not serve, and `value` is the stored result."""

    use: str
    claims: list[bool]  # an entry for each gate or convolution that has taken it
    value: Tensor  # the stand-in
    # In squeeze-excite, the result's gradient is dy * gate plus the mean's share, which comes last. Storing
    # dy * gate until then would cost two passes. So the gate hands back dy as it is, and sends itself and its
    # sums over each plane as the "gradient" of this tensor, whose values are never read.
    mailbox: Tensor | None = None
    mean: Tensor | None = None  # of each plane, as a matrix
    normalized: Normalized | None = None
    gate: Tensor | None = None  # that a convolution is yet to apply
    # For a stored ReLU whose users must filter its gradient: its second name, once a convolution gives one.
    second_name: list[Tensor] | None = None
    strided: bool = (
        False  # Its shortcut is a 1x1 convolution of stride 2, which sends its gradient to a mailbox.
    )
    # For a `cat` that is not stored: its parts, and any norm of it. `value` then has only its shape and type.
    parts: Sequence[Any] = ()
    of_parts: Normalized | None = None

    def new_empty(self, *size: Any, **options: Any) -> Tensor:
        """Drop-path makes its mask so, from the result that it multiplies."""
        return self.value.new_empty(*size, **options)

    def require_use(self, *uses: str) -> None:
        if self.use not in uses:
            raise ValueError(f"this result was deferred for {self.use!r}, not for {uses[0]!r}")

    def claim(self, *uses: str) -> None:
        self.require_use(*uses)
        if self.claims:  # Backward could not tell their gradients apart.
            raise ValueError("a deferred result takes only one gate or convolution")
        self.claims.append(True)

    def as_residual(self) -> tuple[Tensor, Tensor | None]:
        """The operands `residual` and `residual_coefficients`."""
        self.require_use("residual")
        return self.value, None if self.normalized is None else self.normalized.coefficients.detach()


def input_of(input: Deferred | Tensor) -> Tensor:
    """A tensor of its shape, type and format."""
    return input.value if isinstance(input, Deferred) else input


def defer(operands: Operands, source: Source, defer_for: str) -> Deferred:
    if defer_for not in ("residual", "gate", "mean", "convolution"):
        raise ValueError(f"defer_for must be residual, gate, mean or convolution, not {defer_for!r}")
    if defer_for == "residual":
        is_plain = operands.activation == NO_ACTIVATION and why_stored(operands) is None
        serves = is_plain and kernels_serve(operands.input, layer_kernels)
    elif defer_for == "convolution" and operands.input.dim() == 3:
        serves = why_stored(operands) is None and kernels_serve(operands.input, layer_kernels)
    else:
        serves = planes_serve(operands, gate_kernels)
    if not serves:
        output = normalize(operands, source)
        mean = output.mean(plane_dims(output)) if defer_for == "mean" else None
        return Deferred(defer_for, [], output, mean=mean)
    value = normalized(operands, source)
    if defer_for == "convolution":
        return Deferred(defer_for, [], value.operands.input, normalized=value)
    stand_in, mailbox, mean = consume(_StandIn(defer_for), value, *source.mailbox)
    return Deferred(defer_for, [], stand_in, mailbox, mean, value)


CONSUMERS = {"defer_for": defer}


class _StandIn(Consumer):
    def __init__(self, use: str) -> None:
        self.use = use

    def forward(self, value: Normalized, for_backward: bool, *_: Any) -> tuple[Tensors, Tensors]:
        input = value.operands.input
        mailbox = None if self.use == "residual" else _new_plane_sums(input)
        mean = OPS._plane_mean.default(*value.arguments()) if self.use == "mean" else None
        return [input.detach(), mailbox, mean], []

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        grad, sums, mean_grad = grads
        if sums is not None or mean_grad is not None:
            return backward_through_mean(steps, grad, sums, mean_grad)
        steps.run(OPS._store_backward.default, None, grad)
        return []

    def portable_backward(self, y: Tensor, saved: Tensors, *grads: Any) -> Tensors:
        grad, sums, mean_grad = grads
        if sums is not None:
            grad = grad * along_planes(sums[:, 0], y)
        if mean_grad is not None:
            mean_grad = along_planes(mean_grad * (mean_grad.numel() / y.numel()), y).expand(y.shape)
        return [total_of([grad, mean_grad]).to(y.dtype)]


def backward_through_mean(
    steps: Steps, grad: Tensor | None, sums: Tensor | None, mean_grad: Any, has_gate: bool = True
) -> Tensors:
    """`sums` are each plane's, if a kernel has taken them already. Gives any `Unfinished`.

    Only with them and `has_gate` is `grad` the gradient after a gate. Otherwise it is the result's own.
    """
    if sums is not None and grad is not None and steps.may_hand_over():
        gated = (sums, mean_grad) if has_gate else ()  # Without, the producer need not load a gate of ones.
        return steps.hand_over(OPS._gate_backward.default, (grad, sums, mean_grad), grad, *gated)
    if sums is None:
        sums = OPS._gate_sums.default(*steps.value.arguments(), None, grad)[1]
    steps.run(OPS._gate_backward.default, grad, sums, mean_grad)
    return []


def finished(input: Tensor, activation: Activation, sent: Unfinished) -> Tensor:
    """The second step in a pass of its own, for a producer that needs the whole gradient after all."""
    kind, parameter, grad, coefficients, totals, plane_sums, mean_grad = sent.arguments(activation)
    leading = *arguments_of(Operands(input, activation=(kind, parameter))), coefficients
    resuming = [totals], True, 0.0, ONLY_INPUT
    if plane_sums is None:
        return OPS._store_backward.default(*leading, None, grad, *resuming)[0]
    return OPS._gate_backward.default(*leading, grad, plane_sums, mean_grad, *resuming)[0]


def _new_plane_sums(input: Tensor) -> Tensor:
    return new_real(input, input.size(0), PLANE_SUMS, input.size(1))


def _fake_plane_values(tensors: list[Any], *_: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape[:2])


_FAKES: Any = {
    "_plane_mean": _fake_plane_values,
    "_gate": lambda tensors, *_: dense_like(tensors[0]),
    "_gate_sums": lambda tensors, *_: (_fake_plane_values(tensors), _new_plane_sums(tensors[0])),
    "_gate_backward": fake_steps,
}
gate_kernels = lazy_extension("gate", _FAKES)
