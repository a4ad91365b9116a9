"""Under Inductor, autocast's copies of the weights are made together."""

import pytest
import torch
from torch import nn

from fusedbn._fusions import casts
from tests.graph.support import C, Compiled, assert_as_accurate, batch, twins

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]


class Chain(nn.Module):
    """Of its weights, one is frozen, one serves twice, one gets no gradient, and one is changed."""

    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(C)
        self.convs = nn.ModuleList(nn.Conv2d(C, C, 3, padding=1, bias=place == 1) for place in range(7))
        self.convs[2].requires_grad_(False)

    def forward(self, x):
        y = self.bn(self.convs[0](x))
        for place in (1, 2, 3, 4, 3):
            y = self.convs[place](y) * 2
        y = y + self.convs[5](y).detach()
        with torch.no_grad():
            self.convs[6].weight.mul_(2)
        return self.convs[6](y)


def test_only_weights_that_nothing_else_can_see_are_cast_together(kernels, monkeypatch):
    sizes, cast_together = [], casts._Casts.apply
    monkeypatch.setattr(
        casts._Casts, "apply", lambda *given: sizes.append(len(given) - 1) or cast_together(*given)
    )
    monkeypatch.setattr("fusedbn._fusions.inductor.FEWEST_ELEMENTS", 0)
    torch.compiler.reset()
    stock, model = twins(Chain(), kernels, torch.float32)
    x = batch(kernels, torch.float32, (3, C, 6, 5)).contiguous(memory_format=torch.channels_last)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_as_accurate(stock, Compiled(model, "inductor"), x)
    assert set(sizes) == {5} and model.convs[5].weight.grad is None
