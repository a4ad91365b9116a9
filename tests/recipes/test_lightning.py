import copy
import datetime
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.convert import blocks
from tests.convert.helpers import example, randomise
from tests.recipes.support import follow


def train_on_one_rank(rank, store):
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
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "logger": False}
    settings["use_distributed_sampler"] = False
    loader = torch.utils.data.DataLoader(batches.chunk(2, dim=1)[rank], batch_size=None)
    _, sites = follow("Lightning", model=model, loader=loader, settings=settings)
    assert sites == {"activated": 2 * 3, "alone": 2 * 1}
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    dist.destroy_process_group()


@pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="needs lightning")
def test_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_on_one_rank, ((tmp_path / "store").as_uri(),), nprocs=2)
    (checkpoint,) = tmp_path.glob("checkpoints/*.ckpt")
    assert b"fusedbn" not in checkpoint.read_bytes()
