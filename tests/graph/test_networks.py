"""Families of real networks, cut down to the first blocks of each stage so that they trace quickly."""

from collections import Counter

import pytest
import torch
from torch import nn

from tests.convert.helpers import relative_error
from tests.convert.test_networks import build
from tests.graph.support import Compiled, batch, twins

pytestmark = pytest.mark.kernel

# For each network, the part that is run, and its sites.
NETWORKS = {
    ("torchvision", "resnet50"): (
        lambda m: [m.conv1, m.bn1, m.relu, m.maxpool, m.layer1[:2], m.layer2[0]],
        {
            "conv + bn + add + relu": 1,
            "conv + bn + add + relu + two gradients": 2,
            "conv + bn + relu": 6,
            "conv + bn + relu + max-pool + two gradients": 1,
            "conv + bn + the bn that adds it": 2,
        },
    ),
    ("torchvision", "densenet121"): (
        lambda m: [m.features[:4], first_layers(m.features[4])],
        {"bn + relu": 2, "conv + bn + relu": 2, "conv + bn + relu + max-pool + two gradients": 1},
    ),
    ("torchvision", "mobilenet_v2"): (
        lambda m: [m.features[:4]],
        {"conv + bn": 1, "conv + bn + add": 1, "conv + bn + relu6": 6, "conv + bn + two gradients": 1},
    ),
    ("torchvision", "mobilenet_v3_small"): (
        lambda m: [m.features[:6]],
        {
            "conv + bn": 1,
            "conv + bn + add": 2,
            "conv + bn + hardswish": 3,
            "conv + bn + hardswish + mean + gate": 2,
            "conv + bn + relu": 4,
            "conv + bn + relu + mean + gate": 1,
            "conv + bn + two gradients": 2,
        },
    ),
    ("torchvision", "efficientnet_b0"): (
        lambda m: [m.features[:3]],
        {
            "conv + bn": 2,
            "conv + bn + silu": 3,
            "conv + bn + silu + mean + gate": 3,
            "conv + bn + two gradients": 1,
        },
    ),
    ("torchvision", "shufflenet_v2_x0_5"): (
        lambda m: [m.conv1, m.maxpool, m.stage2[:2]],
        {"conv + bn": 3, "conv + bn + relu": 5, "conv + bn + relu + max-pool + two gradients": 1},
    ),
    ("torchvision", "regnet_y_400mf"): (
        lambda m: [m.stem, m.trunk_output[0], m.trunk_output[1][0]],
        {
            "conv + bn + add + relu": 1,
            "conv + bn + add + relu + two gradients": 1,
            "conv + bn + relu": 2,
            "conv + bn + relu + mean + gate": 2,
            "conv + bn + relu + two gradients": 1,
            "conv + bn + the bn that adds it": 2,
        },
    ),
    ("timm", "resnet18d"): (
        lambda m: [m.conv1, m.bn1, m.act1, m.layer1[0], m.layer2[0]],
        {
            "conv + bn + add + relu": 1,
            "conv + bn + add + relu + two gradients": 1,
            "conv + bn + relu": 4,
            "conv + bn + relu + two gradients": 1,
            "conv + bn + the bn that adds it": 1,
        },
    ),
    ("timm", "efficientnet_b0"): (
        lambda m: [m.conv_stem, m.bn1, m.blocks[:2]],
        {
            "conv + bn": 1,
            "conv + bn + add": 1,
            "conv + bn + silu": 3,
            "conv + bn + silu + mean + gate": 3,
            "conv + bn + two gradients": 1,
        },
    ),
    ("timm", "repvgg_a0"): (
        lambda m: [m.stem, m.stages[0]],
        {
            "bn + add + relu": 1,
            "conv + bn + add": 1,
            "conv + bn + add + relu + two gradients": 2,
            "conv + bn + the bn that adds it": 3,
        },
    ),
    ("timm", "ghostnet_050"): (
        lambda m: [m.conv_stem, m.bn1, m.act1, m.blocks[:2]],
        {
            "conv + bn": 4,
            "conv + bn + add": 1,
            "conv + bn + relu": 2,
            "conv + bn + relu + two gradients": 3,
            "conv + bn + two gradients": 2,
        },
    ),
    ("timm", "cs3darknet_s"): (lambda m: [m.stem, m.stages[0]], {"conv + bn + silu": 7}),
}


def first_layers(block):
    for name in list(block)[2:]:
        del block[name]
    return block


@pytest.mark.parametrize(("library", "name"), NETWORKS)
def test_network(library, name, kernels, monkeypatch):
    parts, expected = NETWORKS[library, name]
    with monkeypatch.context() as patch:  # Filling the whole network would take longer than the test.
        for fill in ("normal_", "uniform_"):
            patch.setattr(torch.Tensor, fill, lambda tensor, *_, **__: tensor)
        network = nn.Sequential(*parts(build(library, name)))
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.reset_parameters()
    stock, model = twins(network, kernels)
    compiled = Compiled(model, fullgraph=True)
    # On a GPU, PyTorch's float64 Hardswish multiplies by a float32 sixth.
    limit = 1e-5 if kernels == "cuda" and "conv + bn + hardswish" in expected else 1e-9
    x = batch(kernels, shape=(2, 3, 16, 16)).contiguous(memory_format=torch.channels_last)
    assert relative_error(stock, compiled, x) < limit
    if kernels == "cuda":  # Its float64 convolutions give contiguous results, which changes the consumers.
        assert sum(site.fused for site in compiled.sites) == sum(expected.values())
    else:
        assert Counter(compiled.patterns) == expected
