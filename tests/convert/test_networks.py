"""Real networks and real data."""

import copy
import socket
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedbn
from tests.convert import blocks
from tests.convert.helpers import assert_same, example, pair, patterns, relative_error

NETWORKS = {
    ("torchvision", "resnet50"): {"relu": 33, "add + relu": 16, "": 4},
    ("torchvision", "densenet121"): {"relu": 121},
    ("torchvision", "mobilenet_v3_small"): {"hardswish": 18, "relu": 5, "add": 6, "": 5},
    ("torchvision", "efficientnet_b0"): {"silu": 33, "": 16},
    ("timm", "efficientnet_b0"): {"silu": 33, "add": 9, "": 7},
    ("timm", "resnet18"): {"relu": 9, "add + relu": 8, "": 3},
}


def build(library, name):
    torch.manual_seed(0)
    module = pytest.importorskip(library)
    return (module.create_model if library == "timm" else module.models.get_model)(name, num_classes=10)


@pytest.mark.parametrize(("library", "name"), NETWORKS)
def test_network(library, name):
    stock, converted = pair(build(library, name))
    x = example((2, 3, 64, 64))
    assert patterns(converted) == patterns(converted, x)
    assert Counter(patterns(converted)) == NETWORKS[library, name]
    assert relative_error(stock, converted, x) < 1e-9
    assert relative_error(stock.eval(), converted.eval(), x) < 1e-9


def test_resnet50_with_frozen_layers():
    torchvision = pytest.importorskip("torchvision")
    stock, converted = pair(torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d))
    x = example((2, 3, 32, 32))
    assert patterns(converted) == patterns(converted, x)
    assert Counter(patterns(converted)) == NETWORKS["torchvision", "resnet50"]
    assert relative_error(stock, converted, x) < 1e-9


@pytest.mark.parametrize("name", ["stochastic depth", "drop-path", "timm's frozen layer"])
def test_what_does_nothing_in_eval_is_fused_through(name, device):
    torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm.layers")
    model = blocks.Gated(
        torchvision.ops.StochasticDepth(0.5, "row") if name[0] == "s" else timm.DropPath(0.5)
    )
    if "frozen" in name:
        model.bn = timm.FrozenBatchNormAct2d(blocks.C, apply_act=False)
    stock, converted = pair(model)
    assert (patterns(converted.eval()), patterns(converted.train())) == (["add + silu"], [""])
    assert_same(stock, converted, device=device)


@pytest.mark.parametrize("tool", ["freeze_batch_norm_2d", "convert_sync_batchnorm"])
@pytest.mark.parametrize(
    ("library", "name"), [("torchvision", "resnet18"), ("timm", "mobilenetv3_small_050")]
)
def test_timm_tools_after_conversion(library, name, tool):
    change = getattr(pytest.importorskip("timm.layers"), tool)
    stock, converted = (change(model).double() for model in pair(build(library, name)))
    x = example((2, 3, 64, 64))
    assert relative_error(stock, converted, x) < 1e-9
    assert relative_error(stock, fusedbn.convert(converted), x) < 1e-9


def test_pretrained_logits():
    timm = pytest.importorskip("timm")
    try:
        socket.create_connection(("huggingface.co", 443), timeout=3).close()
    except OSError:
        pytest.skip("the model hub cannot be reached")
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    photos = pytest.importorskip("sklearn.datasets").load_sample_images().images
    x = torch.stack([torch.tensor(photo) for photo in photos]).permute(0, 3, 1, 2) / 255
    x = (F.interpolate(x, 224, mode="area") - 0.45) / 0.225
    with torch.no_grad():
        logits, expected = fusedbn.convert(copy.deepcopy(stock))(x), stock.double()(x.double())
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=1e-4)


def digits_losses(dtype, convert, steps=300):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.images, dtype=dtype)[:, None] / 16, torch.tensor(digits.target)
    torch.manual_seed(0)
    body = [nn.Conv2d(1, blocks.C, 3), blocks.NormAct(nn.SiLU()), blocks.Residual(project=True), nn.Flatten()]
    head = [nn.Linear(36 * blocks.C, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)]
    model = convert(nn.Sequential(*body, *head).to(dtype))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for batch in torch.randint(1500, (steps, 32)):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    accuracy = (model.eval()(images[1500:]).argmax(1) == labels[1500:]).double().mean()
    return torch.tensor(losses, dtype=torch.float64), accuracy.item()


def test_training_follows_the_stock_loss_curve():
    expected, stock_accuracy = digits_losses(torch.float64, lambda model: model)
    losses, accuracy = digits_losses(torch.float64, fusedbn.convert)
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-9)
    assert accuracy == stock_accuracy > 0.9
