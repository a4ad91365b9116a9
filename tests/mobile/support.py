"""Runs a chain of operations three ways: by our kernels, by PyTorch, and by PyTorch in float64."""

import os

import pytest
import torch

from fusedbn._live_layers import ACTIVATIONS
from tests.fusions.test_every_combination import Calls
from tests.fusions.test_kernels import Run


def norm_of(run, input, activation, training, **others):
    """One weight is zero, but none is tiny: that channel would hold nothing but rounding noise."""
    operands, source = run.layer(input, training=training, **others)
    operands.weight.data.copy_((operands.weight + operands.weight.sign() / 2).float())
    return operands._replace(activation=ACTIVATIONS[activation]), source


def results_of(chain, device, dtype, side, order=1, frozen=()):
    is_on_cpu = side != "ours" and os.environ.get("FUSEDBN_TEST_PEERS") == "cpu"
    run = Run("cpu" if is_on_cpu else device, dtype, side == "exact")
    run.is_stock, run.frozen = side != "ours", frozen
    outputs = chain(run)
    gradients = run.gradients([output for output in outputs if output.requires_grad], create_graph=order == 2)
    if order == 2:
        loss = sum((gradient * run.draw(gradient.shape)).sum() for gradient in gradients)
        gradients += torch.autograd.grad(loss + outputs[0].square().sum(), run.leaves, materialize_grads=True)
    return [result.to(device) for result in (*outputs, *gradients, *run.buffers)]


def assert_as_accurate(chain, device, dtype, **settings):
    """Each result may have twice the error of PyTorch's own operators, and one rounding."""
    calls_cudnn = getattr(chain, "calls_cudnn", False) or settings.get("order") == 2
    if calls_cudnn and os.environ.get("FUSEDBN_TEST_PEERS") == "cpu":
        pytest.skip("the sanitizers cannot follow cuDNN's and cuBLAS's kernels")
    with Calls() as calls:
        ours = results_of(chain, device, dtype, "ours", **settings)
    used = [operator.name().partition("::")[2] for operator, _ in calls.found]
    assert chain.operator in used and getattr(chain, "backward", f"{chain.operator}_backward") in used
    theirs, exact = (results_of(chain, device, dtype, side, **settings) for side in ("stock", "exact"))
    for place, (own, peer, truth) in enumerate(zip(ours, theirs, exact, strict=True)):
        errors = [
            (value.double() - truth).norm() / truth.double().norm().clamp(min=1) for value in (own, peer)
        ]
        assert own.shape == peer.shape and own.dtype == peer.dtype
        assert errors[0] <= 2 * errors[1] + torch.finfo(dtype).eps, (place, errors)
    assert (ours[0] if ours[0].dim() == 3 else ours[0].movedim(1, -1)).is_contiguous()
    return used


def assert_a_constant_gradient_leaves_nothing(chain, device, dtype):
    run = Run(device, dtype, False)
    run.is_stock = False
    (output,) = chain(run)
    dx, dweight = torch.autograd.grad(output, run.leaves[:2], torch.full_like(output, 0.75))
    assert dx.abs().max() < 1e-6 and dweight.abs().max() < 1e-4
