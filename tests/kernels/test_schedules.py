"""Every schedule, on shapes with every kind of edge, small enough for the emulator and the sanitizers."""

import pytest
import torch

from fusedbn import functional
from tests.backends import GPUS, forced_plan, last_plan
from tests.oracle import ACTIVATIONS, DTYPES, Step

pytestmark = pytest.mark.kernel

PLANS = {
    "block": {"schedule": "block", "threads": 64, "width": 2},
    "block-reread": {"schedule": "block", "threads": 32, "width": 3, "slots": 4, "depth": 4, "teams": 2},
    "cluster": {"schedule": "cluster", "threads": 64, "width": 2, "team": 2, "slots": 5, "depth": 4},
    "grid": {"schedule": "grid", "threads": 96, "width": 3, "team": 3, "depth": 8},
    "grid-waves": {
        "schedule": "grid",
        "threads": 64,
        "width": 2,
        "team": 2,
        "teams": 2,
        "slots": 6,
        "depth": 4,
    },
    "split": {"schedule": "split", "threads": 64, "width": 4, "team": 3, "teams": 2, "depth": 4},
}
SHAPES = {
    "planes": ((37, 3, 16, 12), "nchw"),
    "odd-planes": ((45, 5, 11, 13), "nchw"),
    "rows": ((9, 40, 7, 9), "nhwc"),
}
FUSIONS = {
    "plain": {},
    "relu": {"activation": "relu"},
    "add-relu": {"activation": "relu", "residual": True},
    "add-silu": {"activation": "silu", "residual": True},
}


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("plan", PLANS)
def test_schedule(kernels, plan, shape, dtype, fusion):
    size, layout = SHAPES[shape]
    with forced_plan(**PLANS[plan]):
        Step.random(kernels, size, dtype, layout, **FUSIONS[fusion]).check()
    assert last_plan().schedule == PLANS[plan]["schedule"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("plan", PLANS)
def test_renorm_reads_its_statistics_before_it_updates_them(kernels, plan, shape, dtype):
    size, layout = SHAPES[shape]
    with forced_plan(**PLANS[plan]):
        Step.random(kernels, size, dtype, layout, renorm=True).check()


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("plan", ["block-reread", "grid"])
def test_eval(kernels, plan, shape, fusion):
    size, layout = SHAPES[shape]
    with forced_plan(**PLANS[plan]):
        Step.random(kernels, size, torch.float16, layout, training=False, **FUSIONS[fusion]).check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 6, 65])
def test_rows_that_do_not_fill_chunks(kernels, channels, dtype):
    with forced_plan(threads=64, width=2, team=2):
        Step.random(kernels, (1001, channels), dtype, activation="relu", residual=True).check()


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("shape", [(33, 5, 7, 7), (40, 8, 3, 1)], ids=str)
def test_eval_walks_small_odd_planes_as_rows(kernels, shape, fusion):
    step = Step.random(kernels, shape, training=False, **FUSIONS[fusion])
    expected = step.check()["y"]
    with torch.no_grad():
        state = (step.mean, step.spread, step.weight, step.bias)
        y = functional.batch_norm(step.x, *state, residual=step.residual, activation=step.activation)
    assert torch.equal(y, expected) and last_plan().columns > shape[1]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate_is_recomputed_for_chunks_that_are_read_again(kernels, activation):
    with forced_plan(**PLANS["block-reread"]):
        Step.random(kernels, (200, 24), activation=activation).check()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("gpu", GPUS)
def test_plan_of_another_gpu(kernels, gpu, layout):
    limits = GPUS[gpu]
    if kernels == "cpu":  # the emulator has no more than this
        limits = limits._replace(sms=6, shared_per_block=min(limits.shared_per_block, 99 * 1024))
    shape = (6, 8, 48, 48) if kernels == "cpu" else (16, 32, 96, 96)
    with forced_plan(limits):
        Step.random(kernels, shape, layout=layout, activation="relu", residual=True).check()
    assert limits.max_cluster > 1 or last_plan().schedule != "cluster"


def test_refused_cooperative_launch_takes_the_split_schedule(kernels):
    with forced_plan(GPUS["sm_90"]._replace(sms=2000), schedule="grid", threads=512, team=1000):
        Step.random(kernels, (64, 4)).check()
    assert last_plan().schedule == "split"
