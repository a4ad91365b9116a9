"""Trains a small residual network with SyncBatchNorm: torchrun --nproc-per-node 2 examples/train_ddp.py"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fusedbn


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, padding=1, bias=False), fusedbn.SyncBatchNorm(16)
        self.conv2, self.bn2 = nn.Conv2d(16, 16, 3, padding=1, bias=False), fusedbn.SyncBatchNorm(16)
        self.head = nn.Linear(16, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x), activation="relu")
        x = self.bn2(self.conv2(x), residual=x, activation="relu")
        return self.head(x.mean((2, 3)))


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    model = nn.parallel.DistributedDataParallel(Network().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(dist.get_rank())
    for step in range(41):
        labels = torch.randint(3, (4,), device=device)  # too few for one rank's own statistics
        images = torch.randn(4, 3, 8, 8, device=device) + nn.functional.one_hot(labels, 3)[..., None, None]
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
