import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import backends

os.environ["FUSEDBN_STRICT"] = "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not backends.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.passed = False
    result = yield
    item.passed = True
    return result


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def built():
    backends.load_kernels()


@pytest.fixture
def kernels(built, request):
    """The device on which the kernels serve. A test that launched none fails, unless it says so."""
    before = backends.launches()
    with backends.on_kernels() as device:
        yield device
    if not getattr(request.node, "passed", False):  # it was skipped, or has failed already
        return
    launched = backends.launches() > before
    if request.node.get_closest_marker("launches_nothing"):
        assert not launched, "a kernel was launched"
    elif not request.node.get_closest_marker("may_use_aten"):
        assert launched, "a fallback served this test"


@pytest.fixture(params=["portable", pytest.param("kernels", marks=pytest.mark.kernel)])
def device(request):
    """Each backend in turn."""
    return "cpu" if request.param == "portable" else request.getfixturevalue("kernels")


@pytest.fixture
def process_group(monkeypatch):
    """A default group of this one process."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    backend = "cpu:gloo,cuda:nccl" if backends.HAS_GPU else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
