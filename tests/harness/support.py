import json
import textwrap
from pathlib import Path

import torch

from fusedbn._bench.cli import main
from fusedbn._bench.suites.case import Case
from fusedbn._bench.suites.problems import Problem
from fusedbn._bench.suites.tasks import TASKS, ProblemFile

ROOT = Path(__file__).parents[2]
WRONG_MODELS = Path(__file__).parent / "wrong_models"


class Miswritten(Problem):
    """Its ModelNew is a fifth off, where the condition holds."""

    def __init__(self, path, condition):
        super().__init__(path)
        self.condition = condition

    def exported(self):
        result = f"super().forward(x) * (1.2 if {self.condition} else 1)"
        return f"class ModelNew(Model):\n    def forward(self, x):\n        return {result}"


def case_of(name, shape=None, dtype=None, device="cpu", **fields):
    task = TASKS[name]
    fields.setdefault("channels_last", task.channels_last)
    return Case(task, name, shape or task.tiny, dtype or task.dtype, torch.device(device), **fields)


def problem_case(path, device="cpu", dtype=torch.float32, **fields):
    return Case(ProblemFile(path), path.name, (), dtype, torch.device(device), **fields)


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def bench(folder, *arguments, device="cpu"):
    """Runs the command line, and returns its exit status and the JSON that it wrote."""
    path = folder / "results.json"
    status = main([*map(str, arguments), "--device", device, "--json", str(path)])
    return status, json.loads(path.read_text())
