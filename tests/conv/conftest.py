import pytest

from fusedbn._ops import pointwise


@pytest.fixture
def fused(kernels, monkeypatch, request):
    """The device on which the pointwise kernels take whatever they can, fast or not. They must be used."""
    asked = []
    monkeypatch.setattr(pointwise, "is_faster", lambda *problem: not asked.append(problem))
    yield kernels
    assert asked or not getattr(request.node, "passed", False), "the product was stored"
