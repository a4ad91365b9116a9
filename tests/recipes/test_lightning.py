import copy
import importlib.util
import os

import pytest
import torch
from torch import nn

from tests.convert import blocks
from tests.convert.helpers import example, randomise
from tests.recipes.support import follow, on_two_ranks


def train_on_one_rank(rank):
    """Two steps on half of each batch give what the stock model gets from whole batches."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(blocks.Residual(project=True), blocks.NormAct(nn.SiLU()))

        def forward(self, x):
            return self.body(x)

        def training_step(self, x):
            return (self(x) - x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    stock, batches = randomise(Model()).double(), example((2, 4, blocks.C, 5, 5))
    model, optimizer = copy.deepcopy(stock), stock.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        stock.training_step(batch).backward()
        optimizer.step()

    os.environ["LOCAL_RANK"] = str(rank)  # Tells Lightning that the ranks are running already.
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "logger": False}
    settings["use_distributed_sampler"] = False
    loader = torch.utils.data.DataLoader(batches.chunk(2, dim=1)[rank], batch_size=None)
    _, fused = follow("Lightning", model=model, loader=loader, settings=settings)
    assert len(fused) == 4 and all("SyncBatchNorm" in pattern for pattern in fused)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="needs lightning")
def test_recipe(on_cpu_kernels, tmp_path):
    on_two_ranks(train_on_one_rank, tmp_path)
    (checkpoint,) = tmp_path.glob("checkpoints/*.ckpt")
    assert b"fusedbn" not in checkpoint.read_bytes()
