"""Runs the code of docs/recipes.md, and other code where fusedbn cannot be imported."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from fusedbn._convert.deferral import Run

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def follow(heading, **names):
    """Runs the section's code. Gives its variables, and how many sites ran with and without an activation."""
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    sites, evaluate = Counter(), Run.evaluate

    def counted(run, deferred, activation, cause):
        sites["alone" if activation is None else "activated"] += 1
        return evaluate(run, deferred, activation, cause)

    with mock.patch.object(Run, "evaluate", counted):
        exec(code, names)
    return names, sites


def run_without_fusedbn(code):
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['fusedbn'] = None\n{code}"], check=True)
