"""Runs the code of docs/recipes.md, and other code where fusedbn cannot be imported."""

import datetime
import subprocess
import sys

import torch
import torch.distributed as dist

from tests import backends
from tests.manual import ROOT, backend_without_inductor, examples_of


def recipe(heading):
    return next(code for title, code in examples_of(ROOT / "docs" / "recipes.md") if title == heading)


def follow(heading, **names):
    """Runs the section's code. Gives its variables, and the pattern of each BatchNorm that was fused."""
    torch.compiler.reset()
    with backend_without_inductor() as sites:
        exec(recipe(heading), names)
    return names, list({site.name: site.pattern for site in sites if site.fused}.values())


def on_two_ranks(train, folder):
    """Calls `train(rank)` in two processes, which have a gloo group and the emulator."""
    torch.multiprocessing.spawn(_on_one_rank, (train, (folder / "store").as_uri()), nprocs=2)


def _on_one_rank(rank, train, store):
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    backends.load_kernels()
    with backends.on_kernels():
        train(rank)
    dist.destroy_process_group()


def run_without_fusedbn(code):
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['fusedbn'] = None\n{code}"], check=True)
