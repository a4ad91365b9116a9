import pytest

from fusedbn._ops.linear import linear_kernels
from fusedbn.extensions.loader import OPS
from tests.backends import ARCHITECTURE


@pytest.fixture
def split_linear():
    assert linear_kernels()
    return OPS.split_linear


@pytest.fixture(params=["hopper", "cublas"])
def route(request):
    if request.param == "hopper" and ARCHITECTURE != 90:
        pytest.skip("needs a Hopper GPU")
    if ARCHITECTURE < 80:
        pytest.skip("needs float64 tensor cores")
    return request.param
