import pytest
import torch

from fusedbn.extensions.loader import OPS, available


@pytest.fixture
def split_linear():
    assert available("gemm_scale_bn")
    return OPS.split_linear


@pytest.fixture(params=["hopper", "cublas"])
def route(request):
    if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param
