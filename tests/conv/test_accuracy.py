"""Inputs that are hard for a product which is never stored. The limit is twice the stock operators' error."""

import itertools

import pytest
import torch
from torch import nn

from tests.conv.steps import ConvStep, stock
from tests.oracle import channels_last

pytestmark = pytest.mark.kernel
DTYPES = [torch.bfloat16, torch.float16]


def large_mean(step, noise):
    step.x.copy_(noise + 0.25 / torch.finfo(step.x.dtype).eps)


def large_mean_that_the_weights_cancel(step, noise):
    large_mean(step, noise)
    step.conv_weight -= step.conv_weight.mean(1, keepdim=True)


def first_value_far_off(step, _):
    step.x[0, :, 0, 0] = 200


def constant_channels(step, _):
    step.x[:, ::3] = 5
    step.x[:, 1] = 0
    step.conv_weight[0] = 0


def duplicate_channels(step, _):
    step.x[:, 1::2] = step.x[:, ::2]


def together(share):
    def channels_move_together(step, noise):
        step.x.copy_(step.x[:, :1] + share * noise)
        step.conv_weight -= step.conv_weight.mean(1, keepdim=True)

    channels_move_together.__name__ += f"_{share}"
    return channels_move_together


def zero_and_negative_weights(step, _):
    step.weight[::2] = 0
    step.weight[1::4] = -step.weight[1::4].abs()
    step.bias[::4] = 0


def gradient_with_a_large_mean(step, _):
    step.dy += 20


def gradient_along_the_output(step, _):
    step.dy.copy_(step.exact()["y"] + step.dy / 16)


def channels_of_very_different_sizes(step, _):
    sizes = torch.logspace(-2, 2, step.x.size(1), device=step.x.device).view(-1, 1, 1)
    step.x *= sizes
    step.conv_weight /= sizes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "gate", [{}, {"activation": "relu", "residual": True}, {"activation": "silu"}], ids=str
)
@pytest.mark.parametrize(
    "change",
    [
        large_mean,
        large_mean_that_the_weights_cancel,
        first_value_far_off,
        constant_channels,
        duplicate_channels,
        together(0.1),
        together(0.01),
        zero_and_negative_weights,
        gradient_with_a_large_mean,
        gradient_along_the_output,
        channels_of_very_different_sizes,
    ],
    ids=lambda change: change.__name__,
)
def test_hard_inputs(fused, change, gate, dtype):
    # On a GPU the sums are long, as in training.
    problems = (
        [((64, 64, 56, 56), 256), ((32, 256, 14, 14), 512)] if fused == "cuda" else [((4, 24, 9, 9), 48)]
    )
    for shape, outputs in problems:
        step = ConvStep.random(fused, shape, outputs, dtype, **gate)
        change(step, torch.randn(shape, device=fused))
        step.check()


@pytest.mark.parametrize("inputs", [16, 200])
def test_a_constant_input_gives_the_bias_and_closes_its_gates(fused, inputs):
    step = ConvStep.random(fused, (3, inputs, 7, 7), 32, activation="relu")
    step.x[:] = step.x[:1, :, :1, :1].clone()
    step.bias[::2] = 0
    found = step.run()
    assert torch.equal(found["y"], step.bias.relu().to(step.x.dtype).view(-1, 1, 1).expand_as(step.dy))
    assert not found["dweight"].any() and not found["dbias"][::2].any()
    step.dy[:, 1::2] = 0
    assert not step.run()["dx"].any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "gate", [{}, {"activation": "relu", "residual": True}, {"activation": "silu"}], ids=str
)
@pytest.mark.parametrize(
    ("name", "value"),
    # PyTorch's own CPU and CUDA kernels differ on what an infinite BatchNorm weight gives.
    [
        *itertools.product(["x", "conv_weight", "dy", "residual"], [torch.nan, torch.inf]),
        ("weight", torch.nan),
    ],
)
def test_nan_and_inf_reach_what_they_reach_in_pytorch(fused, name, value, gate, training):
    step = ConvStep.random(
        fused,
        (2, 24, 5, 5),
        40,
        training=training,
        **{**gate, "residual": name == "residual" or "residual" in gate},
    )
    tensor = getattr(step, name)
    tensor[(1, 3, 0, 0)[: tensor.dim()]] = value
    actual, expected = step.run(), step.run(stock, lambda tensor: tensor.double().cpu())
    for key, result in actual.items():
        assert torch.equal(result.isfinite().cpu(), expected[key].isfinite()), key


@pytest.fixture(scope="module")
def pretrained_blocks():
    """The widening convolutions of a pretrained ResNet-50, with BatchNorms and inputs on photographs."""
    timm, datasets = pytest.importorskip("timm"), pytest.importorskip("sklearn.datasets")
    try:
        network = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"cannot download the weights: {error}")
    photographs = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images])
    side = 416 if torch.cuda.is_available() else 64
    images = nn.functional.interpolate(photographs.movedim(-1, 1) / 64 - 1.8, (side, side), mode="area")
    blocks = []
    for block in [*network.layer1, *network.layer2, *network.layer3]:
        block.conv3.register_forward_pre_hook(
            lambda conv, inputs, bn=block.bn3: blocks.append((conv, bn, inputs[0]))
        )
    with torch.no_grad():
        network(images)
    return blocks


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_layers_of_a_pretrained_resnet(fused, pretrained_blocks, activation, dtype):
    for conv, bn, x in pretrained_blocks[:: 1 if fused == "cuda" else 6]:
        step = ConvStep.random(fused, x.shape, conv.out_channels, dtype, activation=activation, residual=True)
        step.x = channels_last(x.to(fused, dtype))
        step.conv_weight = conv.weight.detach().to(fused, dtype)
        state = (bn.weight, bn.bias, bn.running_mean, bn.running_var)
        step.weight, step.bias, step.mean, step.var = (tensor.detach().to(fused) for tensor in state)
        step.check()


@pytest.mark.gpu
def test_more_than_2_to_the_31_outputs(fused):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    # Many copies of a small batch have its statistics, and its gradients.
    step, copies = ConvStep.random(fused, (3, 32, 37, 37), 256, activation="relu", residual=True), 2050
    expected = step.run()
    for name in ("x", "residual", "dy"):
        setattr(step, name, getattr(step, name).movedim(1, -1).repeat(copies, 1, 1, 1).movedim(-1, 1))
    assert step.dy.numel() > 2**31
    for name, value in step.run().items():
        if name in ("y", "dx", "dresidual"):
            assert torch.equal(value[:3], value[-3:]) and torch.equal(value[3:], value[:-3]), name
            value = value[-3:]
        elif name.startswith("d"):
            value = value.double() / copies
        difference = (value.double() - expected[name].double()).norm()
        assert difference <= 4e-3 * expected[name].double().norm(), name
