"""The float32 accuracy report: ours beside PyTorch's own kernels and cuDNN, against float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedbn import functional
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.suites.case import Case, Data, Task
from fusedbn._bench.suites.tasks import TASKS

LIMITS = {"dweight_ulp": 1.0, "dbias_ulp": 1.0, "forward_error": 4e-6}
_EPS = 1e-5


@dataclass(frozen=True)
class Accuracy:
    case: Case

    def describe(self) -> Result:
        description = self.case.describe()
        return description | {"kind": "accuracy", "name": description["name"].removeprefix("batch_norm ")}

    def bytes_needed(self) -> int:
        return self.case.bytes_needed()


def accuracy_cases(device: torch.device) -> list[Accuracy]:
    task: Task = TASKS["batch_norm"]
    shapes = [(32, 256, 56, 56), (64, 4, 512, 512)] if device.type == "cuda" else [(16, 32, 28, 28)]
    return [
        Accuracy(Case(task, "accuracy", shape, torch.float32, device, channels_last))
        for shape in shapes
        for channels_last in (False, True)
    ]


def measure_accuracy(job: Accuracy, seed: int) -> Result:
    result = results.new_result(job.describe())
    try:
        torch.manual_seed(seed)
        errors = _backward_errors(job.case)
        for name, error in _forward_errors(job.case).items():
            errors[name]["forward_error"] = error
        result["accuracy"] = errors
        for name, limit in LIMITS.items():
            if not errors["ours"][name] <= limit:
                result["status"] = results.WRONG
                result["failures"].append(f"{name} is {errors['ours'][name]:.3g}, above {limit:g}")
    except Exception as error:
        results.record_error(result, error)
    return result


def ulp_error(actual: Tensor, exact: Tensor) -> float:
    """The largest error, each in units of the float32 spacing at the exact value."""
    _, exponent = torch.frexp(exact.abs().clamp_min(torch.finfo(torch.float32).tiny))
    return ((actual - exact).abs() / torch.exp2(exponent.double() - 24)).max().item()


def _has_cudnn(case: Case) -> bool:
    return case.device.type == "cuda" and torch.backends.cudnn.is_available()


def _backward_errors(case: Case) -> dict[str, dict[str, float]]:
    """From the same saved statistics, with a dy of mean 0 and with one of mean 1."""
    x, dims = case.random(Data.VARIED), (0, 2, 3)
    variance, mean = torch.var_mean(x, dims, correction=0)
    invstd, weight = torch.rsqrt(variance + _EPS), torch.randn_like(mean)
    centred = x.double() - mean.double().view(-1, 1, 1)
    found: dict[str, list[tuple[float, float]]] = {}
    for dy_mean in (0.0, 1.0):
        dy = torch.empty_like(x).normal_(dy_mean)
        dweight, dbias = (dy * centred).sum(dims) * invstd, dy.sum(dims, dtype=torch.float64)
        arguments = (dy, x, weight, None, None, mean, invstd, True, _EPS, [True] * 3)
        gradients = {
            "ours": functional.batch_norm_backward(*arguments),
            "native": torch.ops.aten.native_batch_norm_backward(*arguments),
        }
        if _has_cudnn(case):
            reserve = torch.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, _EPS)[3]
            gradients["cudnn"] = torch.ops.aten.cudnn_batch_norm_backward(
                x, dy, weight, None, None, mean, invstd, _EPS, reserve
            )
        for name, (_, *pair) in gradients.items():
            found.setdefault(name, []).append((ulp_error(pair[0], dweight), ulp_error(pair[1], dbias)))
    # Unlike Python's max, this one keeps a NaN.
    worst = {name: torch.tensor(pairs).amax(0).tolist() for name, pairs in found.items()}
    return {name: {"dweight_ulp": pair[0], "dbias_ulp": pair[1]} for name, pair in worst.items()}


def _forward_errors(case: Case) -> dict[str, float]:
    x = case.random(Data.LARGE_MEAN)
    weight, bias = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0, keepdim=True)
    exact = (x - mean) * torch.rsqrt(variance + _EPS)
    outputs = {
        "ours": functional.batch_norm(x, None, None, weight, bias, True, 0.1, _EPS),
        "native": torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, _EPS)[0],
    }
    if _has_cudnn(case):
        outputs["cudnn"] = torch.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, _EPS)[0]
    return {name: (output - exact).abs().max().item() for name, output in outputs.items()}
