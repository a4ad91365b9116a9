"""The files that are exported for KernelBench problems."""

import pytest
import torch

from fusedbn._bench.running.problem_run import any_file
from fusedbn._bench.suites.problems import Problem
from fusedbn.extensions.catalogue import EXTENSIONS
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
    return path.read_text(), Problem(path, cuda_graph=True).exported(), [4], [torch.randn(2, 4, 8, 8)], True


def test_it_runs_as_kernelbench_runs_it_without_the_package(job, tmp_path):
    assert_suits_kernelbench(job[1])
    assert run_as_user(tmp_path, [job]) == ["portable"]


def test_a_file_holds_only_the_kernels_that_it_can_reach_and_shares_its_build(job):
    exec(job[1], ours := {})
    other = any_file()
    assert {name for name, paths in EXTENSIONS.items() if paths[0] in ours["SOURCES"]} == {
        "batch_norm",
        "conv1x1",
        "stem",
        "max_pool",
    }
    assert len(ours["SOURCES"]) < len(other["SOURCES"])
    assert ours["recipe_of"](ours["Target"]((90,))) == other["recipe_of"](other["Target"]((90,)))
