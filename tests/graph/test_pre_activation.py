"""A norm whose input is also a shortcut, and whose backward adds that shortcut's gradient."""

import pytest
import torch
from torch.nn import functional as F

from tests.graph.support import Block, Compiled, assert_as_accurate, rows, twins

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "without_tf32", "any_1x1")]

ADDED = "the shortcut's gradient"


def branch(m, x):
    return F.silu(m.other(m.conv(F.silu(m.bn(x)))))


def block(m, x):
    x = m.wide(x)
    return branch(m, x) + x


def in_place_and_with_a_third_use(m, x):
    x = m.wide(x)
    return m.wide(branch(m, x)).add_(x) * x.tanh()


def with_a_hook(m, x):
    x = m.wide(x)
    y = branch(m, x)
    x.register_hook(lambda grad: 2 * grad)
    return y + x


@pytest.mark.parametrize("form", ["traced", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("function", [block, in_place_and_with_a_third_use, with_a_hook])
def test_the_second_step_adds_the_gradient(function, form, kernels):
    stock, model = twins(Block(function), kernels, torch.float32)
    compiled, x = Compiled(model, form, dynamic=function is block), rows(kernels).float()
    assert_as_accurate(stock, compiled, x)
    if function is not with_a_hook:  # Some releases put the hook into the graph, and others break it there.
        assert ADDED in compiled.patterns[0]
        with torch.autocast(kernels, torch.bfloat16):
            y = compiled(x.requires_grad_().clone())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y.sum().backward()
        assert [event.name for event in profile.events()].count("fusedbn::_second_steps") == 1
