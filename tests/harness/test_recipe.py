"""Follows "Adding a task" of docs/benchmarks.md in a copy of the project."""

import re
import shutil
import subprocess
import sys
import textwrap

from tests.export.support import job_of, run_as_user
from tests.harness.support import ROOT, case_of


def test_the_documented_task_is_correct_and_its_export_runs(tmp_path):
    project = tmp_path / "project"
    for folder in ("fusedbn", "extensions", "models", "reference"):
        shutil.copytree(ROOT / folder, project / folder, symlinks=True)
    shutil.copy(ROOT / "bench.py", project)
    recipe = (ROOT / "docs" / "benchmarks.md").read_text("utf-8").partition("## Adding a task")[2]
    for path, code in re.findall(r"```python\n *# (\S+)\n(.*?) *```", recipe, re.DOTALL):
        with open(project / path, "a") as file:
            file.write(textwrap.dedent(code))

    printed = ""
    for arguments in re.findall(r"^ *python (.+)", recipe, re.MULTILINE):
        command = [sys.executable, *arguments.split(), "--device", "cpu"]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        printed += done.stdout
    assert "1 correct" in printed

    files = [(project / path).read_text() for path in ("reference/my_norm.py", "model_new.py")]
    assert run_as_user(tmp_path, [job_of(case_of("batch_norm"), *files)]) == ["portable"]
