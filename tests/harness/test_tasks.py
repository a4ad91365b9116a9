"""The correctness gate of every task and grid."""

import dataclasses
import importlib

import pytest
import torch

from fusedbn._bench.checking.check import check
from fusedbn._bench.checking.random_state import random_buffer
from fusedbn._bench.suites.accuracy import accuracy_cases, measure_accuracy, ulp_error
from fusedbn._bench.suites.case import Data
from fusedbn._bench.suites.grids import GRIDS
from fusedbn._bench.suites.tasks import TASKS
from fusedbn.reference import batch_renorm
from tests.harness.support import ROOT, case_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
CPU = torch.device("cpu")
PRODUCTS = [
    name for name, task in TASKS.items() if 4 not in task.dimensions
]  # their sizes are not those of one tensor


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize("name", [name for name in TASKS if name not in PRODUCTS])
def test_layer_task_is_correct(name, channels_last, dtype, device):
    verdict = check(case_of(name, (4, 24, 9, 7), dtype, device, channels_last=channels_last), seed=1)
    assert verdict.failures == []
    assert verdict.allclose or name == "bn_backward"  # 1e-4 is below the reference's own error in its sums


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_task_with_a_product_is_correct(name, dtype, device):
    shape = (33, 70, 41) if name == "gemm_scale_bn" else None
    assert check(case_of(name, shape, dtype, device), seed=1).failures == []


@pytest.mark.parametrize("name", GRIDS)
def test_grid_is_correct_at_small_shapes(name, device):
    cases = GRIDS[name].cases(name, CPU)
    kinds = {
        (case.task.name, len(case.shape), case.dtype, case.channels_last): case for case in reversed(cases)
    }
    for case in kinds.values():
        moved = dataclasses.replace(case, device=torch.device(device))
        assert check(moved, seed=2).failures == [], case.describe()["name"]


def test_accuracy_bars_hold(device):
    for job in accuracy_cases(CPU):
        small = case_of("batch_norm", (8, 8, 28, 28), device=device, channels_last=job.case.channels_last)
        result = measure_accuracy(type(job)(small), seed=0)
        assert result["failures"] == []
        assert result["accuracy"]["native"]["forward_error"] > 1e-4  # the data is hard


def test_ulp_is_the_float32_spacing():
    exact = torch.tensor([1.0, -1000.0], dtype=torch.float64)
    assert ulp_error(torch.nextafter(exact.float(), 2 * exact.float()), exact) == 1


def test_every_task_has_its_two_files():
    for folder in ("reference", "models"):
        assert {path.stem for path in (ROOT / folder).glob("[a-z]*.py")} == set(TASKS)


@pytest.mark.parametrize("name", TASKS)
def test_reference_is_a_kernelbench_problem_of_the_default_size(name):
    problem = importlib.import_module(f"fusedbn.reference.{name}")
    case = case_of(name, next(iter(TASKS[name].sizes.values())), device="meta")
    with torch.device("meta"):
        inputs = problem.get_inputs()
        outputs = case.run(problem.Model(*problem.get_init_inputs()), inputs)

    def form(tensors):
        return [(tensor.shape, tensor.dtype, tensor.stride()) for tensor in tensors]

    assert form(inputs) == form(case.inputs(Data.UNIFORM))
    assert problem.get_init_inputs() == case.task.init_inputs(case)
    assert outputs[0].dtype == case.dtype


def test_renorm_reference_without_limits_is_batch_norm():
    x = torch.randn(6, 5, 4, dtype=torch.float64)
    torch.testing.assert_close(
        batch_renorm.Model(5, rmax=1, dmax=0).double()(x), torch.nn.BatchNorm1d(5).double()(x)
    )


def test_random_statistics_clip_some_channels_of_renorm():
    torch.manual_seed(0)
    std, mean = torch.std_mean(case_of("batch_renorm").random(Data.VARIED), (0, 2, 3))
    running_mean, running_std = random_buffer("running_mean", mean), random_buffer("running_std", std)
    r, d = std / running_std, (mean - running_mean) / running_std
    for channels in (r > 3, r < 1 / 3, d > 5, d < -5, (r > 1 / 3) & (r < 3) & (d.abs() < 5)):
        assert channels.any()


@pytest.mark.gpu
def test_peer_of_the_sync_grid_computes_batch_norm():
    case = GRIDS["sync"].cases("sync", torch.device("cuda"))[-1]
    assert check(case, seed=0, make=lambda: case.task.eager(case)).failures == []
