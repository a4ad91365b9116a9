"""The 1x1 kernels on every depth, activation, tiling and kind of memory."""

import itertools

import pytest
import torch
from torch import nn

from tests.backends import GPUS, forced_plan
from tests.conv.steps import LEAVES, ConvStep, forced_tilings
from tests.oracle import ACTIVATIONS

pytestmark = pytest.mark.kernel
# No activation; a ReLU with its mask; one that is recomputed; and one that is recomputed with the residual.
GATES = [
    {"conv_bias": True, "residual": True},
    {"activation": "relu", "residual": True},
    {"activation": "silu"},
    {"activation": "silu", "residual": True, "conv_bias": True},
]


def names(options):
    return "-".join(map(str, options.values())) if isinstance(options, dict) else None


@pytest.mark.parametrize("gate", GATES, ids=names)
@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype"),
    [
        (8, 8, torch.bfloat16),
        (24, 144, torch.float16),
        (40, 72, torch.bfloat16),
        (96, 40, torch.float16),
        (112, 264, torch.bfloat16),
        (160, 48, torch.float16),
        (256, 136, torch.bfloat16),
    ],
)
def test_widths(fused, inputs, outputs, dtype, gate):
    ConvStep.random(fused, (3, inputs, 7, 5), outputs, dtype, **gate).check()


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "activation", [*ACTIVATIONS, nn.GELU("tanh"), nn.LeakyReLU(0.3), nn.ELU(0.5)], ids=str
)
def test_activations(fused, activation, residual):
    ConvStep.random(fused, (2, 16, 9, 7), 40, torch.float16, activation=activation, residual=residual).check()


@pytest.mark.parametrize("gate", GATES, ids=names)
@pytest.mark.parametrize("inputs", [32, 136])
def test_eval(fused, inputs, gate):
    ConvStep.random(fused, (3, inputs, 5, 5), 56, training=False, **gate).check()


@pytest.mark.parametrize("gate", GATES[1:3], ids=names)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", [*LEAVES, None])
def test_one_gradient_alone(fused, wanted, training, gate):
    frozen = tuple(name for name in LEAVES if name != wanted)
    ConvStep.random(fused, (2, 8, 5, 5), 16, training=training, frozen=frozen, conv_bias=True, **gate).check()


@pytest.mark.parametrize("gate", GATES[1:], ids=names)
@pytest.mark.parametrize(
    "tiling",
    [
        {"slices": 1, "row_warps": 1, "rows": 16, "stages": 2, "sharing": 1},
        {"slices": 3, "row_warps": 2, "rows": 48, "stages": 8},
        {"slices": 2, "row_warps": 16, "rows": 128, "stages": 3},
    ],
    ids=names,
)
def test_tilings(fused, tiling, gate):
    with forced_tilings(**tiling):
        ConvStep.random(fused, (5, 72, 11, 9), 104, **gate).check()


@pytest.mark.parametrize("gpu", ["sm_80", "sm_86"])
def test_the_largest_tiles_fit_other_gpus(fused, gpu):
    # The emulator's own shared memory is sm_86's.
    limits = GPUS[gpu if fused == "cuda" else "sm_86"]._replace(sms=2)
    with forced_plan(limits):
        ConvStep.random(fused, (2, 256, 6, 6), 256, **GATES[3]).check()


@pytest.mark.parametrize(
    ("shape", "stride"),
    [
        ((3, 16, 8, 8), 2),
        ((3, 16, 7, 9), 2),
        ((4, 16, 7, 8), (1, 3)),
        ((9, 16, 2, 2), 2),
        ((2, 16, 4, 5, 6), 2),
    ],
)
def test_strides(fused, shape, stride):
    step = ConvStep.random(fused, shape, 24, geometry={"stride": stride}, **GATES[1])
    assert step.check()["dx"].movedim(1, -1).is_contiguous()


def test_views_of_larger_tensors(fused):
    step = ConvStep.random(fused, (3, 16, 5, 6), 24, **GATES[3])
    expected = step.check()

    def inside(tensor, margin, width):
        rows = tensor.movedim(1, -1)
        larger = rows.new_full((*rows.shape[:-1], rows.size(-1) + width), torch.nan)
        return larger[..., margin : margin + rows.size(-1)].copy_(rows).movedim(-1, 1)

    dense = {name: getattr(step, name) for name in ("x", "conv_weight", "residual", "dy")}
    for (name, tensor), margins in itertools.product(dense.items(), [(8, 16), (1, 3)]):
        vars(step).update(dense, **{name: inside(tensor, *margins)})
        torch.testing.assert_close(step.run(), expected, rtol=0, atol=0)


def test_without_parameters(fused):
    step = ConvStep.random(fused, (3, 16, 5, 6), 24, activation="hardswish")
    step.weight = step.bias = None
    step.check()


def test_results_repeat_bit_for_bit(fused):
    step = ConvStep.random(fused, (8, 64, 28, 28) if fused == "cuda" else (4, 24, 9, 9), 96, **GATES[1])
    first = step.run()
    for _ in range(50 if fused == "cuda" else 1):  # the emulator reverses its order with each launch
        torch.testing.assert_close(step.run(), first, rtol=0, atol=0)
