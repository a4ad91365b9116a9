import pytest
import torch

from fusedbn._fusions import conv1x1


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def never_stored(monkeypatch):
    """The conv1x1 kernels take whatever they can, fast or not."""
    monkeypatch.setattr(conv1x1, "is_faster", lambda *problem: True)
