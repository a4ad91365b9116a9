import pytest

from fusedbn._fusions import conv1x1


@pytest.fixture
def fused(kernels, monkeypatch, request):
    """The device on which the conv1x1 kernels take whatever they can, fast or not. They must be used."""
    asked = []
    monkeypatch.setattr(conv1x1, "is_faster", lambda *problem: not asked.append(problem))
    yield kernels
    assert asked or not getattr(request.node, "passed", False), "the product was stored"
