"""Each operation that the backend may run channels-last, over its settings."""

import functools
import itertools

import torch
import torch.nn.functional as F

from fusedbn._graph.movable import INTERPOLATIONS

# Odd and even sides. Some kernels take another way for fewer than 16 channels, or for whole vectors of them.
SHAPES = {4: [(2, 32, 9, 12), (3, 6, 11, 8)], 5: [(2, 32, 7, 8, 9), (3, 6, 8, 7, 7)]}


def over(function, **choices):
    combinations = itertools.product(*choices.values())
    return [functools.partial(function, **dict(zip(choices, chosen, strict=True))) for chosen in combinations]


def like(x, *shape):
    """Values that depend on no layout, and that have a gradient."""
    return (
        x.movedim(1, -1)
        .flatten()[:97]
        .repeat(torch.Size(shape).numel() // 97 + 1)[: torch.Size(shape).numel()]
        .view(shape)
    )


def convolve(x, size, groups, transposed=False, **settings):
    channels, rank = x.size(1), x.dim() - 2
    groups = channels if groups == "depthwise" else groups
    weight, bias = like(x, channels, channels // groups, *[size] * rank), like(x, channels)
    function = getattr(torch, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    return function(x, weight, bias, groups=groups, **settings)


def normalize(x, training, affine):
    mean, variance = (like(x, x.size(1)).detach().abs() + shift for shift in (0, 1))
    return F.batch_norm(x, mean, variance, *[like(x, x.size(1)) if affine else None] * 2, training)


def pad(x, sizes, **settings):
    return F.pad(x, (sizes * 3)[: 2 * (x.dim() - 2)], **settings)


def combine(x, name, other):
    operands = {
        "alike": lambda: x.flip(0),
        "contiguous": lambda: like(x, *x.shape),
        "channel": lambda: like(x, x.size(1), *[1] * (x.dim() - 2)),
        "plane": lambda: like(x, *x.shape[2:]),
    }
    return getattr(torch, name)(x.abs() + 1, operands[other]().abs() * 1.37 + 0.5)


def elementwise(x, name):
    special = {
        "clamp": lambda: x.clamp(-0.3, 0.7),
        "clamp_min": lambda: x.clamp_min(0.3),
        "clamp_max": lambda: x.clamp_max(0.3),
        "prelu": lambda: F.prelu(x, like(x, x.size(1))),
    }
    if name in special:
        return special[name]()
    return (getattr(F, name, None) or getattr(torch, name))(
        x.abs() + 1 if name in ("log", "sqrt", "rsqrt") else x
    )


def with_ties(x, pool):
    return pool(x - x.detach() + x.detach().round())


UNARY = """neg abs exp log sqrt rsqrt square clamp clamp_min clamp_max sigmoid tanh softplus hardtanh
hardsigmoid relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardswish"""


def cases(rank):
    """For tensors of this rank."""
    sides = rank - 2
    uneven = (3, 2, 4)[:sides]

    def pool(name):
        return getattr(F, f"{name}{sides}d")

    windows = {"kernel_size": [2, 3, 7, uneven], "stride": [None, 1, 2], "ceil_mode": [False, True]}
    paddings = [0, 1, (*[0] * (sides - 1), 1)]
    groups = [1, 2, "depthwise"]
    modes = [
        mode for mode in INTERPOLATIONS if mode not in (["trilinear"], ["bilinear", "bicubic"])[sides - 2]
    ]
    smooth = [mode for mode in modes if "linear" in mode or mode == "bicubic"]
    return [
        *over(elementwise, name=UNARY.split()),
        *over(
            combine,
            name=["add", "sub", "mul", "div", "pow", "maximum", "minimum"],
            other=["alike", "contiguous", "channel", "plane"],
        ),
        *over(convolve, size=[1, 3], groups=groups, stride=[1, 2], padding=[0, 2], dilation=[1, 2]),
        *over(convolve, size=[2, 5], groups=groups, padding=["same"]),
        *over(
            convolve,
            size=[2, 3],
            groups=groups,
            transposed=[True],
            stride=[2],
            padding=[0, 1],
            output_padding=[0, 1],
        ),
        *over(normalize, training=[False, True], affine=[False, True]),
        *over(pool("avg_pool"), **windows, padding=paddings, count_include_pad=[False, True]),
        *over(pool("avg_pool"), kernel_size=[3], stride=[2], padding=[0, 1], divisor_override=[5]),
        *over(pool("max_pool"), **windows, padding=paddings),
        *over(pool("max_pool"), kernel_size=[2, 3], stride=[1, 2], padding=[0, 1], dilation=[2, 3]),
        *over(with_ties, pool=over(pool("max_pool"), kernel_size=[3], stride=[1, 2], padding=[1])),
        *over(pool("adaptive_avg_pool"), output_size=[1, 2, 5, 16, uneven]),
        *over(pool("adaptive_max_pool"), output_size=[1, 2, 5, 16, uneven]),
        *over(F.interpolate, scale_factor=[2.0, 0.5, 1.7, 1.0], mode=modes),
        *over(F.interpolate, size=[1, 13, uneven], mode=smooth, align_corners=[False, True]),
        *over(F.interpolate, size=[5, 20], mode=smooth if rank == 4 else [], antialias=[True]),
        *over(pad, sizes=[(1, 1), (0, 3), (-1, 2)], mode=["constant", "reflect", "replicate", "circular"]),
        *over(F.pad, pad=[(1, 0) * rank, (2, 1)], value=[0.5]),
        *over(lambda x, dim, count: torch.cat([x, x * 2] * count, dim), dim=range(rank), count=[1, 70]),
        *over(torch.mean, dim=[0, 1, -1, (0, 2), tuple(range(2, rank))], keepdim=[False, True]),
        *over(torch.sum, dim=[0, 1, -1, (0, 2), tuple(range(2, rank))], keepdim=[False, True]),
    ]


def disagreement(case, x):
    """The largest relative difference between the layouts, in the result or its two derivatives.

    The gradient of the result may come in either layout, whatever the input's is.
    """

    def in_layout(tensor, rows):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if rows else tensor.contiguous()

    found, dy, weights = [], None, torch.randn_like(x)
    for input_in_rows, gradient_in_rows in itertools.product([False, True], repeat=2):
        leaf = in_layout(x, input_in_rows).detach().requires_grad_()
        y = case(leaf)
        dy = torch.randn_like(y) if dy is None else dy
        given = in_layout(dy, gradient_in_rows).detach().requires_grad_()
        found.append([y.detach(), *torch.autograd.grad(y, leaf, given, retain_graph=True)])
        if case.keywords.get("name") != "hardsigmoid":  # PyTorch has no second derivative of it.
            (slope,) = torch.autograd.grad(y, leaf, given, create_graph=True)
            second = in_layout(weights, gradient_in_rows)
            found[-1] += torch.autograd.grad(slope, [leaf, given], second, materialize_grads=True)
    pairs = [
        (a.double(), b.double()) for results in found[1:] for a, b in zip(results, found[0], strict=True)
    ]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()
