"""Random problems under random plans, and the planner against the limits of real GPUs."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fusedbn import functional
from tests.backends import GPUS, SCHEDULES, forced_plan, plan_for
from tests.oracle import ACTIVATIONS, DTYPES, Step, batch_dims, in_layout

pytestmark = pytest.mark.kernel

shapes = st.tuples(st.integers(1, 40), st.integers(1, 40), st.lists(st.integers(1, 9), max_size=3)).map(
    lambda parts: (*parts[:2], *parts[2])
)
layouts = st.sampled_from(["nchw", "nhwc"])
plans = st.fixed_dictionaries(
    {"threads": st.sampled_from([32, 64, 96, 256]), "schedule": st.sampled_from(SCHEDULES)},
    optional={
        "width": st.integers(1, 9),
        "team": st.integers(1, 4),
        "teams": st.integers(1, 5),
        "slots": st.integers(1, 12),
        "depth": st.sampled_from([4, 8]),
        "hints": st.integers(0, 3),
    },
)


def moved(tensor, offset, step):
    """The same values at another storage offset, and `step` times as far apart."""
    storage = tensor.new_zeros(offset + step * tensor.numel())
    return storage.as_strided(tensor.shape, [step * s for s in tensor.stride()], offset).copy_(tensor)


@settings(max_examples=150)
@given(
    shape=shapes,
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
    placement=st.tuples(st.sampled_from([0, 1, 8]), st.sampled_from([1, 1, 2])),
    options=st.fixed_dictionaries(
        {
            "residual": st.booleans(),
            "training": st.booleans(),
            "renorm": st.booleans(),
            "activation": st.sampled_from([None, "relu", *ACTIVATIONS]),
        }
    ),
    plan=plans,
)
def test_any_problem_under_any_plan(kernels, shape, dtype, layout, placement, options, plan):
    assume(8 * shape[1] <= math.prod(shape) <= 40_000)
    torch.manual_seed(0)
    step = Step.random(kernels, shape, dtype, layout, **options)
    step.x = moved(step.x, *placement)
    with forced_plan(**plan):
        step.check()


@settings(max_examples=150)
@given(shape=shapes, dtype=st.sampled_from(DTYPES), layout=layouts, plan=plans)
def test_each_element_is_covered_exactly_once(kernels, shape, dtype, layout, plan):
    assume(math.prod(shape) <= 40_000)
    # Sums of small positive integers are exact, so one that is missed or repeated shows.
    x = in_layout(torch.randint(1, 100, shape, device=kernels).to(dtype), layout)
    with forced_plan(**plan):
        assert torch.equal(functional.channel_sum(x).double(), x.double().sum(batch_dims(x)))


def any_size(largest_power):
    return st.integers(0, largest_power).flatmap(lambda power: st.integers(1, 2**power))


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=300)
@given(
    size=st.tuples(any_size(16), any_size(14), any_size(18)),
    planar=st.booleans(),
    element_bytes=st.sampled_from([2, 4, 8]),
    streams=st.sampled_from([(1, 0), (1, 16), (2, 0), (2, 4), (2, 16)]),
    phases=st.sampled_from([(1, 1), (1, 0), (0, 1)]),
    cooperative=st.booleans(),
    forced=st.just({})
    | plans
    | st.just({"schedule": "grid", "threads": 512, "width": 64, "team": 999, "depth": 8}),
)
def test_plans_respect_the_gpu(built, gpu, size, planar, element_bytes, streams, phases, cooperative, forced):
    assume(math.prod(size) * element_bytes < 2**33)
    batch, channels, plane = size if planar else (size[0] * size[2], size[1], 1)
    assume(batch < 2**30)
    limits, lanes = GPUS[gpu]._replace(cooperative=cooperative), 16 // element_bytes
    plan = plan_for((batch, channels, plane, planar, element_bytes, *streams, *phases), limits, **forced)
    assert 32 <= plan.threads <= 512 and plan.threads % 32 == 0
    assert 0 < plan.shared_bytes <= limits.shared_per_block
    assert 0 < plan.teams <= plan.stripes and 0 < plan.team * plan.teams < 2**31
    across = 1 if planar else plan.width * lanes
    assert across <= plan.threads and (plan.stripes - 1) * across < plan.columns <= plan.stripes * across
    steps = math.ceil(plan.items / (plan.team * (plan.threads // plan.width)))
    assert plan.slots >= min(plan.depth, steps)
    assert plan.schedule != "block" or plan.team == 1
    assert plan.schedule != "cluster" or 1 < plan.team <= limits.max_cluster
    if plan.schedule == "grid":
        per_sm = math.ceil(plan.team * plan.teams / limits.sms)
        assert cooperative and per_sm * (plan.shared_bytes + 1024) <= limits.shared_per_sm
        assert per_sm * plan.threads <= (768 if planar else 512)


def test_a_tensor_beyond_the_limit_is_refused(built):
    with pytest.raises(ValueError, match="64 GiB"):
        plan_for((2**20, 2**8, 2**8, True, 2, 1, 0, 1, 1), GPUS["sm_90"])
