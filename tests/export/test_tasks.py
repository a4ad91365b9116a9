"""The exported files of the tasks."""

import functools
import re

import pytest
import torch

from fusedbn._bench.suites.tasks import TASKS
from fusedbn._modelnew.export.single_file import export_module, export_task
from fusedbn.extensions.build import compiled_sources
from fusedbn.extensions.sources import read_sources
from tests.backends import HAS_GPU, emulator_target
from tests.export.support import assert_suits_kernelbench, job_of, run_as_user
from tests.harness.support import ROOT, case_of

exported = functools.cache(export_task)


def task_job(name, text=None):
    reference = (ROOT / "reference" / f"{name}.py").read_text()
    return job_of(case_of(name, dtype=torch.float32), reference, text or exported(name))


def test_every_task_and_released_model_runs_without_the_package(tmp_path):
    jobs = [task_job(name) for name in TASKS]
    for path in (ROOT / "tests" / "released" / "models").glob("*.py"):
        jobs.append(task_job(path.stem, export_module("copied", path.read_text())))
    assert run_as_user(tmp_path, jobs) == ["portable"] * (len(TASKS) + 6)


def run_on_kernels(folder, names):
    if HAS_GPU:
        return run_as_user(folder, list(map(task_job, names)), "cuda")
    architectures, flags, *_ = emulator_target()
    return run_as_user(folder, list(map(task_job, names)), "cpu", (architectures, (*flags, "-O0")))


@pytest.mark.slow
def test_exported_kernels_build_and_load_twice(tmp_path):
    assert run_on_kernels(tmp_path, ["gemm_scale_bn"] * 2) == ["loaded"] * 2


@pytest.mark.slow
def test_two_exports_share_a_process(tmp_path):
    assert run_on_kernels(tmp_path, ["bn_backward", "gemm_scale_bn"]) == ["loaded"] * 2


@pytest.mark.parametrize("name", TASKS)
def test_text_suits_kernelbench(name):
    assert_suits_kernelbench(exported(name))


@pytest.mark.parametrize("name", TASKS)
def test_header_says_where_the_model_is(name):
    lines = exported(name).split("\n")
    number = int(re.search(r"ModelNew is at line (\d+)", "\n".join(lines[:10]))[1])
    assert lines[number - 1].startswith("class ModelNew(")


@pytest.mark.parametrize("name", TASKS)
def test_cpp_is_the_packages_own_and_complete(name):
    context = {}
    exec(exported(name), context)
    assert re.fullmatch(r"fusedbn_[0-9a-f]{8}", context["NAMESPACE"])  # An edited copy's is longer.
    assert set(compiled_sources(TASKS[name].extensions)) <= set(context["SOURCES"])
    for path, text in context["SOURCES"].items():
        assert text == "\n" + read_sources()[path]
        assert set(re.findall(r'#include "(.+)"', text)) <= {*context["SOURCES"], "emulated_primitives.h"}


@pytest.mark.parametrize(
    ("name", "unneeded"),
    [
        ("batch_norm", ["class BatchNorm3d", "class SyncBatchNorm", "def convert", "SOURCES['gemm/"]),
        ("bn_backward", ["def normalize(", "class BatchNorm2d", "SOURCES['ops/autograd.cpp']"]),
        ("gemm_scale_bn", ["def batch_renorm", "def channel_sum", "SOURCES['ops/bn_backward.cpp']"]),
    ],
)
def test_only_what_the_model_needs_is_taken(name, unneeded):
    assert [text for text in unneeded if text in exported(name)] == []
