import pytest

from fusedbn._fusions import depthwise, product, shortcut, stored1x1


@pytest.fixture(autouse=True)
def _every_size_takes_the_kernels(monkeypatch):
    monkeypatch.setattr(product, "FEWEST_ELEMENTS_UNTRACED", 0)
    for fusion in (depthwise, shortcut, stored1x1):
        monkeypatch.setattr(fusion, "is_faster", lambda *_: True)
