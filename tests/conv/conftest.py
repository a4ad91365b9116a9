import pytest

from fusedbn._ops import pointwise


@pytest.fixture
def fused(kernels, monkeypatch):
    """The device on which the pointwise kernels take whatever they can, fast or not. They must be used."""
    asked = []
    monkeypatch.setattr(pointwise, "is_faster", lambda *problem: not asked.append(problem))
    yield kernels
    assert asked, "the product was stored"
