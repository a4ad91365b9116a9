"""A convolution or a Linear before the BatchNorm. Its bias folds, and the product may never be stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fusedbn._fusions.affine import has_shift
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import bind, example, nodes_in, operation, tensor, usual_size
from fusedbn._graph.operations import FUSED
from fusedbn._graph.site import FusedCall, Mismatch, Site, require_stock
from fusedbn._norm import Operands, Source
from fusedbn._patches import replaced_part

_MODULES = {"conv1d": nn.Conv1d, "conv2d": nn.Conv2d, "conv3d": nn.Conv3d, "linear": nn.Linear}
_MODULES |= {f"conv_transpose{rank}d": getattr(nn, f"ConvTranspose{rank}d") for rank in (1, 2, 3)}
_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED_GEOMETRY = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}

# Called from Python, the depthwise and stored 1x1 kernels cost the host about 0.2 ms more than cuDNN and a
# layer do. A smaller input does not win that back.
FEWEST_ELEMENTS_UNTRACED = 2**25

Produced = tuple[Operands, Source]  # what the norm is then given


class Geometry(NamedTuple):
    """The settings of a convolution, as PyTorch's functions take them."""

    stride: int | Sequence[int]
    padding: int | Sequence[int] | str
    dilation: int | Sequence[int]
    groups: int


class Convolution(NamedTuple):
    """What a producer is offered: a convolution that suits its input, and whose result suits the norm."""

    weight: Tensor
    geometry: Geometry
    shape: list[int]  # of the result
    dtype: torch.dtype


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any) -> Tensor:
    """By PyTorch."""
    return (F.conv1d, F.conv2d, F.conv3d)[weight.dim() - 3](input, weight, bias, *settings)


def is_worth_the_host(elements: int, traced: bool) -> bool:
    return traced or elements >= FEWEST_ELEMENTS_UNTRACED


def usual_rows(shape: Sequence[int]) -> int:
    """A batch's positions, for a rule of speed. The plane counts as it was when traced.

    Or images of varying sizes would compile the graph again at each threshold of each layer. The batch does
    get its guard, so that the choices for an epoch's last and smaller one do not serve the others.
    """
    return shape[0] * usual_size(math.prod(shape[2:]))


def weighted_elements(input: Tensor, weight: Tensor) -> int:
    """For `is_worth_the_host`. What a 1-D convolution saves grows with its window."""
    return usual_size(input.numel()) * (max(usual_size(weight.size(2)) // 4, 1) if weight.dim() == 3 else 1)


def product_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The product's type. None if PyTorch may refuse these tensors, or the bias cannot be folded."""
    device = input.device
    types = [input.dtype, weight.dtype, weight.dtype if bias is None else bias.dtype]
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        lower = torch.get_autocast_dtype(device.type)
        if types[2] not in (lower, torch.float32, torch.float64):
            return None
        types = [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in types]
    suits = (
        types[0] == types[1] == types[2]
        and types[0].is_floating_point
        and weight.device == device
        and input.layout == weight.layout == torch.strided
        and (bias is None or (bias.device == device and bias.shape == weight.shape[:1]))
    )
    return types[0] if suits else None


def before(site: Site) -> Site | None:
    node, name = site.input, operation(site.input) or ""
    if site.product is not None or name not in _MODULES:
        return None
    # A shift joins the product's bias in the statistics' type, which a 16-bit product would refuse.
    if has_shift(site) and site.output.element_size() == 2:
        return None
    if site.leader() is None:
        raise Mismatch(f"the result of {name} has other uses")
    require_stock(_MODULES[name])
    found = product_at(node)
    return None if found is None else site.joined(node, input=found[0], product=found[1])


def why_in_cudnn(call: FusedCall) -> str:
    weight, (_, _, _, groups, *transposed) = example(call["product"][0]), call["product"][2]
    outputs, inputs, *window = map(usual_size, weight.shape)
    is_1x1, is_depthwise = max(window) == groups == 1, inputs == 1 < groups == outputs
    if transposed or not (is_1x1 or is_depthwise):
        return "the convolution is neither 1x1 nor depthwise"
    if is_1x1 and (call.output.element_size() != 2 or outputs % 8 or inputs % 8):
        return "a 1x1 convolution needs 16-bit data and a multiple of 8 channels"
    if len(window) > 1 and not runs_channels_last(call.node):
        return "the convolution does not run channels-last"
    return "cuDNN is faster at this size, or the convolution's settings are not supported"


def convolution_after(call: FusedCall, source: fx.Node) -> tuple[fx.Node, Tensor, Geometry] | None:
    """The result's one user, if that only convolves it, with that convolution's fake weight and settings.

    `source` is the call's node, or a gate after it.
    """
    user = next(iter(source.users)) if len(source.users) == 1 else None
    if user is None or (found := convolution_at(user)) is None:
        return None
    if not call.needs_kernels and operation(user) != FUSED:  # A written file leaves that one to its layer.
        return None
    weight = example(found[1][0])
    if not is_worth_the_host(weighted_elements(call.output, weight), call["traced"]):
        return None
    is_only_input = found[0] is source and nodes_in(user.args, user.kwargs).count(source) == 1
    return (user, weight, Geometry(*found[1][2])) if is_only_input else None


def convolution_at(node: fx.Node) -> tuple[fx.Node, tuple[Any, ...]] | None:
    """`product_at`, for a convolution that is not transposed. It may be that of a fused call."""
    found: Any = None
    if operation(node) == FUSED and node.kwargs["product"] is not None:
        found = node.kwargs["input"], node.kwargs["product"]
    elif (name := operation(node)) in ("conv1d", "conv2d") and not replaced_part(_MODULES[name]):
        found = product_at(node)
    return found if found is not None and len(found[1][2]) == len(Geometry._fields) else None


def product_at(node: fx.Node) -> tuple[fx.Node, tuple[Any, ...]] | None:
    """For a convolution or a Linear: its input, and its weight, bias and settings."""
    name = operation(node) or ""
    settings = {} if name == "linear" else _TRANSPOSED_GEOMETRY if "transpose" in name else _GEOMETRY
    given = bind(node, "input", "weight", bias=None, **settings)
    if given is None or any(tensor(operand) is None for operand in node.all_input_nodes):
        return None
    input, weight = tensor(given["input"]), tensor(given["weight"])
    geometry = tuple(given[key] for key in settings)
    # Otherwise BatchNorm's channels are not the product's.
    if input is None or weight is None or input.dim() != weight.dim() or nodes_in(geometry):
        return None
    return given["input"], (given["weight"], given["bias"], geometry)
