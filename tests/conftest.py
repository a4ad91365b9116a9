import gc
import multiprocessing
import multiprocessing.forkserver
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedbn._plain_call import SMALL_BYTES
from tests import backends

os.environ["FUSEDBN_STRICT"] = "1"
# Inductor's own CPU code is not under test. Without vector instructions it compiles several times sooner.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not backends.HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all that has been imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.passed = False
    result = yield
    item.passed = True
    return result


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def any_size(monkeypatch):
    """No site is too small to be taken from Inductor."""
    monkeypatch.setattr("fusedbn._fusions.inductor.FEWEST_ELEMENTS", 0)


@pytest.fixture(scope="session")
def built():
    backends.load_kernels()


@pytest.fixture
def kernels(built, request, monkeypatch):
    """The device on which the kernels serve. A test that launched none fails, unless it says so."""
    monkeypatch.setitem(SMALL_BYTES, True, -1)  # or `fused.batch_norm` would leave small tensors to PyTorch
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


@pytest.fixture(scope="session")
def processes():
    """A multiprocessing context whose processes need not import torch, which takes seconds.

    They do not see a test's changes to os.environ.
    """
    if backends.HAS_GPU:  # CUDA does not survive a fork
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "torch._inductor.compile_fx"])
    multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture
def forked_children(processes, monkeypatch):
    """The harness starts its processes in that context. test_isolation.py has them start as for a user."""
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: processes)


@pytest.fixture
def process_group(monkeypatch):
    """A default group of this one process."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    backend = "cpu:gloo,cuda:nccl" if backends.HAS_GPU else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
