"""An average pooling goes before a 1x1 convolution, and before no other."""

import pytest
import torch.nn.functional as F

from tests.graph.support import Block, Compiled, assert_same_step, rows, twins, widest

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]


def kept(m, y):
    z = m.conv(y)
    return F.avg_pool2d(z, 2) * z.sum()


@pytest.mark.parametrize(
    ("tail", "swaps"),
    [
        (lambda m, y: F.avg_pool2d(m.conv(y), 2), True),
        (lambda m, y: F.avg_pool2d(F.conv2d(y, m.conv.weight[:, :4], groups=2), (1, 5)), True),
        (lambda m, y: F.avg_pool2d(m.wide(y), 2), False),
        (lambda m, y: F.avg_pool2d(F.conv2d(y, m.conv.weight, stride=2), 2), False),
        (lambda m, y: F.avg_pool2d(F.conv2d(y, m.conv.weight, padding=1), 2), False),
        (lambda m, y: F.avg_pool2d(m.conv(y), 2, padding=1), False),
        (kept, False),
    ],
)
def test_transition(tail, swaps, kernels, any_size):
    stock, model = twins(Block(lambda m, x: tail(m, m.bn(x).relu())), kernels, widest(kernels))
    compiled = Compiled(model, "traced")
    assert_same_step(stock, compiled, rows(kernels))
    assert compiled.patterns == ["bn + relu" + " + average pool" * swaps]
