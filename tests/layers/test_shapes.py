"""Shapes, layouts, types and fusions, with the plans that the planner picks."""

import pytest
import torch
from torch import nn

from tests.oracle import ACTIVATIONS, DTYPES, Step, assert_near, channels_last


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("channels", [1, 3, 65, 80, 96, 192, 768, 1000])
def test_every_channel_is_written(device, channels, layout):
    Step.random(device, (4, channels, 3, 2), layout=layout).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    "shape", [(9, 8, 1, 1), (3, 5, 7, 7), (1, 8, 9, 9), (2, 4, 14, 14), (1, 3, 20, 20)], ids=str
)
def test_every_element_is_counted(device, shape, layout, dtype):
    Step.random(device, shape, dtype, layout).check()


@pytest.mark.parametrize("shape", [(70_000, 2), (2, 2, 70_000), (8, 70_000), (3, 2, 70_000, 1)], ids=str)
def test_a_dimension_above_65535(device, shape):
    Step.random(device, shape).check()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(6, 8), (4, 6, 10), (3, 8, 5, 4), (4, 8, 5, 1), (2, 6, 3, 4, 5)], ids=str)
def test_results_have_pytorchs_memory_format(device, shape, layout):
    step = Step.random(device, shape, layout=layout)
    results = step.check()
    expected = nn.functional.batch_norm(step.x.cpu(), None, None, training=True)
    for name in ("y", "dx") if len(shape) != 3 else ("y",):
        assert results[name].squeeze().stride() == expected.squeeze().stride()


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("residual", [False, True], ids=["alone", "residual"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fusions(device, dtype, activation, residual, training):
    layout = "nhwc" if residual == training else "nchw"
    options = {"activation": activation, "training": training, "renorm": dtype == torch.float16}
    Step.random(device, (5, 8, 3, 5), dtype, layout, residual, **options).check()


@pytest.mark.parametrize(
    "module", [nn.LeakyReLU(0.3), nn.ELU(0.5), nn.GELU("tanh"), nn.ReLU(), nn.Mish()], ids=str
)
def test_an_activation_module_brings_its_settings(device, module):
    Step.random(device, (9, 4, 5), activation=module, residual=True).check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_16_bit_parameters(device, dtype, training):
    results = Step.random(device, (6, 8, 4, 4), dtype, parameters=dtype, training=training).check()
    assert results["dweight"].dtype == dtype


VIEWS = {
    "channels-last": channels_last,
    "offset-1": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "sliced": lambda t: t.repeat_interleave(2, dim=2)[:, :, ::2],
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "expanded": lambda t: t[:, :, :1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["x", "dy", "residual"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_each_tensor_may_have_its_own_strides(device, layout, name, view):
    step = Step.random(
        device, (4, 6, 5, 3), layout=layout, residual=True, activation=None if name == "dy" else "silu"
    )
    setattr(step, name, VIEWS[view](getattr(step, name)))
    step.check()


def test_gradient_of_a_sum(device):
    step = Step.random(device, (4, 6, 5, 3), residual=True)
    step.dy = torch.ones((), device=device).expand(step.x.shape)
    step.check()


def test_strided_parameters(device):
    step = Step.random(device, (8, 6, 5))
    step.weight, step.bias = step.weight.repeat_interleave(2)[::2], step.bias[:1].expand(6)
    step.check()


def test_residual_of_another_dtype(device):
    step = Step.random(device, (4, 8, 5, 3), torch.bfloat16, residual=True, activation="relu")
    expected = step.expected()
    step.residual = step.residual.float()
    actual = step.actual()
    assert (actual["y"].dtype, actual["dresidual"].dtype) == (torch.bfloat16, torch.float32)
    assert_near(actual["y"], expected["y"], roundings=1)
    assert_near(actual["dresidual"], expected["dresidual"])
