import pytest
import torch

from fusedbn._ops.linear import linear_kernels
from fusedbn.extensions.loader import OPS


@pytest.fixture
def split_linear():
    assert linear_kernels()
    return OPS.split_linear


@pytest.fixture(params=["hopper", "cublas"])
def route(request):
    if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param
