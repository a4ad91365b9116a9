import pytest
import torch

from fusedbn._fusions import cat, conv1x1, pre_activation, stored1x1


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def never_stored(monkeypatch):
    """The conv1x1 kernels take whatever they can, fast or not."""
    monkeypatch.setattr(conv1x1, "is_faster", lambda *problem: True)


@pytest.fixture
def any_1x1(monkeypatch):
    """A stored 1x1 convolution reads a norm's input or a cat's parts wherever it can, fast or not."""
    monkeypatch.setattr(conv1x1, "is_faster", lambda *problem: False)
    monkeypatch.setattr(pre_activation, "FEWEST_ELEMENTS", 0)
    for fusion in (stored1x1, cat):
        monkeypatch.setattr(fusion, "is_faster", lambda *problem: True)
