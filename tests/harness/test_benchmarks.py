"""pytest-benchmark cases. They are skipped unless pytest is run with --benchmark-only."""

import pytest
import torch

from fusedbn._bench.suites.case import synchronize
from fusedbn._bench.suites.tasks import TASKS
from fusedbn._bench.timing import contenders
from tests.harness.support import case_of

ON_GPU = torch.cuda.is_available()


@pytest.mark.parametrize("contender", ["reference", "ours"])
@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if not task.distributed])
def test_wall_time_of_a_step(benchmark, name, contender):
    shape = TASKS[name].sizes["default"] if ON_GPU else None
    case = case_of(name, shape, device="cuda" if ON_GPU else "cpu")
    model = case.build(getattr(case, contender), seed=0)
    (sample,) = contenders.draw_samples(case, model, rotate=False)
    call = contenders.model_call(case, model, contenders.modes(case)[-1])

    def step():
        results = call(sample)
        synchronize(case.device)
        return results

    step()  # builds the extension
    benchmark.group = f"{name} on {case.device}"
    assert benchmark(step)[0].isfinite().all()
