"""A tie that rounding decides is no error, at any kind of kink. A wrong gradient beside it still is."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedbn
from fusedbn._bench.checking import check as checking
from fusedbn._bench.checking.check import check
from tests.harness.support import case_of, problem_case, write

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Column 0 of x is at the kink, but for a rounding. Column 1 is its rival in the pooling.
PROBLEM = """
    import torch
    from torch.nn import functional as F

    class Model(torch.nn.Module):
        def forward(self, x):
            return 2 * {formula}

    def get_inputs():
        x = torch.randn(16, 256)
        x[:, 0], x[:, 1] = {kink} + 5e-7, {kink} - 1e-9
        return [x]

    def get_init_inputs():
        return []
"""
KINKS = {
    "torch.relu(x)": 0,
    "F.leaky_relu(x)": 0,
    "F.relu6(x)": 6,
    "x.clamp(max=1)": 1,
    "x.abs()": 0,
    "F.hardswish(x)": 3,
    "F.max_pool1d(x, 2)": 1,
    "torch.where(x > 1, x, 1)": 1,
}


class Altered(nn.Module):
    """The reference's output, with the gradient that it has where column 0 is a little lower."""

    def __init__(self, reference, shift, gain=1.0):
        super().__init__()
        self.reference, self.shift, self.gain = reference, shift, gain

    def forward(self, x):
        moved = x.clone()
        moved[:, 0] -= self.shift
        y = self.reference(moved) * self.gain
        return self.reference(x).detach() + (y - y.detach())


@pytest.mark.parametrize("formula", KINKS)
def test_either_side_of_a_tie_is_right_and_another_gradient_is_not(formula, tmp_path):
    case = problem_case(
        write(tmp_path, "problem.py", PROBLEM.format(formula=formula, kink=KINKS[formula])), DEVICE
    )
    verdict = check(case, 0, lambda: Altered(case.reference(), shift=1e-6))
    assert verdict.failures == []
    assert any(comparison.error.largest > 0.1 for comparison in verdict.comparisons)  # the tie did fall
    assert "gradient of input 0" in check(case, 0, lambda: Altered(case.reference(), 0, 1.001)).failures[0]


@pytest.mark.parametrize("name", ["gemm_scale_bn", "bn_add_relu"])
def test_a_right_task_spends_no_time_on_ties(name, monkeypatch):
    monkeypatch.setattr(checking.TieProbe, "nudge_for", lambda *_: pytest.fail("the probe ran"))
    assert check(case_of(name, device=DEVICE), 0).failures == []


NETWORK = """
    import torch, torchvision

    def Model():
        return torchvision.models.{call}

    def get_inputs():
        return [torch.rand(4, 3, 64, 64)]

    def get_init_inputs():
        return []
"""


class WideBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        mean, variance = self.running_mean.double(), self.running_var.double()
        y = F.batch_norm(x.double(), mean, variance, self.weight.double(), self.bias.double(), self.training)
        self.running_mean.copy_(mean), self.running_var.copy_(variance)
        self.num_batches_tracked += self.training
        return y.to(x.dtype)


def widen_batch_norm(model):
    for layer in model.modules():
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = WideBatchNorm
    return model


@pytest.mark.parametrize(
    ("call", "change", "seed"),
    [
        ("mobilenet_v2(dropout=0.0)", widen_batch_norm, 2),
        pytest.param("resnet101()", fusedbn.convert, 0, marks=pytest.mark.slow),
    ],
)
def test_a_right_deep_network_is_correct(call, change, seed, tmp_path):
    pytest.importorskip("torchvision")
    case = problem_case(write(tmp_path, "problem.py", NETWORK.format(call=call)))
    assert check(case, seed, lambda: change(case.reference())).failures == []
