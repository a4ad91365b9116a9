"""With a process group, no launch waits for the SMs that a collective on another stream holds."""

import pytest
import torch

import fusedbn
from tests.backends import GPUS, forced_plan, last_plan, plan_for
from tests.oracle import Step, Unfused, assert_same_training, channels_last, randomized

pytestmark = pytest.mark.kernel

# Batch, channels, plane, planar and element bytes of layers that take a cooperative launch on their own.
LARGE_LAYERS = [
    (32 * 56 * 56, 64, 1, False, 2),
    (128 * 14 * 14, 256, 1, False, 2),
    (128 * 14 * 14, 1024, 1, False, 2),
    (128 * 56 * 56, 256, 1, False, 2),
    (8, 32, 256 * 256, True, 4),
    (2, 2, 1024 * 1024, True, 4),
]


@pytest.mark.launches_nothing
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("layer", LARGE_LAYERS, ids=str)
def test_no_plan_needs_many_sms_at_once(kernels, layer, gpu):
    for tensors in (1, 2):
        plan = plan_for((*layer, tensors, 0, True, True), GPUS[gpu]._replace(cooperative=False))
        assert plan.schedule != "grid" and (plan.schedule != "cluster" or plan.team <= 8)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_group_that_is_made_after_the_first_call(kernels, compiled, request):
    torch.compiler.reset()
    layer = randomized(fusedbn.BatchNorm2d(8)).to(kernels)
    stock, run = Unfused(layer), torch.compile(layer, backend="aot_eager") if compiled else layer
    x = channels_last(torch.randn(4, 8, 9, 9, device=kernels))

    def schedules():
        seen = []

        def noting(x):
            y = run(x)
            seen.append(last_plan().schedule)
            return y

        assert_same_training(noting, layer, stock, stock, x)
        return [*seen, last_plan().schedule]

    with forced_plan(GPUS["sm_86"]._replace(sms=4), schedule="grid", team=2):
        assert schedules() == ["grid", "grid"]
        request.getfixturevalue("process_group")
        assert schedules() == ["split", "split"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((32, 64, 56, 56), "nhwc"),
        ((128, 1024, 14, 14), "nhwc"),
        ((128, 256, 56, 56), "nhwc"),
        ((8, 32, 256, 256), "nchw"),
    ],
    ids=str,
)
def test_a_layer_ends_while_another_stream_is_busy(kernels, process_group, shape, layout):
    step = Step.random(kernels, shape, torch.bfloat16, layout, activation="relu")
    step.check()
    torch.cuda._sleep(1)  # loading a kernel waits for the device
    step.actual()
    torch.cuda.synchronize()
    busy = torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(10**9)
    step.actual()
    torch.cuda.current_stream().synchronize()
    assert not busy.query()
    torch.cuda.synchronize()
