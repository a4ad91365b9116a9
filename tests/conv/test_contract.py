"""conv_batch_norm and linear_batch_norm as PyTorch's users meet them."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fusedbn import functional
from fusedbn._fusions.call import fused_batch_norm
from fusedbn._ops.operands import Operands, tensors_of
from fusedbn.extensions.loader import OPS
from tests.conv.steps import ConvStep, relative_error, stock
from tests.oracle import assert_near, channels_last

kernel = pytest.mark.kernel
GATES = [{"activation": "relu", "residual": True}, {"activation": "silu", "geometry": {"stride": 2}}]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("shape", "size", "geometry"),
    [
        ((3, 4, 9), 3, {"stride": 2, "padding": 1}),
        ((3, 4, 8, 7), 3, {"padding": "same", "dilation": 2}),
        ((3, 4, 8, 7), 3, {"padding": (0, 2), "stride": [2, 1], "groups": 2}),
        ((3, 4, 8, 7), 1, {"padding": 1}),
        ((3, 4, 8, 7), 1, {}),
        ((2, 4, 5, 4, 5), 2, {"padding": "valid"}),
    ],
    ids=str,
)
def test_every_other_convolution(device, shape, size, geometry, layout, training):
    options = {"residual": True, "conv_bias": True, "activation": "silu", "training": training}
    step = ConvStep.random(
        device, shape, 6, torch.float64, kernel=size, layout=layout, geometry=geometry, **options
    )
    actual, expected = step.run(), step.run(stock)
    for name, value in actual.items():
        assert_near(value, expected[name], name, roundings=64, scale=1)
    assert actual["y"].stride() == expected["y"].stride()


@pytest.mark.parametrize(
    ("shape", "outputs", "layout"),
    [
        ((3, 12, 5, 5), 16, "nhwc"),
        ((3, 16, 5, 5), 20, "nhwc"),
        ((3, 16, 5, 5), 32, "nchw"),
        ((2, 264, 3, 3), 528, "nhwc"),
    ],
)
def test_1x1_convolutions_that_the_kernels_do_not_take(device, shape, outputs, layout):
    step = ConvStep.random(device, shape, outputs, layout=layout, activation="silu", residual=True)
    assert step.check()["y"].stride() == step.run(stock)["y"].stride()


BAD_ARGUMENTS = {
    "input channels": lambda step: {"x": step.x[:, :8]},
    "input rank": lambda step: {"x": step.x[0, 0]},
    "weight's type": lambda step: {"conv_weight": step.conv_weight.float()},
    "weight's rank": lambda step: {"conv_weight": step.conv_weight[:, :, 0, 0]},
    "bias's type": lambda step: {"conv_bias": step.conv_bias.float()},
    "bias's size": lambda step: {"conv_bias": step.conv_bias[:8]},
    "stride": lambda step: {"stride": 0},
    "strides": lambda step: {"stride": (1, 1, 1)},
    "padding": lambda step: {"padding": -1},
    "named padding": lambda step: {"padding": "same", "stride": 2},
    "groups": lambda step: {"groups": 2},
    "gamma's size": lambda step: {"weight": step.weight[:8]},
    "buffer's size": lambda step: {"var": step.var[:8]},
    "one buffer": lambda step: {"var": None},
    "eval without buffers": lambda step: {"mean": None, "var": None, "training": False},
    "residual's shape": lambda step: {"residual": step.residual[:, :8]},
    "one value": lambda step: {"x": step.x[:1], "stride": 9, "residual": None},
}


@pytest.mark.launches_nothing
@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_arguments_get_pytorchs_errors_and_change_nothing(device, fault):
    step = ConvStep.random(device, (2, 16, 4, 4), 32, residual=True, conv_bias=True)
    names = ("x", "conv_weight", "conv_bias", "mean", "var", "weight", "bias", "training")
    given = {name: getattr(step, name) for name in (*names, "residual")} | BAD_ARGUMENTS[fault](step)
    ordered = [given.pop(name) for name in names]
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        F.batch_norm(
            F.conv2d(*ordered[:3], **{k: v for k, v in given.items() if k != "residual"}),
            *copy.deepcopy(ordered[3:]),
        ) + (0 if given["residual"] is None else given["residual"])
    counter, before = torch.zeros((), dtype=torch.long, device=device), step.mean.clone()
    with pytest.raises(theirs.type):
        functional.conv_batch_norm(*ordered, **given, num_batches_tracked=counter)
    assert counter == 0 and torch.equal(step.mean, before)


def _by_the_fused_call(x, conv_weight, conv_bias, *state, residual=None, activation=None, counter=None):
    (mean, var, weight, bias, training, momentum), settings = state, ((1, 1), (0, 0), (1, 1), 1)
    norm = weight, bias, (mean, var, counter, momentum), training, 1e-5
    return fused_batch_norm(x, *norm, (conv_weight, conv_bias, settings), (), (), residual, (0, 0.0))


@kernel
@pytest.mark.parametrize("training", [True, False])
def test_the_fused_call_takes_a_plain_1x1_convolution_directly(fused, monkeypatch, training):
    step = ConvStep.random(fused, (2, 16, 4, 4), 32, residual=True, conv_bias=True, training=training)
    monkeypatch.delattr("fusedbn._fusions.call.convolved")
    torch.testing.assert_close(step.run(_by_the_fused_call), step.run(), rtol=0, atol=0)


BAD_TENSORS = {
    "input channels": lambda step: {"x": step.x[:, :8]},
    "weight's type": lambda step: {"conv_weight": step.conv_weight.float()},
    "bias's size": lambda step: {"conv_bias": step.conv_bias[:8]},
    "gamma's size": lambda step: {"weight": step.weight[:8]},
    "gamma's type": lambda step: {"weight": step.weight.double()},
    "buffer's size": lambda step: {"var": step.var[:8]},
    "trained buffer": lambda step: {"var": step.var.requires_grad_()},
    "one buffer": lambda step: {"var": None},
    "eval without buffers": lambda step: {"mean": None, "var": None, "training": False},
    "residual's shape": lambda step: {"residual": step.residual[:, :8]},
    "one value": lambda step: {"x": step.x[:1, :, :1, :1], "residual": None},
}


@pytest.mark.launches_nothing
@pytest.mark.parametrize("fault", BAD_TENSORS)
def test_the_fused_call_refuses_the_same_tensors(device, fault):
    step = ConvStep.random(device, (2, 16, 4, 4), 32, residual=True, conv_bias=True)
    names = ("x", "conv_weight", "conv_bias", "mean", "var", "weight", "bias", "training", "residual")
    given = {name: getattr(step, name) for name in names} | BAD_TENSORS[fault](step)
    *ordered, residual = given.values()
    with pytest.raises((RuntimeError, ValueError)) as expected:
        functional.conv_batch_norm(*ordered, residual=residual)
    counter, before = torch.zeros((), dtype=torch.long, device=device), step.mean.clone()
    with pytest.raises(expected.type):
        _by_the_fused_call(*ordered, 0.1, residual=residual, counter=counter)
    assert counter == 0 and torch.equal(step.mean, before)


@pytest.mark.gpu
@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", ["conv_weight", "conv_bias", "weight", "mean", "residual"])
def test_a_tensor_on_another_device(kernels, name):
    step = ConvStep.random(kernels, (2, 16, 4, 4), 32, residual=True, conv_bias=True)
    setattr(step, name, getattr(step, name).cpu())
    with pytest.raises(RuntimeError, match=r"(?i)cpu|type"):
        step.run()


@pytest.mark.may_use_aten
def test_an_empty_batch_keeps_the_statistics(device):
    step = ConvStep.random(device, (0, 16, 4, 4), 32, activation="relu")
    found = step.run()
    assert found["y"].shape == (0, 32, 4, 4) and torch.equal(found["var"], step.var)


@kernel
@pytest.mark.parametrize("momentum", [0.3, None])
def test_it_does_what_a_layer_does(fused, momentum):
    step = ConvStep.random(fused, (3, 16, 5, 5), 32, torch.float16)
    layer = nn.BatchNorm2d(32, momentum=momentum, device=fused)
    twin = copy.deepcopy(layer).double()
    for scale, training in ((1, True), (3, True), (2, False)):
        arguments = functional.layer_arguments(layer.train(training))
        y = functional.conv_batch_norm(step.x * scale, step.conv_weight, None, **arguments)
        assert_near(
            y,
            twin.train(training)(F.conv2d((step.x * scale).double(), step.conv_weight.double())),
            roundings=1,
        )
    torch.testing.assert_close(layer.state_dict(), twin.float().state_dict())


@kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(fused, dtype):
    def under_autocast(function):
        return torch.autocast(fused, dtype)(function)

    step = ConvStep.random(
        fused, (3, 16, 6, 5), 40, torch.float32, activation="silu", conv_bias=True, training=False
    )
    step.dy = step.dy.to(dtype)
    actual, theirs, exact = (
        step.run(under_autocast(functional.conv_batch_norm)),
        step.run(under_autocast(stock)),
        step.exact(),
    )
    for name, value in actual.items():
        assert value.dtype == theirs[name].dtype, name
        assert relative_error(value, exact[name]) <= 2 * relative_error(theirs[name], exact[name]), name


@kernel
@pytest.mark.parametrize(
    ("gate", "wide_bytes"),
    [
        ({}, 0),
        ({"activation": "silu"}, 0),
        ({"residual": True}, 0),
        (GATES[0], 1 / 8),
        ({"activation": "silu", "residual": True}, 2),
    ],
    ids=str,
)
def test_nothing_as_wide_as_the_output_is_saved(fused, gate, wide_bytes):
    step, saved = ConvStep.random(fused, (4, 8, 8, 8), 64, **gate), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        step.run()
    assert (
        sum(tensor.nbytes for tensor in saved if tensor.numel() > 512) - step.x.nbytes
        == wide_bytes * step.dy.numel()
    )


def scattered(tensor):
    """The same values, in memory that is neither dense nor aligned."""
    return tensor.new_empty(*tensor.shape, 3)[..., 1].copy_(tensor)


def with_saved_tensors_scattered(*arguments, **keywords):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, scattered):
        return functional.conv_batch_norm(*arguments, **keywords)


def offloaded(*arguments, **keywords):
    with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()):
        return functional.conv_batch_norm(*arguments, **keywords)


def checkpointed(x, conv_weight, conv_bias, _mean, _var, *arguments, **keywords):
    return checkpoint(
        functional.conv_batch_norm,
        x,
        conv_weight,
        conv_bias,
        None,
        None,
        *arguments,
        **keywords,
        use_reentrant=False,
    )


@kernel
@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize("function", [with_saved_tensors_scattered, offloaded, checkpointed])
def test_saved_tensors_may_come_back_anywhere(fused, function, gate):
    step = ConvStep.random(fused, (3, 16, 6, 5), 40, **gate)
    actual, expected = step.run(function), step.run()
    assert all(torch.equal(actual[name], expected[name]) for name in expected if name not in ("mean", "var"))


@kernel
@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compile_keeps_the_kernels(kernels, backend, dynamic, gate, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.conv1x1.is_faster", lambda *_: True)
    torch.compiler.reset()
    operators = set()

    def recording(graph, inputs):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(functional.conv_batch_norm, backend=recording, fullgraph=True, dynamic=dynamic)
    for shape in [(3, 16, 6, 5), (5, 16, 7, 9)][: 1 + dynamic]:
        step = ConvStep.random(kernels, shape, 40, conv_bias=True, **gate)
        torch.testing.assert_close(step.run(compiled), step.run(), rtol=0, atol=0)
    assert "fusedbn.normalize.default" in operators and not any("conv2d" in name for name in operators)


@kernel
@pytest.mark.parametrize("training", [True, False])
def test_opcheck(fused, training):
    step = ConvStep.random(fused, (3, 16, 6, 5), 40, training=training, conv_bias=True, **GATES[0])
    step.run()
    operands = Operands(step.x, step.weight, step.bias, None, step.conv_bias, step.residual, step.conv_weight)
    tensors = tensors_of(operands)
    tensors = [None if tensor is None else tensor.requires_grad_() for tensor in tensors]
    arguments = (tensors, 1, 0.0, step.mean, step.var, None, 0.1, training, 1e-5, [])
    assert set(torch.library.opcheck(OPS.normalize.default, arguments).values()) == {"SUCCESS"}


@kernel
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("gate", GATES, ids=str)
def test_double_backward(fused, gate, training):
    def penalized(function, x, *arguments, **keywords):
        y = function(x, *arguments, **keywords)
        (dx,) = torch.autograd.grad(y, x, step.dy.to(y.dtype), create_graph=True)
        return y * dx.square().mean()

    step = ConvStep.random(fused, (3, 16, 6, 5), 40, torch.float16, training=training, **gate)
    step.dy /= 8
    actual = step.run(functools.partial(penalized, functional.conv_batch_norm))
    theirs, exact = (
        step.run(functools.partial(penalized, stock), convert)
        for convert in (torch.clone, torch.Tensor.double)
    )
    for name in ("dx", "dconv_weight", "dweight"):
        assert relative_error(actual[name], exact[name]) <= max(
            2 * relative_error(theirs[name], exact[name]), 2e-3
        ), name


@kernel
@pytest.mark.parametrize("shape", [(4, 8, 2, 2), (4, 8, 2, 5), (1, 8, 5, 2)], ids=str)
def test_double_backward_where_a_stride_leaves_one_position(fused, shape):
    def penalized(function, x, *arguments, **keywords):
        y = function(x, *arguments, **keywords)
        return y * torch.autograd.grad(y, x, step.dy.to(y.dtype), create_graph=True)[0].square().mean()

    step = ConvStep.random(fused, shape, 16, geometry={"stride": 2}, training=False)
    actual = step.run(functools.partial(penalized, functional.conv_batch_norm))
    exact = step.run(functools.partial(penalized, stock), torch.Tensor.double)
    for name in ("dx", "dconv_weight"):
        assert relative_error(actual[name], exact[name]) < 4 * torch.finfo(torch.bfloat16).eps, name


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@pytest.mark.parametrize(("size", "dtype"), [(1, torch.bfloat16), (3, torch.float32)], ids=str)
def test_a_bias_that_is_not_finite_shows_in_training(device, size, dtype, value):
    step = ConvStep.random(device, (3, 16, 6, 5), 16, dtype, kernel=size, conv_bias=True, activation="silu")
    step.conv_bias[3] = float(value)
    actual, expected = step.run(), step.exact()
    assert actual["y"][:, 3].isnan().all()
    for name, result in actual.items():
        assert torch.equal(result.isfinite(), expected[name].isfinite()), name


@pytest.mark.may_use_aten
def test_torch_func_and_fx(device):
    step = ConvStep.random(device, (3, 16, 6, 5), 40, torch.float64)

    def block(function, x):
        return function(
            x, step.conv_weight, None, None, None, step.weight, step.bias, True, activation="silu"
        )

    ours, theirs = (functools.partial(block, function) for function in (functional.conv_batch_norm, stock))
    batches = torch.stack([step.x, step.x.square()])
    torch.testing.assert_close(torch.func.vmap(ours)(batches), torch.stack([theirs(x) for x in batches]))
    torch.testing.assert_close(*(torch.func.jvp(f, (step.x,), (batches[1],)) for f in (ours, theirs)))
    torch.testing.assert_close(torch.fx.symbolic_trace(lambda x: ours(x))(step.x), theirs(step.x))


@pytest.mark.gpu
@pytest.mark.parametrize("gate", GATES, ids=str)
def test_cuda_graphs_and_no_synchronisation(fused, gate):
    step = ConvStep.random(fused, (8, 32, 14, 14), 96, **gate)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step.run()
    step.x.copy_(channels_last(torch.randn_like(step.x) + 3))
    step.conv_weight.neg_()
    graph.replay()
    torch.testing.assert_close(captured, step.run(), rtol=0, atol=0)


def run_linear(function, convert, tensors, training):
    x, linear_weight, linear_bias, scale, weight, bias, mean, var, dy = (
        None if t is None else convert(t).clone() for t in tensors
    )
    leaves = [
        tensor.requires_grad_()
        for tensor in (x, linear_weight, linear_bias, scale, weight, bias)
        if tensor is not None
    ]
    y = function(
        x,
        linear_weight,
        linear_bias,
        mean,
        var,
        weight,
        bias,
        training,
        0.7,
        0.1,
        scale=scale,
        activation="silu",
    )
    return [y, mean, var, *torch.autograd.grad(y, leaves, dy)]


def stock_linear(x, linear_weight, linear_bias, *state, scale, activation):
    z = F.linear(x, linear_weight, linear_bias)
    return getattr(F, activation)(F.batch_norm(z if scale is None else z * scale, *state))


def linear_tensors(device, dtype, leading, scale_shape):
    channels = 32 if len(leading) == 1 else leading[1]
    shapes = [(*leading, 16), (32, 16), (32,), scale_shape, *[(channels,)] * 4, (*leading, 32)]
    tensors = [None if shape is None else torch.randn(shape, device=device).to(dtype) for shape in shapes]
    tensors[7] = tensors[7].abs() + 0.5
    return tensors


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("leading", "scale_shape"),
    [((9,), None), ((9,), (32,)), ((9,), (1, 1)), ((9,), ()), ((9,), (9, 1)), ((3, 5), (32,))],
    ids=str,
)
def test_linear_batch_norm(device, leading, scale_shape, training):
    tensors = linear_tensors(device, torch.float64, leading, scale_shape)
    found = [
        run_linear(f, torch.clone, tensors, training) for f in (functional.linear_batch_norm, stock_linear)
    ]
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


@kernel
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("scale_shape", [None, (32,)])
def test_linear_batch_norm_shares_the_kernels(fused, scale_shape, training):
    tensors = linear_tensors(fused, torch.float16, (70,), scale_shape)
    actual, theirs = (
        run_linear(f, torch.clone, tensors, training) for f in (functional.linear_batch_norm, stock_linear)
    )
    for ours, other, exact in zip(
        actual, theirs, run_linear(stock_linear, torch.Tensor.double, tensors, training), strict=True
    ):
        assert ours.dtype == other.dtype
        assert (ours - exact).norm() <= 2 * (other - exact).norm()
