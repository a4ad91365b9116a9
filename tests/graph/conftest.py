import pytest
import torch

from fusedbn._graph import worth


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def any_size(monkeypatch):
    """No site is too small to be taken from Inductor."""
    monkeypatch.setattr(worth, "FEWEST_ELEMENTS", 0)
