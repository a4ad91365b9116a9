"""On the emulator, tensors end at a page that cannot be read. On a GPU, tests/sanitize.sh does this job."""

import ctypes
import mmap

import pytest
import torch

from tests.backends import forced_plan
from tests.kernels.test_schedules import PLANS
from tests.oracle import Step

pytestmark = pytest.mark.kernel


def before_guard_page(tensor):
    if tensor.is_cuda:
        return tensor
    size = -(-tensor.nbytes // 16) * 16
    readable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, readable + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + readable), mmap.PAGESIZE, 0) == 0
    memory[:readable] = 0xFF  # NaN in every type
    return (
        memory[readable - size :].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)
    )


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((9, 3, 8, 4), "nchw"), ((9, 3, 7, 5), "nchw"), ((11, 20, 3, 5), "nhwc"), ((301, 3), "nhwc")],
    ids=str,
)
@pytest.mark.parametrize("plan", PLANS)
def test_nothing_is_read_past_the_end(kernels, plan, shape, layout):
    step = Step.random(kernels, shape, layout=layout, residual=True, activation="silu")
    step.x, step.dy, step.residual = map(before_guard_page, (step.x, step.dy, step.residual))
    with forced_plan(**PLANS[plan]):
        step.check()
