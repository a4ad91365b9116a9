"""Measures a tensor's error against float64, and bounds it by the reference's own."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# How many times the reference's own error a model may have.
ERROR_FACTOR = 4
# And how many times the effect of ties. Some of the ties can do a little more than all of them together.
TIE_FACTOR = 1.5
_CHUNK_ELEMENTS = 1 << 25


class Norms(NamedTuple):
    """The largest magnitude shows a few wrong elements; the root mean square a slight error in all."""

    largest: float = 0.0
    rms: float = 0.0

    def pooled(self, other: "Norms") -> "Norms":
        return Norms(max(self.largest, other.largest), max(self.rms, other.rms))


_ZERO = Norms()


def rounding_floor(dtype: torch.dtype) -> float:
    """The relative error that is accepted even where the reference happens to be exact."""
    if not dtype.is_floating_point:
        return 0.0
    if dtype == torch.float64:
        return 1e-9  # the reference is the oracle itself here, so its own error cannot be seen
    return torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)


@dataclass
class Comparison:
    """One quantity's errors, pooled over the steps of a stage so that one lucky draw sets no bound."""

    stage: str
    quantity: str
    computed_in: torch.dtype | None = None  # under autocast, a float32 result has 16-bit errors
    floor: float = 0.0
    size: Norms = _ZERO
    error: Norms = _ZERO
    reference_error: Norms = _ZERO
    allowance: Norms = _ZERO  # absolute error accepted on top of the bound
    ties: Norms = _ZERO  # what ties that rounding can decide do to a gradient
    gain: float = 0.0  # the part of the error that is a multiple of the exact value

    def add(self, actual: Tensor, reference: Tensor, exact: Tensor) -> None:
        self.floor = rounding_floor(reference.dtype)
        if self.floor and self.computed_in:
            self.floor = max(self.floor, rounding_floor(self.computed_in))
        if exact.numel() == 0:
            return
        tensors = [torch.atleast_1d(tensor.detach()) for tensor in (actual, reference, exact)]
        rows = max(1, _CHUNK_ELEMENTS * len(tensors[0]) // exact.numel())
        parts = torch.stack([_sums(*chunk) for chunk in zip(*(t.split(rows) for t in tensors), strict=True)])
        parts = parts.cpu().nan_to_num(math.inf, math.inf, -math.inf)
        largest, squares = parts[:, :3].amax(0).tolist(), parts[:, 3:6].square().sum(0).tolist()
        size, error, reference_error = (
            Norms(top, math.sqrt(total / exact.numel())) for top, total in zip(largest, squares, strict=True)
        )
        if error.rms > self.error.rms and squares[0] > 0:
            self.gain = parts[:, 6].sum().item() / squares[0]
        self.size = self.size.pooled(size)
        self.error = self.error.pooled(error)
        self.reference_error = self.reference_error.pooled(reference_error)

    @property
    def limit(self) -> Norms:
        columns = zip(self.reference_error, self.size, self.ties, self.allowance, strict=True)
        return Norms(
            *(
                max(ERROR_FACTOR * own, self.floor * size, TIE_FACTOR * ties) + extra
                for own, size, ties, extra in columns
            )
        )

    @property
    def share_of_limit(self) -> float:
        """Above 1, the quantity is wrong."""
        return max(_ratio(error, limit) for error, limit in zip(self.error, self.limit, strict=True))

    @property
    def cancels(self) -> bool:
        """Whether the value is what little is left of far larger terms, so that the reference's is noise."""
        return self.reference_error.largest > 100 * self.floor * self.size.largest

    def relative(self, norms: Norms) -> Norms:
        return Norms(*(_ratio(value, size) for value, size in zip(norms, self.size, strict=True)))

    def record(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "quantity": self.quantity,
            "size": self.size._asdict(),
            "error": self.error._asdict(),
            "reference_error": self.reference_error._asdict(),
            "limit": self.limit._asdict(),
            "share_of_limit": self.share_of_limit,
        }


def allow_for_cancellation(of_parameters: list[Comparison]) -> None:
    """The gradient of a bias or a scale ahead of BatchNorm is all but zero, and its error is noise.

    It is held to the rounding of the model's largest parameter gradient instead of its own.
    """
    largest = max((comparison.size.largest for comparison in of_parameters), default=0.0)
    for comparison in of_parameters:
        # In float64 the reference is the oracle, so its noise cannot be seen.
        is_noise = comparison.cancels or comparison.reference_error.largest == 0
        noise = comparison.floor * largest if is_noise else 0.0
        comparison.allowance = Norms(noise, noise)


def norms_of(tensor: Tensor) -> Norms:
    if tensor.numel() == 0:
        return _ZERO
    values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0, 0, 0)
    largest, length = (torch.linalg.vector_norm(values, order).item() for order in (math.inf, 2))
    return Norms(largest, length / math.sqrt(tensor.numel()))


def _ratio(value: float, unit: float) -> float:
    if value == 0:
        return 0.0
    return value / unit if unit > 0 else math.inf


def _sums(actual: Tensor, reference: Tensor, exact: Tensor) -> Tensor:
    exact = exact.double()
    columns = [exact, actual.double() - exact, reference.double() - exact]
    if not columns[2].sum().isfinite():
        # Where the reference overflows there is no error to bound by. Where float64 does, so must the model.
        judged = columns[2].isfinite()
        hidden = ~exact.isfinite() & ~reference.isfinite() & actual.isfinite()
        columns = [column.where(judged, 0) for column in columns]
        columns[1].masked_fill_(hidden, math.inf)
    norms = [torch.linalg.vector_norm(column, order) for order in (math.inf, 2) for column in columns]
    return torch.stack([*norms, (columns[0] * columns[1]).sum()])
