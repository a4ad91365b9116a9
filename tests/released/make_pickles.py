"""Made pickles.pt, with fusedbn 0.1.0 (commit c175f99) installed. That file must never be made again."""

import importlib
from pathlib import Path

import torch

import fusedbn
from tests.released.network import network

IMAGE = (3, 4, 5, 5)
# The constructor's arguments and the inputs' shapes.
TASKS = {
    "gemm_scale_bn": ((6, 8, (8,)), [(9, 6)]),
    "batch_norm": ((4,), [IMAGE]),
    "batch_renorm": ((4,), [IMAGE]),
    "bn_add_relu": ((4,), [IMAGE] * 2),
    "sync_batch_norm": ((4,), [IMAGE] * 2),
    "bn_backward": ((), [IMAGE] * 2 + [(4,)] * 3),
}


def trained(model, shapes):
    for parameter in model.parameters():
        parameter.data.normal_()
    model(*map(torch.randn, shapes))
    return {"model": model, "state": {name: value.clone() for name, value in model.state_dict().items()}}


if __name__ == "__main__":
    stored = {
        "converted": trained(fusedbn.convert(network()), [IMAGE]),
        "synchronised": trained(fusedbn.convert(network(), sync=True), [IMAGE]),
    }
    for name, (arguments, shapes) in TASKS.items():
        stored[name] = trained(importlib.import_module(f"fusedbn.models.{name}").ModelNew(*arguments), shapes)
    torch.save(stored, Path(__file__).with_name("pickles.pt"))
