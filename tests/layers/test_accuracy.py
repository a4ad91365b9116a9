"""Data on which float32 statistics and plain sums go wrong."""

import math

import pytest
import torch

from fusedbn import functional
from tests.oracle import DTYPES, Step, assert_near, batch_dims, in_layout, per_channel, real_type

LAYOUTS = pytest.mark.parametrize("layout", ["nchw", "nhwc"])


def ulps(actual, expected):
    spacing = torch.exp2(expected.abs().log2().floor()) * torch.finfo(actual.dtype).eps
    return ((actual.double() - expected) / spacing).abs().max().item()


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("value", [1000.1, 1e7, 1e10])
def test_a_constant_channel_gives_exactly_the_bias(device, value, dtype, layout):
    step = Step.random(device, (1, 5, 10, 10), dtype, layout)
    step.x.fill_(value)
    results = step.actual()
    assert torch.equal(results["y"], per_channel(step.bias, step.x).to(dtype).expand(step.x.shape))
    step.renorm = True
    assert all(result.isfinite().all() for result in [*results.values(), *step.actual().values()])


@LAYOUTS
@pytest.mark.parametrize("std", [1.0, 0.1])
def test_a_mean_of_10000_costs_no_accuracy(device, std, layout):
    step = Step.random(device, (16, 8, 24, 24), layout=layout)
    step.x.normal_(10_000, std)
    step.weight.fill_(1)
    assert (step.check()["y"] - step.expected()["y"]).abs().max() <= 4e-6


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_first_value_may_be_an_outlier(device, dtype, layout):
    step = Step.random(device, (32, 8, 32, 32), dtype, layout)
    step.x[0, :, 0, 0] = 30_000
    assert_near(step.actual()["spread"], step.expected()["spread"], roundings=32)


def test_an_overflowing_variance_is_never_a_plausible_number(device):
    step = Step.random(device, (2, 1))
    step.x = torch.tensor([[1e30], [-1e30]], device=device)
    y = step.actual()["y"]
    assert y.isnan().all() or torch.allclose(y.double(), step.expected()["y"])


@LAYOUTS
def test_parameter_gradients_are_within_one_ulp_of_the_same_statistics(device, layout):
    shape = (64, 4, 512, 512) if device == "cuda" else (8, 4, 96, 96)
    x, dy = (in_layout(torch.randn(shape, device=device) + shift, layout) for shift in (3, 1))
    variance, mean = torch.var_mean(x, batch_dims(x))
    invstd, weight = variance.rsqrt(), torch.randn(4, device=device)
    _, dweight, dbias = functional.batch_norm_backward(
        dy, x, weight, None, None, mean, invstd, True, 0, [True] * 3
    )
    dot = (dy.double() * (x.double() - per_channel(mean, x))).sum(batch_dims(x))
    assert ulps(dweight, dot * invstd) <= 1
    assert ulps(dbias, dy.double().sum(batch_dims(x))) <= 1


@LAYOUTS
def test_a_layers_dweight_survives_a_dy_with_mean_1(device, layout):
    step = Step.random(device, (64, 4, 512, 512) if device == "cuda" else (8, 4, 96, 96), layout=layout)
    step.dy += 1
    actual, expected = step.actual(), step.expected()
    assert ulps(actual["dweight"], expected["dweight"]) <= 2
    assert ulps(actual["dbias"], expected["dbias"]) <= 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_zero_weight(device, activation, training):
    step = Step.random(device, (6, 4, 5), activation=activation, training=training)
    step.weight.zero_()
    assert step.check()["dweight"].abs().min() > 0


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("residual", [False, True])
def test_nan_survives_a_relu_and_stays_in_its_channel(device, residual, poison, dtype, layout):
    step = Step.random(device, (4, 6, 7, 7), dtype, layout, residual, activation="relu")
    clean = step.actual()
    step.x[1, 2, 0, 0] = step.x[3, 2, 6, 6] = poison
    results, others = step.actual(), [0, 1, 3, 4, 5]
    for name in ("y", "dx"):
        assert results[name][:, 2].isnan().all()
        assert torch.equal(results[name][:, others], clean[name][:, others])
    assert results["dweight"][2].isnan() and torch.equal(results["dweight"][others], clean["dweight"][others])


@LAYOUTS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channel_sums(device, dtype, layout):
    step = Step.random(device, (7, 6, 9, 5), dtype, layout)
    dims, dy, x = batch_dims(step.x), step.dy.double(), step.x.double()
    total, dot = functional.channel_sum_and_dot(step.dy, step.x, step.mean)
    assert total.dtype == dot.dtype == real_type(dtype)
    assert_near(total, dy.sum(dims))
    assert_near(dot, (dy * (x - per_channel(step.mean, x))).sum(dims))
    assert torch.equal(functional.channel_dot(step.dy, step.x, step.mean), dot)
    assert_near(functional.channel_sum(step.x), x.sum(dims))


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_channel_sum_survives_cancellation(device, dtype, layout):
    large = torch.randn(40, 4, 10, 10, dtype=dtype) * (1e4 if dtype == torch.float32 else 1e10)
    x = torch.cat([large, torch.rand(1, 4, 10, 10, dtype=dtype), -large])
    exact = torch.tensor([math.fsum(x[:, c].flatten().tolist()) for c in range(4)], dtype=torch.float64)
    assert ulps(functional.channel_sum(in_layout(x.to(device), layout)).cpu(), exact) <= 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_infinite_sum_stays_infinite(device, dtype):
    x = torch.ones(40, 2, 8, dtype=dtype, device=device)
    x[3, 0, 1] = math.inf
    assert functional.channel_sum(x).tolist() == [math.inf, 320]


@pytest.mark.parametrize("mask", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1)], ids=str)
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_batch_norm_backward_matches_aten(device, dtype, train, mask):
    step, mask = Step.random(device, (5, 6, 4, 3), dtype), [bool(flag) for flag in mask]
    vectors = (step.weight, step.mean, step.spread, step.bias, step.spread.rsqrt())
    actual = functional.batch_norm_backward(step.dy, step.x, *vectors, train, 1e-5, mask)
    wide = [tensor.double().cpu() for tensor in (step.dy, step.x, *vectors)]
    expected = torch.ops.aten.native_batch_norm_backward(*wide, train, 1e-5, [True] * 3)
    for got, wanted, flag in zip(actual, expected, mask, strict=True):
        assert (got is not None) == flag
        if flag:
            assert_near(
                got, wanted, roundings=16 if got.element_size() > dtype.itemsize else 4
            )  # plain tiles
