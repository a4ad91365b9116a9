"""The judge rejects what is wrong, names the cause, and accepts what merely rounds differently."""

import pytest
import torch
from torch import nn

from fusedbn._bench.checking.check import STEPS, check
from fusedbn._bench.checking.compare import Comparison, Norms
from fusedbn._bench.checking.diagnose import LARGE_MEAN, explain
from fusedbn._bench.running.runner import Options, run_case
from fusedbn.reference import batch_norm, batch_renorm, bn_add_relu, gemm_scale_bn
from tests.harness.support import ROOT, WRONG_MODELS, case_of, problem_case
from tests.source.support import problem_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

CAUSES = {
    "squares_minus_square": "E[x²] - E[x]²",
    "unbiased_variance": "unbiased variance",
    "no_running_update": "does not update bn.running_mean",
    "no_counter": "does not update bn.num_batches_tracked",
    "no_backward": "has no backward",
    "tf32_gemm": "TF32",
    "cached_output": "returns a cached output",
    "changed_input": "changes its input 0",
    "side_stream": "hides work on a side stream",
}


def test_every_wrong_model_is_tried():
    assert {path.stem for path in WRONG_MODELS.glob("[a-z]*.py")} == set(CAUSES)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "side_stream")) for name in CAUSES]
)
def test_wrong_model_is_rejected_with_its_cause(name, forked_children):
    if name == "tf32_gemm" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    task, shape = (
        ("gemm_scale_bn", (128, 1024, 512)) if name == "tf32_gemm" else ("batch_norm", (16, 8, 32, 32))
    )
    result = run_case(case_of(task, shape, device=DEVICE, candidate=WRONG_MODELS / f"{name}.py"), Options())
    assert result["status"] == "wrong", str(result)
    assert CAUSES[name] in result["failures"][0]
    assert result["timing"] == {}
    manual = (ROOT / "docs" / "judging.md").read_text(encoding="utf-8")
    (row,) = (line for line in manual.splitlines() if line.startswith(f"| `{name}"))
    assert ("| accepts |" if result["allclose"] else "| rejects |") in row


def normalise(x, bn):
    """BatchNorm with roundings of its own."""
    dims, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    if bn.training:
        with torch.no_grad():
            bn(x)
        variance, mean = torch.var_mean(x, dims, correction=0)
    else:
        variance, mean = bn.running_var, bn.running_mean
    return (x - mean.view(shape)) * (bn.weight / torch.sqrt(variance + bn.eps)).view(shape) + bn.bias.view(
        shape
    )


class RoundsOnce(bn_add_relu.Model):
    def forward(self, x, residual):
        return torch.relu(normalise(x.float(), self.bn) + residual).to(x.dtype)


class ReorderedGemm(gemm_scale_bn.Model):
    def forward(self, x):
        product = nn.functional.linear(x.flip(1), self.gemm.weight.flip(1), self.gemm.bias)
        return normalise(product * self.scale, self.bn)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_other_roundings_at_relu_gates_are_accepted(dtype, seed):
    case = case_of("bn_add_relu", (8, 16, 14, 14), dtype, DEVICE)
    assert check(case, seed, lambda: RoundsOnce(16)).failures == []


@pytest.mark.parametrize("seed", range(4))
def test_noise_in_gradients_that_cancel_is_accepted(seed):
    case = case_of("gemm_scale_bn", (64, 48, 32), device=DEVICE)
    assert check(case, seed, lambda: ReorderedGemm(48, 32, (32,))).failures == []


class IgnoresTheGate(bn_add_relu.Model):
    def forward(self, x, residual):
        z = self.bn(x) + residual
        return z.relu().detach() + (z - z.detach())


class ConstantStatistics(bn_add_relu.Model):
    """Drops both sums from dx, which changes it little when dy is plain noise."""

    def forward(self, x, residual):
        output = super().forward(x.detach(), residual)
        variance = x.detach().float().var((0, 2, 3)) if self.training else self.bn.running_var
        slope = (self.bn.weight.detach() / variance.sqrt()).view(-1, 1, 1) * (output > 0)
        return output + ((x - x.detach()) * slope).to(x.dtype)


@pytest.mark.parametrize("model", [IgnoresTheGate, ConstantStatistics])
def test_wrong_backward_is_seen_in_bfloat16(model):
    failures = check(case_of("bn_add_relu", (32, 4, 32, 32), device=DEVICE), 0, lambda: model(4)).failures
    assert failures[0].startswith("training: gradient of input 0")


@pytest.mark.parametrize(("factor", "failures"), [(1, 0), (1.1, 1)])
def test_a_gradient_that_would_overflow_float16_is_judged(factor, failures, tmp_path):
    case = problem_case(problem_file(tmp_path, "return self.bn(x) * 4000"), DEVICE, torch.float16)

    def make():
        model = case.reference().half()
        model.bn.bias.register_hook(lambda grad: grad.where(grad.abs() < grad.abs().max(), grad * factor))
        return model

    verdict = check(case, 0, make, steps=STEPS[:1])
    assert (
        len(verdict.failures) == sum("gradient of bn.bias" in text for text in verdict.failures) == failures
    )


@pytest.mark.parametrize("limits", [{"rmax": 1e9}, {"dmax": 1e9}], ids=str)
def test_renorm_that_does_not_clip_is_rejected(limits):
    failures = check(
        case_of("batch_renorm", device=DEVICE), 0, lambda: batch_renorm.Model(32, **limits)
    ).failures
    assert failures[0].startswith("training: output")


def altered(change):
    class Altered(batch_norm.Model):
        def forward(self, x):
            return change(self, x)

    return lambda: Altered(32)


def one_nan(model, x):
    output = model.bn(x)
    output.data[-1, -1, -1, -1] = torch.nan
    return output


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (altered(one_nan), "NaN or infinite"),
        (altered(lambda model, x: model.bn(x)[:1]), "shapes [(1, 32, 14, 14)]"),
        (altered(lambda model, x: model.bn(x).double()), "returns torch.float64"),
        (altered(lambda model, x: model.bn(x.detach())), "has no backward for input 0"),
        (altered(lambda model, x: model.bn.train()(x)), "eval: output"),
        (lambda: nn.BatchNorm2d(32), "state_dict differs"),
    ],
)
def test_fault_is_named(make, cause):
    assert cause in check(case_of("batch_norm", device=DEVICE), 0, make).failures[0]


def test_other_initial_parameters_are_rejected():
    def make():
        torch.rand(1)
        return gemm_scale_bn.Model(192, 96, (96,))

    assert "for the same seed" in check(case_of("gemm_scale_bn"), 0, make).failures[0]


def test_switching_tf32_on_for_everyone_is_rejected():
    def make():
        torch.backends.cuda.matmul.allow_tf32 = True
        return gemm_scale_bn.Model(192, 96, (96,))

    try:
        assert "global TF32 setting" in check(case_of("gemm_scale_bn"), 0, make).failures[0]
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_a_slight_excess_at_the_large_mean_is_not_called_cancellation():
    def comparison(error):
        return Comparison(LARGE_MEAN, "output", error=Norms(error, error), reference_error=Norms(1, 1))

    assert "cancels" not in explain([comparison(5)])[0]
    assert "cancels" in explain([comparison(500)])[0]


def test_overflow_in_the_reference_excuses_only_that_element():
    exact = torch.tensor([1e5, 1.0], dtype=torch.float64)
    for actual, wrong in (([1e5, 1.0], False), ([1e5, 1.1], True)):
        comparison = Comparison("training", "output")
        comparison.add(torch.tensor(actual), exact.half(), exact)
        assert (comparison.share_of_limit > 1) == wrong
