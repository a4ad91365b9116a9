"""Runs where the wheel is installed beside the newest torch, with no import of fusedbn.

So only the entry point can supply the backend. Any warning of fusedbn's is an error.
"""

import copy
import warnings

import torch
from torch import nn

warnings.filterwarnings("error", "fusedbn")


def losses_of(model: nn.Module, options: dict[str, bool] | None) -> torch.Tensor:
    model = copy.deepcopy(model)
    run = (
        model if options is None else torch.compile(model, backend="fusedbn", fullgraph=True, options=options)
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(run(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.manual_seed(0)
images, labels = torch.randn(8, 3, 6, 6), torch.randint(4, (8,))
network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(128, 4))
expected = losses_of(network, None)
assert expected[-1] < expected[0] / 2
for inductor in (False, True):
    torch.testing.assert_close(losses_of(network, {"inductor": inductor}), expected, rtol=1e-4, atol=1e-4)
print(f"the backend trains on torch {torch.__version__}, with Inductor and without")
