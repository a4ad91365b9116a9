"""Random problems, constructed and run otherwise than they were written: the file is right, or raises."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn

from tests.source import simulated_graphs
from tests.source.support import Written, treat_calls_as_small

pytestmark = [pytest.mark.kernel, pytest.mark.may_use_aten]

# Each step has a part, which the constructor makes in one way or with `option` in another, and its use.
NORM = "nn.BatchNorm2d(c)"
NORMS = [
    (NORM, other, use)
    for other in (
        "nn.BatchNorm2d(c, eps=0.1, momentum=None)",
        "nn.BatchNorm2d(c, affine=False)",
        "nn.BatchNorm2d(c, track_running_stats=False)",
        "nn.GroupNorm(1, c)",
        "self.bn",
    )
    for use in ("y = {}(y)", "y = {}(y) + x", "y = {0}({0}(y).relu())")
]
PRODUCTS = [
    ("nn.Conv2d(c, c, 1, bias=False)", "nn.Conv2d(c, c, 3, padding='same')", "y = {}(y)"),
    ("nn.Conv2d(c, c, 3, 1, 1)", "nn.Conv2d(c, c, 3, 1, 1, padding_mode='reflect')", "y = {}(y)"),
    ("nn.Conv2d(c, c, 3, 1, 1, groups=c)", "nn.Conv2d(c, c, 3, 1, 2, 2, groups=2, bias=False)", "y = {}(y)"),
    ("nn.ConvTranspose2d(c, c, 3, 1, 1)", "nn.ConvTranspose2d(c, c, 1, bias=False)", "y = {}(y)"),
    ("nn.Conv2d(c, c, 3, 1, 1)", "self.conv", "y = {}(y)"),
    ("nn.Conv2d(c, c, 1, groups=2)", "nn.Conv2d(c, c, 1, groups=4, bias=False)", "y = {}(y)"),
    (
        "nn.Parameter(torch.ones(c, c, 1, 1))",
        "nn.Parameter(torch.ones(c, 1, 1, 1))",
        "y = F.conv2d(y, {0}, groups=y.size(1) // {0}.size(1))",
    ),
]
OTHERS = [
    ("nn.ReLU()", "nn.ReLU(inplace=True)", "y = {}(y)"),
    ("nn.LeakyReLU(0.1)", "nn.LeakyReLU(0.3)", "y = {}(y)"),
    ("nn.GELU()", "nn.GELU('tanh')", "y = {}(y)"),
    ("nn.Hardtanh(0, 6)", "nn.Hardtanh(-1, 1)", "y = {}(y)"),
    ("nn.ELU()", "nn.ELU(0.5)", "y = {}(y)"),
    ("nn.Identity()", "nn.Tanh()", "y = {}(y)"),
    ("nn.Dropout(0.0)", "nn.Dropout(0.5)", "y = {}(y)"),
    ("nn.Sequential(nn.SiLU())", "nn.Sequential(nn.SiLU(), nn.Mish())", "y = {}(y)"),
    ("nn.MaxPool2d(3, 1, 1)", "nn.MaxPool2d(5, 1, 2)", "y = {}(y)"),
    ("nn.AvgPool2d(3, 1, 1)", "nn.AvgPool2d(3, 1, 1, count_include_pad=False)", "y = {}(y)"),
    ("nn.AdaptiveAvgPool2d(1)", "nn.AdaptiveAvgPool2d((1, None))", "y = y * {}(y).sigmoid()"),
    ("F.silu", "torch.tanh", "y = {}(y)"),
    ("lambda t: t * 2", "lambda t: t * 3", "y = {}(y)"),
    ("1.5", "-2.0", "y = y * {}"),
    ("2", "0.25", "y = y / {}"),
    ("0.5", "torch.tensor(2.0)", "y = y - {}"),
    ("0.1", "0.4", "y = F.leaky_relu(y, {})"),
    ("2", "1", "y = F.elu(y, {} / 2)"),
    ("6.0", "1.0", "y = F.hardtanh(y, 0.0, {})"),
    ("True", "False", "y = y + x if {} else y.relu()"),
    ("'relu'", "'mish'", "y = getattr(F, {})(y)"),
    ("1", "2", "for _ in range({}): y = y.tanh()"),
    ("(2, 3)", "(0, 2)", "y = y - y.mean({}, keepdim=True)"),
    ("[1.0, 2.0]", "[1.0, 3.0]", "y = y + {}[-1]"),
    ("None", "nn.Tanh()", "y = y if {0} is None else {0}(y)"),
    ("nn.Parameter(torch.ones(c, 1, 1))", "nn.Parameter(torch.ones(1, 1, 1))", "y = y * {}"),
    ("nn.Parameter(torch.ones(1, c, 1, 1))", "nn.Parameter(torch.ones(()))", "y = y + {}"),
    ("2.0", "3.0", "y = y * {} if self.training else y"),
    ("4", "8", "y = y.relu() if y.size(3) > {} else y"),
]
ENDINGS = ["y", "y.mean((2, 3))", "F.max_pool2d(y, 2)", "F.avg_pool2d(y, 2)", "y.flatten(1)"]
ENDINGS += [
    "F.avg_pool2d(y, y.size(2))",
    "F.avg_pool2d(y, 6)",
    "F.max_pool2d(y, y.size(3) // 2)",
    "y.sum(3) / y.size(2)",
]


def random_problem(draw):
    kinds = [
        draw.choice([PRODUCTS, OTHERS]),
        NORMS,
        OTHERS,
        *draw.choices([PRODUCTS, NORMS, OTHERS], k=draw.randrange(4)),
    ]
    kinds += [NORMS] * draw.randrange(2)
    steps = list(map(draw.choice, kinds))
    constructor = ["c = channels"]
    constructor += [f"self.p{i} = ({b}) if option == {i} else ({a})" for i, (a, b, _) in enumerate(steps)]
    forward = [use.format(f"self.p{i}") for i, (_, _, use) in enumerate(steps)]
    return (
        "\n".join(["y = x * 1", *forward, f"return {draw.choice(ENDINGS)}"]),
        "\n".join(constructor),
        len(steps),
    )


def result_of(model, shape, memory_format, seed, autocast=False):
    torch.manual_seed(seed)
    x = torch.randn(shape).contiguous(memory_format=memory_format).to(model.conv.weight).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        output = model(x)
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    grads = torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output), materialize_grads=True)
    return output, *grads, *(buffer.clone() for buffer in model.buffers())


def is_right(reference, ours, draw, calls=3):
    """False if the file refuses. In float64, where no rounding can hide a fault."""
    shape = draw.choice([2, 3]), ours.conv.in_channels, draw.choice([4, 6]), draw.choice([4, 6, 9])
    memory_format = draw.choice([torch.contiguous_format, torch.channels_last])
    for seed in range(calls):  # A file with a graph records the second, and replays the third.
        try:
            expected = result_of(reference, shape, memory_format, seed)
        except RuntimeError:  # The problem overwrites what its backward needs.
            return False
        try:
            actual = result_of(ours, shape, memory_format, seed)
        except (RuntimeError, ValueError) as error:
            assert "was written for" in str(error) or "pads with zeros" in str(error)
            return False
        torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)
    return True


def changes_of(step):
    """What a program might do to a model between two calls."""
    name = f"p{step}"

    def replace(model):
        torch.manual_seed(0)
        other = type(model).__new__(type(model))
        with contextlib.suppress(RuntimeError):  # It has made its layers by then.
            other.__init__(model.conv.in_channels, step)
        delattr(model, name)
        setattr(model, name, getattr(other.to(model.conv.weight), name))

    def to_part(change):
        return lambda model: isinstance(part := getattr(model, name), nn.Module) and change(part)

    return [
        replace,
        nn.Module.eval,
        to_part(nn.Module.eval),
        to_part(lambda part: part.requires_grad_(False)),
    ]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 200))]
)
@pytest.mark.filterwarnings("ignore:.*cannot be replayed")
def test_a_random_problem(seed, tmp_path, kernels, monkeypatch):
    draw = random.Random(seed)
    forward, constructor, steps = random_problem(draw)
    simulated_graphs.use_without_a_gpu(monkeypatch)
    treat_calls_as_small(monkeypatch, seed % 2)
    calls = draw.choice([1, 3])
    written = Written(tmp_path, forward, constructor, channels_last=draw.random() < 0.5, cuda_graph=calls > 1)
    print(constructor, written.forward, sep="\n")

    def pair(*arguments):
        return [model.double() for model in written.pair(*arguments, device=kernels)]

    # As it was written, and in 16 bits with the problem's type.
    models = pair(4)
    torch.testing.assert_close(*(result_of(m, (3, 4, 6, 6), torch.contiguous_format, 0) for m in models))
    for dtype, autocast in ((torch.float32, True), (torch.bfloat16, False)):
        narrow = [copy.deepcopy(model).to(dtype) for model in models]
        outputs = [result_of(m, (3, 4, 6, 6), torch.contiguous_format, 0, autocast)[0] for m in narrow]
        assert outputs[0].dtype == outputs[1].dtype

    for step in range(steps):
        channels = draw.choice([4, 8, 16])
        try:
            is_right(*pair(channels, step), draw, calls)
        except RuntimeError as error:
            assert "was written for" in str(error)
        models = pair(channels)
        if is_right(*models, draw, calls):
            change = draw.choice(changes_of(step))
            for model in models:
                change(model)
            is_right(*models, draw, calls)
