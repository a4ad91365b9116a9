"""Between forward and backward, hooks may move what was saved, and the program may change its own tensors."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import fusedbn
from fusedbn._norm.layer import normalize
from fusedbn._norm.source import Exchange, Source
from fusedbn._ops.activations import parse_activation
from fusedbn._ops.operands import Operands, Running
from tests.oracle import (
    ACTIVATIONS,
    Unfused,
    assert_near,
    assert_same_training,
    channels_last,
    in_layout,
    randomized,
)


def off_by_one(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


MOVES = {
    "contiguous": lambda t: t.clone(memory_format=torch.contiguous_format),
    "channels-last": lambda t: channels_last(t) if t.dim() > 2 else t,
    "reversed-strides": lambda t: (
        t.permute(*reversed(range(t.dim()))).contiguous().permute(*reversed(range(t.dim()))) if t.dim() else t
    ),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "misaligned": off_by_one,
}


def as_one_rank(layer):
    def run(x, residual, activation):
        operands = Operands(
            x, layer.weight, layer.bias, residual=residual, activation=parse_activation(activation)
        )
        return normalize(
            operands, Source(Running(*layer.buffers(), layer.momentum), True, layer.eps, (), Exchange())
        )

    return run


FORMS = {"local": lambda layer: layer, "synced": as_one_rank}


def assert_right_under(hooks, device, form, shape, layout, activation):
    layer = randomized(getattr(fusedbn, f"BatchNorm{len(shape) - 2}d")(shape[1])).to(device)
    stock, call = Unfused(layer), form(layer)

    def run(x, residual):
        with hooks:
            return call(x, residual, activation)

    inputs = [in_layout(torch.randn(shape, device=device), layout) for _ in range(2)]
    assert_same_training(run, layer, lambda *inputs: stock(*inputs, activation), stock, *inputs)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("move", MOVES)
def test_saved_tensors_come_back_in_other_memory(device, move, form, layout, activation):
    hooks = saved_tensors_hooks(torch.Tensor.detach, MOVES[move])
    assert_right_under(hooks, device, FORMS[form], (3, 8, 5, 3), layout, activation)


@pytest.mark.parametrize("shape", [(6, 4, 1, 1), (3, 1, 5, 3), (2, 4, 3, 2, 3)], ids=str)
def test_shapes_whose_memory_format_is_in_doubt(device, shape):
    hooks = saved_tensors_hooks(torch.Tensor.detach, MOVES["contiguous"])
    assert_right_under(hooks, device, FORMS["local"], shape, "nhwc", "relu")


def test_hooks_around_a_compiled_layer(device):
    torch.compiler.reset()
    hooks = saved_tensors_hooks(torch.Tensor.detach, MOVES["contiguous"])
    assert_right_under(
        hooks, device, lambda layer: torch.compile(layer, backend="aot_eager"), (3, 8, 5, 3), "nhwc", "relu"
    )


@pytest.mark.gpu
@pytest.mark.kernel
@pytest.mark.parametrize("form", FORMS)
def test_saving_in_pinned_memory(kernels, form):
    hooks = torch.autograd.graph.save_on_cpu(pin_memory=True)
    assert_right_under(hooks, kernels, FORMS[form], (3, 8, 5, 3), "nhwc", "relu")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_the_residual_is_changed_in_place(device, activation, form):
    def accumulating(call):
        def run(x, source):
            residual = source * 2
            residual += call(x, residual, activation)
            return residual

        return run

    layer = randomized(fusedbn.BatchNorm1d(4)).to(device)
    stock, inputs = Unfused(layer), torch.randn(2, 9, 4, device=device)
    assert_same_training(accumulating(FORMS[form](layer)), layer, accumulating(stock), stock, *inputs)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_the_biases_are_changed_in_place(device, training, create_graph):
    x, weight, dy = (
        torch.randn(shape, device=device, dtype=torch.float64) for shape in ((9, 3), (4, 3), (9, 4))
    )
    vectors, found = torch.rand(6, 4, device=device, dtype=torch.float64) + 0.5, []
    for fused in (True, False):
        mean, variance, *leaves = (vector.clone() for vector in vectors)
        linear_bias, scale, gamma, beta = (leaf.requires_grad_() for leaf in leaves)
        state = mean, variance, gamma, beta, training
        if fused:
            y = fusedbn.functional.linear_batch_norm(
                x, weight, linear_bias, *state, scale=scale, activation="silu"
            )
        else:
            y = torch.nn.functional.silu(
                torch.nn.functional.batch_norm((x @ weight.T + linear_bias) * scale, *state)
            )
        with torch.no_grad():
            linear_bias += 1
            beta += 1
        found.append(torch.autograd.grad(y, leaves, dy, create_graph=create_graph))
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected, roundings=16, scale=1)


@pytest.mark.parametrize("form", FORMS)
def test_a_frozen_layers_input_and_weight_are_changed_in_place(device, form):
    layer = randomized(fusedbn.BatchNorm1d(4)).to(device).requires_grad_(False)
    x, residual, dy = torch.randn(3, 9, 4, device=device)
    wide = residual.double().requires_grad_()
    (expected,) = torch.autograd.grad(Unfused(layer)(x.double(), wide, "silu"), wide, dy.double())
    residual = residual.clone().requires_grad_()
    y = FORMS[form](layer)(x := x.clone(), residual, "silu")
    x.zero_()
    layer.weight.zero_()
    assert_near(torch.autograd.grad(y, residual, dy)[0], expected, roundings=16)
