"""Switches between the portable path and the kernels, and forces and reads the kernels' plans."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from fusedbn.extensions import loader
from fusedbn.extensions.build import Target, build_extensions, extensions_for, present_gpus
from fusedbn.extensions.targets import capability_of

HAS_GPU = torch.cuda.is_available()
KERNEL_DEVICE = "cuda" if HAS_GPU else "cpu"
# Of the code that runs, which TORCH_CUDA_ARCH_LIST can make older than the GPU.
ARCHITECTURE = present_gpus().code_for(capability_of(0)) if HAS_GPU else None
SCHEDULES = ("block", "cluster", "grid", "split")
CHOICE_FIELDS = ("schedule", "threads", "width", "team", "teams", "slots", "depth", "hints", "sharing")


class Limits(NamedTuple):
    sms: int
    shared_per_block: int
    shared_per_sm: int
    threads_per_sm: int
    max_cluster: int
    cooperative: int
    l2_bytes: int


KB, MB = 2**10, 2**20
GPUS = {
    "sm_75": Limits(40, 64 * KB, 64 * KB, 1024, 1, 1, 4 * MB),
    "sm_80": Limits(108, 163 * KB, 164 * KB, 2048, 1, 1, 40 * MB),
    "sm_86": Limits(82, 99 * KB, 100 * KB, 1536, 1, 1, 6 * MB),
    "sm_89": Limits(128, 99 * KB, 100 * KB, 1536, 1, 1, 72 * MB),
    "sm_90": Limits(132, 227 * KB, 228 * KB, 2048, 16, 1, 50 * MB),
    "sm_100": Limits(148, 227 * KB, 228 * KB, 2048, 16, 1, 126 * MB),
    "sm_120": Limits(170, 99 * KB, 100 * KB, 1536, 16, 1, 96 * MB),
}
# The planner takes the GPU for this one, wherever a test does not say otherwise.
DEFAULT_LIMITS = GPUS[name] if (name := os.environ.get("FUSEDBN_TEST_LIMITS")) else ()


class Plan(NamedTuple):
    schedule: str
    threads: int
    width: int
    team: int
    teams: int
    slots: int
    depth: int
    hints: int
    stripes: int
    columns: int
    items: int
    shared_bytes: int


def emulator_target():
    folder = Path(__file__).resolve().parent / "emulator"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.h")))).hexdigest()
    # The digest makes a change to the emulator rebuild it. Fortified longjmp refuses to switch stacks.
    flags = (f"-DFUSEDBN_EMULATOR=0x{digest[:8]}", f"-I{folder}", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
    return Target((), flags)


def load_kernels():
    """The GPU's kernels if there is one, and otherwise the same sources on the emulator."""
    if not HAS_GPU:
        loader.Backend.target = emulator_target()
    target = loader.Backend.target or present_gpus()
    build_extensions(extensions_for(target), target)
    loader.load_extension("inspection")
    loader.OPS._force_plan(_choice({}), list(DEFAULT_LIMITS))


@contextlib.contextmanager
def on_kernels():
    before, loader.Backend.on_cpu = loader.Backend.on_cpu, not HAS_GPU
    try:
        yield KERNEL_DEVICE
    finally:
        loader.Backend.on_cpu = before


def _choice(fields):
    assert set(fields) <= set(CHOICE_FIELDS)
    numbered = {**fields, "schedule": SCHEDULES.index(fields["schedule"]) if "schedule" in fields else -1}
    return [numbered.get(name, -1) for name in CHOICE_FIELDS]


def _plan(values):
    return Plan(SCHEDULES[values[0]], *values[1:])


@contextlib.contextmanager
def forced_plan(limits=DEFAULT_LIMITS, **fields):
    if fields.get("schedule") == "cluster" and HAS_GPU and ARCHITECTURE < 90:
        pytest.skip("needs clusters")
    loader.OPS._force_plan(_choice(fields), list(limits))
    try:
        yield
    finally:
        loader.OPS._force_plan(_choice({}), list(DEFAULT_LIMITS))


def plan_for(problem, limits, **fields):
    return _plan(loader.OPS._plan_for(list(problem), list(limits), _choice(fields)))


def last_plan():
    return _plan(loader.OPS._last_plan())


def launches():
    return loader.OPS._launches()
