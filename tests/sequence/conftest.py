import pytest

from fusedbn._fusions import conv1d, product


@pytest.fixture(autouse=True)
def _every_size_takes_the_kernels(monkeypatch):
    monkeypatch.setattr(product, "FEWEST_ELEMENTS_UNTRACED", 0)
    for rule in ("depthwise_is_faster", "one_by_one_is_faster"):
        monkeypatch.setattr(conv1d, rule, lambda *_: True)
