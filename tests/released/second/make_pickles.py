"""Made pickles.pt, with commit 0674abe installed. That file must never be made again.

The same commit wrote each file in written/ from its namesake in problems/.
"""

import importlib
from pathlib import Path

import torch

import fusedbn
from tests.released import make_pickles as first
from tests.released.make_pickles import IMAGE, trained
from tests.released.network import network

TASKS = first.TASKS | {
    "bn_relu_maxpool": ((4,), [IMAGE]),
    "conv_bn_silu": ((4, 8), [IMAGE]),
    "conv_bn_add_relu": ((4, 4), [IMAGE] * 2),
}
WRITTEN = ("arithmetic", "functions", "gates", "residual")


def problem_of(name):
    return importlib.import_module(f"tests.released.second.problems.{name}")


def written_model(name):
    written = importlib.import_module(f"tests.released.second.written.{name}")
    return written.ModelNew(*problem_of(name).get_init_inputs())


if __name__ == "__main__":
    stored = {
        "converted": trained(fusedbn.convert(network()), [IMAGE]),
        "synchronised": trained(fusedbn.convert(network(), sync=True), [IMAGE]),
    }
    for name, (arguments, shapes) in TASKS.items():
        stored[name] = trained(importlib.import_module(f"fusedbn.models.{name}").ModelNew(*arguments), shapes)
    for name in WRITTEN:
        stored[name] = trained(written_model(name), [x.shape for x in problem_of(name).get_inputs()])
    torch.save(stored, Path(__file__).with_name("pickles.pt"))
