"""The recipes for a loop of one's own: with timm's averaged copy, and under DDP."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.convert.helpers import example, randomise
from tests.recipes.support import follow, on_two_ranks


def train_stock(model, batches, after_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        after_step()


def names_for(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return {"model": model, "loader": loader, "optimizer": optimizer, "criterion": F.cross_entropy}


def two_batches(device="cpu"):
    return [(example((4, 3, 16, 16)).to(device), torch.randint(5, (4,), device=device)) for _ in range(2)]


@pytest.mark.kernel
def test_timm(kernels):
    timm = pytest.importorskip("timm")
    from timm.utils import ModelEmaV3

    network = timm.create_model("test_efficientnet", num_classes=5)
    network.blocks = network.blocks[:2]
    network.conv_head = nn.LazyConv2d(network.bn2.num_features, 1)
    network(torch.randn(2, 3, 16, 16))
    stock, batches = randomise(network).to(kernels, torch.float64), two_batches(kernels)
    model, averaged = copy.deepcopy(stock), ModelEmaV3(stock, decay=0.9998)
    train_stock(stock, batches, lambda: averaged.update(stock))
    names, fused = follow("timm", **names_for(model, batches))
    assert len(fused) == sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    torch.testing.assert_close(names["averaged"].state_dict(), averaged.state_dict())


def train_under_ddp(rank):
    """Two steps on half of each batch give what the stock model gets from whole batches."""
    torch.manual_seed(0)
    body = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(392, 5)
    stock, batches = randomise(nn.Sequential(*body)).double(), two_batches()
    model = copy.deepcopy(stock)
    train_stock(stock, batches)
    halves = [[part.chunk(2)[rank] for part in batch] for batch in batches]
    _, fused = follow("DistributedDataParallel", **names_for(model, halves))
    assert len(fused) == 1 and "SyncBatchNorm + relu" in fused[0]
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.slow
def test_ddp(on_cpu_kernels, tmp_path):
    on_two_ranks(train_under_ddp, tmp_path)
