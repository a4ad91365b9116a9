import pytest
import torch

from fusedbn._graph import worth
from fusedbn._ops import pointwise


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def any_size(monkeypatch):
    """No site is too small to be taken from Inductor."""
    monkeypatch.setattr(worth, "FEWEST_ELEMENTS", 0)


@pytest.fixture
def never_stored(monkeypatch):
    """The pointwise kernels take whatever they can, fast or not."""
    monkeypatch.setattr(pointwise, "is_faster", lambda *problem: True)
