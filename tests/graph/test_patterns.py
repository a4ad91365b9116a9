"""Each pattern in its spellings, and beside them what looks like it but is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedbn
from tests.graph.support import Block, C, Compiled, assert_as_accurate, assert_same_step, batch, check, twins

pytestmark = pytest.mark.kernel


def in_place(m, x):
    y = m.bn(x)
    y += x
    y.relu_()
    return y


def into_the_residual(m, x):
    residual = x * x
    residual += m.bn(x)
    return F.relu(residual, inplace=True)


def projection_shortcut(m, x):
    y = m.bn(m.wide(x))
    y += m.other(m.conv(x))
    return y.relu_()


def swish(m, x):
    y = m.bn(x)
    return torch.sigmoid(y) * y


def mish(m, x):
    y = m.bn(x)
    return y * torch.tanh(F.softplus(y))


def sharper_mish(m, x):
    y = m.bn(x)
    return y * torch.tanh(F.softplus(y, 2))


def builtin(m, x):
    bn = m.bn
    return torch.batch_norm(
        x, bn.weight, bn.bias, bn.running_mean, bn.running_var, True, 0.3, 1e-2, True
    ).relu()


def shifted_in_place(m, x):
    y = m.wide(x)
    y *= 0.5
    y = m.bn(y)
    y -= m.shift
    return y.mul_(m.scale)


CASES = [
    (in_place, "bn + add + relu"),
    (into_the_residual, "bn + add + relu"),
    (projection_shortcut, "conv + bn + add + relu, conv + bn + the bn that adds it"),
    (swish, "bn + silu"),
    (mish, "bn + mish"),
    (sharper_mish, "bn + two gradients"),
    (builtin, "bn + relu"),
    (shifted_in_place, "conv + scale + bn + shift + scale"),
    (lambda m, x: F.silu(torch.add(x, other=m.bn(x))), "bn + add + silu"),
    (lambda m, x: F.leaky_relu(m.bn(x).add(x), 0.2, True), "bn + add + leaky_relu"),
    (lambda m, x: F.hardtanh(m.bn(x) * 5, 0.0, 6.0), "bn + scale + relu6"),
    (lambda m, x: F.hardtanh(m.bn(x)), "bn"),
    (lambda m, x: F.gelu(m.bn(x), approximate="tanh"), "bn + gelu"),
    (lambda m, x: F.elu(input=m.bn(x), alpha=0.5), "bn + elu"),
    (lambda m, x: F.mish(F.batch_norm(x, None, None, training=True)), "bn + mish"),
    (lambda m, x: nn.functional.tanh(m.bn(x) + x), "bn + add + tanh"),
    (lambda m, x: (m.bn(x) * 40).sigmoid_().relu(), "bn + scale + sigmoid"),
    (lambda m, x: torch.relu(F.gelu(m.bn(x))), "bn + gelu + relu"),
    (lambda m, x: F.relu(m.bn(x).tanh()).relu().tanh(), "bn + tanh + relu"),
    (lambda m, x: mish(m, x).relu_(), "bn + mish + relu"),
    (lambda m, x: F.leaky_relu(m.bn(x), -0.5).relu(), "bn + leaky_relu"),
    (
        lambda m, x: m.bn(F.conv_transpose2d(x, m.wide.weight, m.wide.bias, 2, 1, 1)).tanh(),
        "conv + bn + tanh",
    ),
    (
        lambda m, x: m.bn(F.conv_transpose2d(x, m.wide.weight[:, :4], m.wide.bias, groups=2, dilation=2) * 2),
        "conv + scale + bn",
    ),
    (lambda m, x: m.flat(F.conv_transpose1d(x[:, :4, 0], m.wide.weight[:4, :, 0], m.wide.bias)), "conv + bn"),
    (lambda m, x: F.relu(m.bn(x)) + x, "bn + relu"),
    (lambda m, x: torch.add(m.bn(x), x, alpha=2).relu(), "bn"),
    (lambda m, x: (m.bn(x) + x[:1]).relu(), "bn"),
    (lambda m, x: (m.bn(x) + x.float()).relu(), "bn"),
    (lambda m, x: (x.contiguous(memory_format=torch.channels_last) + m.bn(x)).relu(), "bn"),
    (lambda m, x: m.bn(m.bn(x).relu()), "bn + relu, bn"),
    (lambda m, x: m.bn(F.conv2d(x, m.wide.weight[:, :4], None, 2, 2, 2, 2)).relu(), "conv + bn + relu"),
    (lambda m, x: m.bn(F.conv2d(x, m.wide.weight, m.wide.bias, padding="same")), "conv + bn"),
    (lambda m, x: m.flat(F.conv1d(x[:, :, 0], m.wide.weight[:, :, 0], m.wide.bias)), "conv + bn"),
    (lambda m, x: m.flat(m.conv(x[0].repeat(1, 2, 1)[:, :C])), "bn"),
    (lambda m, x: F.gelu(m.flat(m.linear(x[:, :, 0, 0]) * m.scale.flatten())), "linear + scale + bn + gelu"),
    (lambda m, x: m.flat(m.linear(x[:, :, 0, 0]) / 3) + x[:, :, 1, 1], "linear + scale + bn + add"),
    (lambda m, x: m.flat(m.linear(x[:, :, :1, 0] * x[:, None, :, 1, 1])), "bn"),
    (lambda m, x: m.bn(m.scale * (m.conv(x) - m.shift)), "conv + shift + scale + bn"),
    (lambda m, x: m.bn(m.conv(x) * m.scale + m.shift), "shift + bn"),
    (lambda m, x: F.silu((2 + m.bn(x) * m.scale) / 4 + x), "bn + scale + shift + scale + add + silu"),
    (lambda m, x: F.batch_norm(x, None, None, training=True) * m.scale.sum() - 1, "bn + scale + shift"),
    (lambda m, x: m.bn(F.conv2d(x, m.conv.weight) + m.shift), "conv + shift + bn"),
    (lambda m, x: F.relu(m.bn(x) - float("inf")), "bn"),
    (lambda m, x: 1 - m.bn(x), "bn"),
    (lambda m, x: m.bn(x) / m.scale, "bn"),
    (lambda m, x: torch.div(m.bn(x), 0.5, rounding_mode="floor"), "bn"),
    (lambda m, x: m.bn(x) * m.scale[:5, 0], "bn"),
    (lambda m, x: m.bn(x) * m.scale[None, None], "bn"),
]


@pytest.mark.parametrize(("function", "expected"), CASES)
def test_spelling(function, expected, kernels):
    assert ", ".join(check(function, kernels).patterns) == expected


def everything(m, x):
    return F.silu(m.bn(m.wide(x) * m.scale) * 2 + m.shift + x)


def test_eval(kernels):
    expected = ["conv + scale + bn + scale + shift + add + silu"]
    assert check(everything, kernels, training=False).patterns == expected


def test_a_transposed_convolution_keeps_its_bias_in_eval(kernels):
    model = nn.Sequential(nn.ConvTranspose3d(C, 6, 3, 2, 1, groups=2), nn.BatchNorm3d(6))
    stock, model = twins(model.eval(), kernels)
    compiled = Compiled(model)
    assert_same_step(stock, compiled, batch(kernels, shape=(2, C, 2, 3, 3)))
    assert compiled.patterns == ["conv + bn"]


def test_a_tie_at_zero_keeps_the_gradient_of_clamp(kernels):
    stock, model = twins(Block(lambda m, x: (m.bn(x) * 0).clamp(min=0) * m.bn(x * x)), kernels)
    compiled = Compiled(model)
    assert_same_step(stock, compiled, batch(kernels))
    assert compiled.patterns[0] == "bn + scale"


class Projecting(Block):
    forward = projection_shortcut


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("own", ["layers", "converted"])
def test_fusedbn_layers_gain_the_other_patterns(own, momentum, kernels):
    stock, model = twins(Projecting(None, lambda c: nn.BatchNorm2d(c, momentum=momentum)), kernels)
    if own == "layers":
        model = Projecting(None, lambda c: fusedbn.BatchNorm2d(c, momentum=momentum)).to(kernels).double()
        model.load_state_dict(stock.state_dict())
    compiled = Compiled(model if own == "layers" else fusedbn.convert(model), fullgraph=True)
    for _ in range(2):
        assert_same_step(stock, compiled, batch(kernels))
    assert sorted(compiled.patterns) == ["conv + bn + add + relu", "conv + bn + the bn that adds it"]
    assert sorted(site.name for site in compiled.sites) == ["bn", "other"]


@pytest.mark.may_use_aten
def test_the_cumulative_average_of_a_stock_layer(kernels):
    stock, model = twins(Block(in_place, lambda c: nn.BatchNorm2d(c, momentum=None)), kernels)
    compiled = Compiled(model)
    for _ in range(2):
        assert_same_step(stock, compiled, batch(kernels))


def strided(m, x):
    y = m.bn(m.wide(x)).relu()
    return F.silu(m.other(F.conv2d(y, m.conv.weight, stride=2)))


@pytest.mark.parametrize(
    ("function", "form", "expected"),
    [
        (
            lambda m, x: F.silu(m.bn(m.conv(x)) + x.bfloat16()),
            "alone",
            ["conv (never stored) + bn + add + silu"],
        ),
        (lambda m, x: F.silu(m.bn(m.conv(x)) + x), "alone", ["conv (never stored) + bn"]),
        (lambda m, x: m.bn(m.conv(x) * m.scale), "alone", ["bn"]),
        (lambda m, x: m.bn(m.conv(x)) * m.scale, "alone", ["conv (never stored) + bn"]),
        (lambda m, x: m.bn(m.conv(x) * 0.3) * 0.7, "alone", ["conv (never stored) + scale + bn + scale"]),
        (lambda m, x: m.flat(m.linear(x[:, :, 0, 0])), "alone", ["linear (never stored) + bn"]),
        (lambda m, x: m.flat(m.linear(x[:, :, 0, 0]) * 0.3), "alone", ["scale + bn"]),
        (lambda m, x: m.bn(m.conv(x)).sigmoid(), "alone", ["conv (never stored) + bn + sigmoid"]),
        (lambda m, x: m.bn(m.conv(x)).tanh().relu(), "alone", ["conv (never stored) + bn + tanh + relu"]),
        (lambda m, x: m.bn(m.conv(x) - 0.5), "alone", ["shift + bn"]),
        (
            lambda m, x: m.bn(F.conv_transpose2d(x, m.wide.weight, m.wide.bias)).tanh(),
            "alone",
            ["conv + bn + tanh"],
        ),
        (strided, "traced", ["conv + bn + relu", "conv (never stored) + bn + silu"]),
    ],
)
def test_types_under_autocast(function, form, expected, kernels, never_stored, any_size):
    stock, model = twins(Block(function), kernels, torch.float32)
    compiled = Compiled(model, form)
    x = batch(kernels, torch.bfloat16, (16, C, 4, 4)).float().contiguous(memory_format=torch.channels_last)
    assert_as_accurate(stock, compiled, x)
    assert compiled.patterns == expected
