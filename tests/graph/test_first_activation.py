"""An activation before the BatchNorm: the pattern, and then the kernel on each of its schedules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedbn._norm.layer import normalize
from fusedbn._norm.source import Source
from fusedbn._ops.activations import parse_activation, put_first
from fusedbn._ops.operands import Operands, Running
from tests.backends import forced_plan
from tests.graph.support import Block, C, Compiled, assert_as_accurate, batch, check, twins
from tests.oracle import DTYPES, assert_near, in_layout, per_channel, real_type


def written_out_mish(m, x):
    y = m.wide(x)
    return m.bn(torch.multiply(torch.tanh(F.softplus(y)), y))


def swish_of_a_kept_tensor(m, x):
    y = m.wide(x)
    return m.bn(y * y.sigmoid()) * y


def changed_afterwards(m, x):
    y = x * x - 1
    z = m.bn(y.relu())
    return z * y.add_(1)


def used_twice(m, x):
    y = m.bn(m.wide(x).relu_())
    return m.conv(y) + m.wide(y)


def pooled(m, x):
    return F.max_pool2d(m.bn(m.wide(x.contiguous(memory_format=torch.channels_last)).relu()), 2)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("function", "form", "expected"),
    [
        (written_out_mish, "traced", "conv + mish + bn"),
        (swish_of_a_kept_tensor, "alone", "bn"),
        (changed_afterwards, "alone", "bn"),
        (used_twice, "alone", "conv + relu + bn + two gradients"),
        (pooled, "alone", "conv + relu + bn"),
        (
            lambda m, x: m.bn(F.gelu(m.conv(x) + m.shift)) * m.scale,
            "alone",
            "conv + shift + gelu + bn + scale",
        ),
        (lambda m, x: m.bn(F.leaky_relu(m.conv(x) * m.scale, 0.3)), "alone", "leaky_relu + bn"),
        (lambda m, x: m.flat(F.silu(m.linear(x[:, :, 0, 0]))), "alone", "linear + silu + bn"),
        (lambda m, x: m.bn(m.conv(x).relu()).relu(), "alone", "bn + relu"),
        (lambda m, x: m.bn(m.conv(x).relu()) + x, "alone", "bn + add"),
        (lambda m, x: m.bn(x.relu_()), "alone", "bn"),
        (lambda m, x: m.bn(F.gelu(m.conv(x), approximate="tanh")), "alone", "bn"),
    ],
)
def test_spelling(function, form, expected, kernels, any_size):
    assert check(function, kernels, form).patterns == [expected]


@pytest.mark.kernel
def test_a_1x1_convolution_is_stored_for_it(kernels, never_stored):
    stock, model = twins(Block(lambda m, x: m.bn(F.silu(m.conv(x)))), kernels, torch.float32)
    compiled = Compiled(model)
    assert_as_accurate(stock, compiled, batch(kernels, torch.bfloat16, (16, C, 4, 4)).float())
    assert compiled.patterns == ["conv + silu + bn"]


def results(device, module, dtype, layout, training, shape=(6, 12, 9, 7), wanted=slice(None), order=1):
    """Of the operator and of float64 PyTorch: the output, the buffers, and the wanted gradients."""
    x, dy = (in_layout(torch.randn(shape).to(device, dtype), layout) for _ in range(2))
    x[0, :, 0, 0] = -50  # the first value of each channel, which the activation takes far away
    vectors = (torch.rand(5, shape[1]) + 0.5).to(device, real_type(dtype))
    found = []
    for is_oracle in (False, True):
        tensors = [(t.double() if is_oracle else t).clone() for t in (x, *vectors)]
        input, weight, bias, first_bias, mean, variance = tensors
        leaves = [t.requires_grad_() for t in tensors[:4][wanted]]
        if is_oracle:
            y = F.batch_norm(
                module(input + per_channel(first_bias, x)), mean, variance, weight, bias, training
            )
        else:
            activation = put_first(parse_activation(module))
            operands = Operands(input, weight, bias, pre_bias=first_bias, activation=activation)
            y = normalize(operands, Source(Running(mean, variance, None, 0.1), training, 1e-5))
            first_bias.data += 1  # PyTorch would not have kept it
        grads = torch.autograd.grad(y, leaves, dy.to(y.dtype), create_graph=order == 2)
        if order == 2:
            grads = torch.autograd.grad(grads[0].square().sum(), [input, weight, first_bias])
        found.append([y, mean, variance, *grads])
    return found


def assert_all_near(actual, expected):
    names = ["output", "mean", "variance", "dx", "dweight", "dbias", "dfirst_bias"][: len(expected)]
    eps = torch.finfo(actual[0].dtype).eps
    for name, value, exact in zip(names, actual, expected, strict=True):
        # As in PyTorch, this gradient is the sum of a channel's rounded dx, whose errors add up.
        scale = (
            expected[3].transpose(0, 1).flatten(1).norm(dim=1).max().item() if name == "dfirst_bias" else 0
        )
        assert_near(value, exact, name, roundings=8, scale=scale, eps=eps if name[0] == "d" else None)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("module", [nn.ReLU(), nn.LeakyReLU(0.2), nn.SiLU(), nn.GELU(), nn.Mish()], ids=str)
@pytest.mark.kernel
def test_kernel(module, dtype, layout, training, kernels):
    assert_all_near(*results(kernels, module, dtype, layout, training))


@pytest.mark.kernel
@pytest.mark.parametrize(("layout", "schedule"), [("nchw", "cluster"), ("nhwc", "grid"), ("nhwc", "split")])
def test_schedules(layout, schedule, kernels):
    with forced_plan(schedule=schedule, team=2):
        assert_all_near(*results(kernels, nn.Mish(), torch.float32, layout, True, (6, 4, 33, 31)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "settings", [{"wanted": slice(3, 4)}, {"wanted": slice(1, 3)}, {"order": 2}], ids=str
)
def test_some_gradients_and_second_ones(settings, training, device):
    assert_all_near(*results(device, nn.SiLU(), torch.float64, "nchw", training, **settings))
