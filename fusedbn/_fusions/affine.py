"""A scale or a shift, by a number or for each channel, where it folds into BatchNorm's own coefficients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._graph.nodes import bind, example, is_in_place, operation, tensor, usual_size
from fusedbn._graph.site import Mismatch, Site, follower, require_alike
from fusedbn._ops.activations import NO_ACTIVATION
from fusedbn._ops.checks import real_type

# For each step, the operation's name, and its number or per-channel tensor.
Arithmetic = Sequence[tuple[str, Any]]

SCALES = ("mul", "div")
# Well within float32, in which the coefficients are folded.
_LARGEST = 2.0**60


def after(site: Site) -> Site | None:
    """Any run of them, up to the residual or the activation, changes only the weight and the bias."""
    if site.residual is not None or site.activation != NO_ACTIVATION or len(site.last.users) != 1:
        return None
    node = follower(site.last)
    found = _step(node)
    if found is None or found[0] is not site.last:
        return None
    require_alike(node, site.last)
    return site.joined(node, after=(*site.after, found[1]))


def before(site: Site) -> Site | None:
    """The kernels take `(x + shift) * scale`. A shift after a scale would need a division by it."""
    node = site.leader()
    found = None if node is None else _step(node)
    takes_scale = not has_shift(site) and site.first_activation == NO_ACTIVATION
    if node is None or found is None or (found[1][0] in SCALES and not takes_scale):
        return None
    source, step = found
    require_alike(node, source)
    # Backward will read it, and PyTorch's own operations would not have.
    if not site.memory.ends_at(source, node):
        raise Mismatch("what is scaled or shifted before it has other uses")
    return site.joined(node, input=source, before=(step, *site.before))


def has_shift(site: Site) -> bool:
    return any(name in ("add", "sub") for name, _ in site.before)


def _step(node: fx.Node) -> tuple[fx.Node, tuple[str, Any]] | None:
    """The large operand, and the operation with its small one."""
    name = operation(node)
    given = bind(node, "input", "other") if name in ("add", "sub", "mul", "div") else None
    if given is None or name is None or tensor(node) is None:
        return None
    orders = [(given["input"], given["other"])]
    if name in ("add", "mul") and not is_in_place(node):
        orders.append((given["other"], given["input"]))
    for source, factor in orders:
        if isinstance(factor, int | float):
            folds = 1 / _LARGEST < abs(factor) < _LARGEST or (factor == 0 and name != "div")
        else:
            folds = name != "div" and is_per_channel(factor, node)  # a divisor may hold a zero
        if folds and source is not factor and tensor(source) is not None:
            return source, (name, factor)
    return None


def is_per_channel(factor: Any, node: fx.Node) -> bool:
    vector, result = tensor(factor), example(node)
    if vector is None or vector.device != result.device or not vector.is_floating_point():
        return False
    channel = vector.dim() - result.dim() + 1
    # Dynamo never makes a size of 1 symbolic.
    return all(usual_size(size) == 1 for place, size in enumerate(vector.shape) if place != channel)


def fold_after(
    steps: Arithmetic, scale: Tensor | None, shift: Tensor | None, input: Tensor, channels: int
) -> tuple[Tensor | None, Tensor | None]:
    """The coefficients of `x * scale + shift` followed by the steps, in the statistics' type or a wider."""
    if not steps:
        return scale, shift
    dtype = real_type(input)
    # The products keep their factors for backward, and PyTorch's layer would not have kept these.
    copy = torch.is_grad_enabled() and any(name == "mul" and isinstance(by, Tensor) for name, by in steps)
    scale, shift = (
        None if given is None else given.to(torch.promote_types(given.dtype, dtype), copy=copy)
        for given in (scale, shift)
    )
    for name, operand in steps:
        if isinstance(operand, Tensor):
            operand = operand.reshape(-1) if operand.dim() > 1 else operand
            operand = operand.to(dtype) if operand.element_size() > dtype.itemsize else operand
        if name in SCALES:
            operand = 1 / operand if name == "div" else operand
            scale = (input.new_ones(channels, dtype=dtype) if scale is None else scale) * operand
            shift = None if shift is None else shift * operand
        else:
            shift = input.new_zeros(channels, dtype=dtype) if shift is None else shift
            shift = shift + operand if name == "add" else shift - operand
    return scale, shift


def fold_before(
    steps: Arithmetic, shift: Tensor | None, input: Tensor, channels: int
) -> tuple[Tensor | None, Tensor | None]:
    """The coefficients of `(x + shift) * scale`. No shift comes after a scale."""
    scale, _ = fold_after([step for step in steps if step[0] in SCALES], None, None, input, channels)
    _, shift = fold_after([step for step in steps if step[0] not in SCALES], None, shift, input, channels)
    return scale, shift
