"""Higher derivatives, forward AD and torch.func."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import fusedbn
from fusedbn.models.gemm_scale_bn import ModelNew
from fusedbn.reference.gemm_scale_bn import Model
from tests.oracle import ACTIVATIONS, Step, assert_near, renorm_oracle


def penalty_gradients(y, leaves, dy):
    first = torch.autograd.grad(y, leaves, dy, create_graph=True)
    penalty = sum((gradient * (gradient + 1)).sum() for gradient in first)
    return [*first, *torch.autograd.grad(penalty, [*leaves, dy], materialize_grads=True, allow_unused=True)]


@pytest.mark.parametrize("renorm", [False, True], ids=["norm", "renorm"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("with_residual", [False, True])
def test_double_backward(device, with_residual, activation, training, renorm):
    step = Step.random(device, (5, 3, 4), torch.float64)
    leaves = source, weight, bias = [t.requires_grad_() for t in (step.x, step.weight, step.bias)]
    x, residual = source.sin(), source if with_residual else None  # the input descends from the residual
    ours = fusedbn.functional.batch_renorm if renorm else fusedbn.functional.batch_norm
    oracle = renorm_oracle if renorm else nn.functional.batch_norm
    z = oracle(source.sin(), step.mean.clone(), step.spread.clone(), weight, bias, training)
    expected = ACTIVATIONS.get(activation, nn.Identity())(z + source if with_residual else z)
    y = ours(x, step.mean, step.spread, weight, bias, training, residual=residual, activation=activation)
    dy = step.dy.requires_grad_()
    for got, wanted in zip(
        penalty_gradients(y, leaves, dy), penalty_gradients(expected, leaves, dy), strict=True
    ):
        assert_near(got, wanted, roundings=100, scale=1)


@pytest.mark.parametrize("training", [True, False])
def test_double_backward_of_gemm_scale_bn(device, training):
    stock, ours = (
        kind(3, 4, (4,), eps=0.1).to(device, torch.float64).train(training) for kind in (Model, ModelNew)
    )
    stock.bn.running_mean.normal_()
    ours.load_state_dict(stock.state_dict())
    x, dy = (torch.randn(6, n, device=device, dtype=torch.float64, requires_grad=True) for n in (3, 4))
    found = [penalty_gradients(model(x), [x, *model.parameters()], dy) for model in (ours, stock)]
    for got, wanted in zip(*found, strict=True):
        assert_near(got, wanted, roundings=100, scale=1)


def test_gradcheck_with_forward_and_batched_gradients(device):
    def function(x, weight, residual):
        return fusedbn.functional.batch_norm(
            x, None, None, weight, None, True, residual=residual, activation="gelu"
        )

    step = Step.random(device, (4, 2), torch.float64, residual=True)
    inputs = [t.requires_grad_() for t in (step.x, step.weight, step.residual)]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_a_tangent_on_dy_alone_is_carried(device):
    x = torch.randn(5, 3, device=device, dtype=torch.float64, requires_grad=True)
    y, tangent = fusedbn.functional.batch_norm(x, None, None, training=True), torch.randn_like(x)
    (expected,) = torch.autograd.grad(y, x, tangent, retain_graph=True)
    with forward_ad.dual_level():
        (dx,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.randn_like(x), tangent))
        assert_near(forward_ad.unpack_dual(dx).tangent, expected)


@pytest.mark.may_use_aten
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.vmap])
@pytest.mark.parametrize("training", [True, False])
def test_torch_func(device, transform, training):
    layers = [kind(3, track_running_stats=not training) for kind in (fusedbn.BatchNorm1d, nn.BatchNorm1d)]
    x = torch.randn(4, 3, 3, device=device, dtype=torch.float64)
    assert_near(*(transform(layer.to(x).train(training))(x) for layer in layers))


@pytest.mark.may_use_aten
@pytest.mark.parametrize("kind", [fusedbn.BatchNorm1d, fusedbn.BatchRenorm1d])
def test_vmap_over_stacked_parameters_and_buffers(device, kind):
    options = {"schedule": (0, 4, 2)} if kind is fusedbn.BatchRenorm1d else {}
    critics = [nn.Sequential(nn.Linear(3, 4), kind(4, **options)).to(device, torch.float64) for _ in range(3)]
    parameters, buffers = func.stack_module_state(critics)
    template = copy.deepcopy(critics[0]).to("meta")
    for _ in range(3):
        x, dy = (torch.randn(8, n, device=device, dtype=torch.float64) for n in (3, 4))
        y = func.vmap(lambda *state, x=x: func.functional_call(template, state, (x,)))(parameters, buffers)
        expected = torch.stack([critic(x) for critic in critics])
        assert_near(y, expected)
        ((y + expected) * dy).sum().backward()
    for name, stacked in func.stack_module_state(critics)[1].items():
        assert_near(buffers[name].double(), stacked)
    assert_near(parameters["1.weight"].grad, torch.stack([critic[1].weight.grad for critic in critics]))


@pytest.mark.may_use_aten
def test_the_sums_are_differentiable(device):
    step = Step.random(device, (3, 2, 2), torch.float64)
    assert gradcheck(
        fusedbn.functional.channel_sum_and_dot, [t.requires_grad_() for t in (step.dy, step.x, step.mean)]
    )
