import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedbn
from fusedbn import apex
from fusedbn.apex import syncbn
from tests.oracle import Step, assert_near, batch_dims


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fuse_relu", [True, False])
@pytest.mark.parametrize("channel_last", [True, False])
@pytest.mark.parametrize("shape", [(9, 5), (4, 5, 3), (3, 5, 4, 2)], ids=str)
def test_layer(device, shape, channel_last, fuse_relu, training):
    step = Step.random(
        device, shape, residual=True, activation="relu" if fuse_relu else None, training=training
    )
    expected = step.expected()
    layer = apex.SyncBatchNorm(5, channel_last=channel_last, fuse_relu=fuse_relu).to(device).train(training)
    state = {"weight": step.weight, "bias": step.bias, "running_mean": step.mean, "running_var": step.spread}
    layer.load_state_dict(state, strict=False)
    place = -1 if channel_last else 1
    x, z = (t.movedim(1, place).contiguous().requires_grad_() for t in (step.x, step.residual))
    y = layer(x, z=z).movedim(place, 1)
    y.backward(step.dy)
    found = {"y": y, "dx": x.grad.movedim(place, 1), "dresidual": z.grad.movedim(place, 1)}
    for name, value in {**found, "dweight": layer.weight.grad, "spread": layer.running_var}.items():
        assert_near(value, expected[name], name, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("suffix", ["", "_c_last"])
@pytest.mark.parametrize("channels", [3, 80])
def test_the_functions_make_batch_norm_of_two_ranks(device, channels, suffix, dtype):
    step = Step.random(device, (7, channels, 4, 3), dtype)
    expected, place = step.expected(), -1 if suffix else 1
    xs, dys = (t.movedim(1, place).contiguous().split([2, 5]) for t in (step.x, step.dy))
    counts = torch.tensor([24, 60], dtype=torch.int32, device=device)

    def call(name, *arguments):
        return getattr(syncbn, name + suffix)(*arguments)

    means, variances = map(torch.stack, zip(*(call("welford_mean_var", x) for x in xs), strict=True))
    mean, unbiased, inv_std = syncbn.welford_parallel(means, variances, counts, 1e-5)
    assert mean.dtype == torch.float32
    assert_near(unbiased, step.x.double().var(batch_dims(step.x)), roundings=8)
    state = (mean, inv_std, step.weight)
    ys = [
        call("batchnorm_forward", x, *((None, *state, step.bias, False) if suffix else (*state, step.bias)))
        for x in xs
    ]
    sums = [call("reduce_bn", dy, x, *state) for dy, x in zip(dys, xs, strict=True)]
    sum_dy, sum_dy_xmu, dweight, dbias = map(sum, zip(*sums, strict=True))
    dxs = [
        call("batchnorm_backward", dy, x, *state, sum_dy, sum_dy_xmu, counts)
        for dy, x in zip(dys, xs, strict=True)
    ]
    y, dx = (torch.cat(parts).movedim(place, 1) for parts in (ys, dxs))
    for name, value in {"y": y, "dx": dx, "dweight": dweight, "dbias": dbias}.items():
        assert_near(value, expected[name], name, 1 if value.element_size() == 2 else 16)
    assert [t.numel() for t in call("reduce_bn", dys[0], xs[0], mean, inv_std, None)] == [
        channels,
        channels,
        0,
        0,
    ]


@pytest.mark.parametrize("with_z", [True, False])
def test_fused_relu_functions(device, with_z):
    x, z, dy = (torch.randn(3, 4, 6, device=device) for _ in range(3))
    state = mean, inv_std, weight, shift = [torch.randn(6, device=device) for _ in range(4)]
    before = (x.double() - mean) * inv_std * weight + shift + (z if with_z else 0)
    z = z if with_z else None
    assert_near(syncbn.batchnorm_forward_c_last(x, z, *state, True), F.relu(before))
    assert torch.equal(syncbn.relu_bw_c_last(dy, x, z, *state), dy * (before > 0))


def test_counts_stay_exact_and_empty_ranks_are_ignored():
    means, counts = (
        torch.tensor([[0.0], [2.0**24], [torch.nan]]),
        torch.tensor([2**30, 2**30 + 2, 0], dtype=torch.int32),
    )
    mean = syncbn.welford_parallel(means.double(), torch.zeros(3, 1), counts, 1e-5)[0]
    assert mean.item() == pytest.approx(2**24 * (2**30 + 2) / (2**31 + 2), rel=1e-14)


def test_convert_keeps_parameters_and_leaves_instance_norm():
    model = nn.Sequential(nn.BatchNorm2d(3).eval(), nn.InstanceNorm2d(3))
    weight = model[0].weight
    assert apex.convert_syncbn_model(model, channel_last=True) is model
    assert [type(layer) for layer in model] == [apex.SyncBatchNorm, nn.InstanceNorm2d]
    assert model[0].weight is weight and model[0].channel_last and not model[0].training


def test_the_setters_of_apexs_layer():
    layer, group, x = apex.SyncBatchNorm(3), object(), torch.randn(4, 5, 3)
    layer._specify_process_group(group)
    layer._specify_channel_last(True)
    assert layer.process_group is group
    assert_near(layer(x), F.batch_norm(x.double().mT, None, None, training=True).mT, scale=1)


def test_convert_takes_over_a_converted_model():
    model, x = fusedbn.convert(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())), torch.randn(4, 5, 3)
    apex.convert_syncbn_model(model, channel_last=True)
    assert isinstance(model[0], fusedbn.SyncBatchNorm) and not isinstance(model[0], nn.BatchNorm2d)
    assert_near(model(x), F.batch_norm(x.double().mT, None, None, training=True).mT.relu(), scale=1)


def test_convert_refuses_a_forward_of_the_instance():
    layer = nn.BatchNorm2d(3)
    layer.forward = torch.tanh
    with pytest.raises(TypeError, match="replaced on the instance"):
        apex.convert_syncbn_model(layer)


def test_convert_refuses_a_layer_that_may_hold_an_activation():
    model = nn.Sequential(nn.BatchNorm2d(3), type("BatchNormAct", (nn.BatchNorm2d,), {})(3))
    with pytest.raises(TypeError, match="1 is a BatchNormAct"):
        apex.convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm2d
