"""Times the kernels of a stored 1x1 convolution beside PyTorch's. Needs a GPU. See docs/convolution.md.

python tools/sweep_stored1x1.py tilings    for extensions/csrc/fusions/stored1x1/tiling.cpp
python tools/sweep_stored1x1.py routes     for the rules in fusedbn/_fusions/stored1x1.py
python tools/sweep_stored1x1.py shortcuts  for those in fusedbn/_fusions/shortcut.py
"""

import argparse
import functools
import itertools
import sys
from typing import Any, NamedTuple
from unittest import mock

import torch
from sweep_convolution import medians
from sweep_mobile import Problem
from torch import Tensor, nn

from fusedbn import fused
from fusedbn._fusions import conv1x1, product, shortcut, stored1x1
from fusedbn._norm.kernels import layer_kernels
from fusedbn.extensions.loader import OPS, load_extension


class Size(NamedTuple):
    batch: int
    side: int
    inputs: int
    outputs: int


class Block:
    """A norm, the convolution, and its norm."""

    def __init__(self, size: Size) -> None:
        self.samples = Problem(size.side, size.inputs, 1, 1, size.batch).draw()[1]
        self.grad = Problem(size.side, size.outputs, 1, 1, size.batch).draw()[1][0][0]
        self.conv = nn.Conv2d(size.inputs, size.outputs, 1, bias=False, device="cuda", dtype=self.grad.dtype)
        self.first, self.second = (nn.BatchNorm2d(channels, device="cuda") for channels in size[2:])

    def convolved(self, y: Any) -> Tensor:
        return fused.batch_norm(y, self.second, product=self.conv)

    def step(self, before: str, ours: bool, measures: bool, sample: Any) -> Any:
        y = x = sample[0].detach().requires_grad_()
        if before == "norm":
            y = fused.batch_norm(x, self.first, activation="relu", defer_for="convolution" if ours else None)
        elif before == "gate":
            y = fused.batch_norm(x, self.first, activation="silu", defer_for="mean")
            y = fused.gated(y, fused.plane_mean(y, 4, True), for_convolution=ours)
        with mock.patch.multiple(stored1x1, is_faster=lambda *_: ours, measuring_pays=lambda *_: measures):
            return torch.autograd.grad(self.convolved(y), [x, self.conv.weight], self.grad)

    def step_beside_shortcut(self, ours: bool, sample: Any) -> Any:
        x, residual = (tensor.detach().requires_grad_() for tensor in sample[:2])
        consumer: Any = {"with_shortcut" if ours else "twice": True}
        y = fused.batch_norm(x, self.first, residual=residual, activation="relu", **consumer)
        with mock.patch.object(stored1x1, "is_faster", lambda *_: False):
            outputs = (self.convolved(y), shortcut.second_name(y)) if ours else (self.convolved(y[0]), y[1])
        return torch.autograd.grad(outputs, [x, residual, self.conv.weight], [self.grad, sample[2]])


def sweep_routes(block: Block) -> None:
    """PyTorch's route, ours, and ours with the next norm's moments."""
    for before in ("nothing", "norm", "gate"):
        routes = [(False, False), (True, False), (True, True)]
        calls = {route: functools.partial(block.step, before, *route) for route in routes}
        print(f"  {before}", *medians(calls, block.samples).values(), end="")


def sweep_shortcuts(block: Block) -> None:
    calls = {ours: functools.partial(block.step_beside_shortcut, ours) for ours in (False, True)}
    print("", *medians(calls, block.samples).values(), end="")


def sweep_tilings(block: Block) -> None:
    def forced(tiling: tuple[int, ...], sample: Any) -> Any:
        threads, width, stages, sharing = tiling
        OPS._force_plan([-1, threads, width, -1, -1, -1, stages, -1, sharing], [])
        return block.step("norm", True, False, sample)

    tilings = [(-1,) * 4, *itertools.product((64, 128, 192, 288, 384), (32, 64), (2, 4), (2, 8))]
    times = medians({tiling: functools.partial(forced, tiling) for tiling in tilings}, block.samples)
    print("", times[tilings[0]], sorted(times.items(), key=lambda row: row[1])[:3], end="")


def main() -> None:
    narrowing = [(56, 144, 24), (28, 240, 40), (14, 384, 64), (14, 672, 112), (7, 960, 160), (7, 960, 320)]
    others = [(56, 64, 64), (56, 256, 128), (28, 128, 128), (28, 512, 128), (28, 256, 256), (14, 1024, 256)]
    bottlenecks = [(56, 256, 64), (56, 256, 128), (28, 512, 128), (28, 512, 256), (14, 1024, 256)]
    sweeps = {
        "tilings": (sweep_tilings, [128], narrowing),
        "routes": (sweep_routes, [64, 8], narrowing + others),
        "shortcuts": (sweep_shortcuts, [128, 32, 8], bottlenecks),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", choices=sweeps)
    sweep, batches, sizes = sweeps[parser.parse_args().sweep]
    if not (torch.cuda.is_available() and layer_kernels() and stored1x1.stored1x1_kernels()):
        sys.exit("the sweep needs a GPU and the kernels")
    load_extension("inspection")
    with (
        mock.patch.object(product, "FEWEST_ELEMENTS_UNTRACED", 0),
        mock.patch.object(conv1x1, "is_faster", lambda *_: False),
    ):
        for size in (Size(batch, *size) for batch in batches for size in sizes):
            print(*size, end="")
            sweep(Block(size))
            print(flush=True)


if __name__ == "__main__":
    main()
