"""What PyTorch's layers take, ours take."""

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import fusedbn
from tests.oracle import Unfused, assert_near, assert_same_training, randomized

KINDS = [fusedbn.BatchNorm1d, fusedbn.BatchRenorm1d]
NUMBERS = {"tensor": torch.tensor, "numpy": np.float64}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["momentum", "eps"])
@pytest.mark.parametrize("number", NUMBERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_that_is_no_float(device, kind, number, name, compiled):
    torch.compiler.reset()
    layer = randomized(kind(4)).to(device)
    run = torch.compile(layer, backend="aot_eager") if compiled else layer
    for value in (0.25, 0.5):
        setattr(layer, name, value)
        stock = Unfused(layer)
        setattr(layer, name, NUMBERS[number](value))
        assert_same_training(run, layer, stock, stock, torch.randn(9, 4, device=device))


def test_a_graph_break_after_the_product(device):
    torch.compiler.reset()
    x, weight = torch.randn(9, 3, device=device), torch.randn(4, 3, device=device)
    compiled = torch.compile(fusedbn.functional.linear_batch_norm, backend="aot_eager")
    found = compiled(x, weight, None, None, None, training=True, eps=torch.tensor(0.25))
    product = x.double() @ weight.double().T
    assert_near(found, torch.nn.functional.batch_norm(product, None, None, training=True, eps=0.25), 16, 1)


@pytest.mark.may_use_aten
@pytest.mark.parametrize("placement", [Replicate(), Shard(0)], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_dtensor(device, process_group, kind, training, placement):
    mesh = torch.distributed.init_device_mesh(device, (1,))
    layer = randomized(kind(4)).to(device).train(training)
    stock, (x, dy) = Unfused(layer), torch.randn(2, 9, 4, device=device)
    spread = distribute_tensor(x, mesh, [placement]).requires_grad_()
    if kind is fusedbn.BatchNorm1d:
        try:
            torch.nn.functional.batch_norm(spread, None, None, training=True)
        except NotImplementedError:
            pytest.skip("this PyTorch's BatchNorm takes no DTensor")
    y = distribute_module(layer, mesh)(spread, spread, "silu")
    y.full_tensor().backward(dy)
    x = x.double().requires_grad_()
    expected = stock(x, x, "silu")
    expected.backward(dy.double())
    ours = [y, spread.grad, layer.weight.grad, layer.running_mean]
    for actual, wanted in zip(
        ours, [expected, x.grad, stock.norm.weight.grad, stock.norm.running_mean], strict=True
    ):
        assert_near(actual.full_tensor(), wanted, roundings=16)


@pytest.mark.may_use_aten
def test_a_tensor_subclass_that_wraps_others(device):
    layer, (a, b) = randomized(fusedbn.BatchNorm1d(4)).to(device).eval(), torch.randn(2, 9, 4, device=device)
    y = layer(TwoTensor(a.clone(), b.clone()), activation="relu")
    assert_near(torch.stack([y.a, y.b]), torch.stack([Unfused(layer)(x.double()).relu() for x in (a, b)]))


def test_a_convolutions_bias_meets_a_tensor_subclass():
    x, weight, bias = torch.randn(2, 3, 4, 4), torch.randn(4, 3, 1, 1), torch.randn(4)
    state = torch.randn(4), torch.rand(4) + 1
    y = fusedbn.functional.conv_batch_norm(TwoTensor(x, x.clone()), weight, bias, *state)
    assert_near(y.a, torch.nn.functional.batch_norm(torch.conv2d(x, weight, bias), *state))


def test_a_plain_tensor_subclass_keeps_its_class(device):
    class Image(torch.Tensor):
        pass

    layer, x = randomized(fusedbn.BatchNorm1d(4)).to(device), torch.randn(9, 4, device=device)
    expected, y = Unfused(layer)(x.double()), layer(x.as_subclass(Image))
    assert type(y) is Image
    assert_near(y, expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_layout():
    ours, x = randomized(fusedbn.BatchNorm2d(4)).eval(), torch.randn(3, 4, 5, 5)
    expected = Unfused(ours)(x.double())
    assert_near(ours(x.to_mkldnn()).to_dense(), expected)


@pytest.mark.parametrize("count", [0, 2.5])
@pytest.mark.parametrize("counter", [torch.float32, torch.float16, torch.int32, "on the CPU"], ids=str)
def test_a_counter_that_is_no_int64_beside_the_input(device, counter, count):
    layers = [kind(4, momentum=None).to(device) for kind in (fusedbn.BatchNorm1d, torch.nn.BatchNorm1d)]
    for layer in layers:
        placed = {"dtype": counter, "device": device} if isinstance(counter, torch.dtype) else {}
        layer.num_batches_tracked = torch.tensor(count).to(**placed or {"dtype": torch.int64})
    for x in torch.randn(3, 9, 4, device=device):
        for layer in layers:
            layer(x)
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


def test_update_bn_after_a_cast_of_the_whole_model(device):
    batches = list(torch.randn(3, 9, 4, device=device))
    layers = [kind(4).type(torch.float32).to(device) for kind in (fusedbn.BatchNorm1d, torch.nn.BatchNorm1d)]
    for layer in layers:
        torch.optim.swa_utils.update_bn(batches, layer)
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


def test_a_schedule_reads_a_counter_that_was_cast(device):
    layers = [fusedbn.BatchRenorm1d(4, schedule=(1, 3, 3)).to(device) for _ in range(2)]
    layers[0].type(torch.float32)
    for x in torch.randn(4, 9, 4, device=device) * 5 + 3:
        torch.testing.assert_close(layers[0](x), layers[1](x), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_buffers_of_another_type_in_eval_mode(kernels, dtype):
    x, state = torch.randn(9, 4, device=kernels), (torch.rand(2, 4, device=kernels) + 0.5).to(dtype)
    expected = torch.nn.functional.batch_norm(x.double(), *state.double())
    assert torch.nn.functional.batch_norm(x, *state).dtype == torch.float32
    assert_near(fusedbn.functional.batch_norm(x, *state), expected)
    assert_near(torch.func.vjp(lambda x: fusedbn.functional.batch_norm(x, *state), x)[0], expected)
