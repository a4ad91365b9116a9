"""The files that are exported for KernelBench problems."""

import re

import pytest
import torch

from fusedbn._bench.running.problem_run import ANY_MODEL
from fusedbn._bench.suites.problems import Problem
from fusedbn._modelnew.export.single_file import export_written
from tests.export.support import assert_suits_kernelbench, run_as_user
from tests.source.support import problem_file

# It has the name of one of the library's classes, and a statement that KernelBench refuses.
HELPER = """
class Running(nn.Module):
    def __init__(self):
        super(Running, self).__init__()
        pass

    def forward(self, x):
        return F.max_pool2d(x.relu(), 2)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    forward = "return self.tail(self.bn(self.conv(x)))"
    path = problem_file(tmp_path_factory.mktemp("problem"), forward, "self.tail = Running()", HELPER)
    return path.read_text(), Problem(path).exported(), [4], [torch.randn(2, 4, 8, 8)], True


def test_it_runs_as_kernelbench_runs_it_without_the_package(job, tmp_path):
    assert_suits_kernelbench(job[1])
    assert run_as_user(tmp_path, [job]) == ["portable"]


@pytest.mark.slow
def test_all_files_share_the_kernels_that_a_run_builds_ahead(job):
    ours, other = (re.search(r'NAMESPACE = "(\w+)"', text)[1] for text in (job[1], export_written(ANY_MODEL)))
    assert ours == other
