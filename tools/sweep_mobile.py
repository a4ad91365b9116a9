"""Times the depthwise kernels beside cuDNN's. Needs a GPU. See docs/convolution.md.

python tools/sweep_mobile.py halves    each norm's half inside the kernels, against cuDNN and a whole layer
python tools/sweep_mobile.py tilings   for extensions/csrc/fusions/depthwise/tiling.cpp
python tools/sweep_mobile.py routes    for is_faster() in fusedbn/_fusions/depthwise.py
python tools/sweep_mobile.py sequences for the 1-D rules in fusedbn/_fusions/conv1d.py
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from sweep_convolution import medians
from torch import Tensor, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fusedbn import functional, fused
from fusedbn._bench.suites.grids import DEPTHWISE_SIZES
from fusedbn._fusions import conv1d, depthwise, product
from fusedbn._norm.kernels import layer_kernels
from fusedbn._ops.activations import NO_ACTIVATION, parse_activation
from fusedbn._ops.operands import Operands, arguments_of
from fusedbn.extensions.loader import OPS, load_extension

_L2_BYTES = 50 * 2**20


class Problem(NamedTuple):
    side: int
    channels: int
    window: int
    stride: int
    batch: int = 128
    dtype: torch.dtype = torch.bfloat16

    @property
    def settings(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.window // 2, "groups": self.channels}

    def draw(self) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """The weight, and so many sets of x, z and a gradient that none is still in L2 at its next turn."""

        def image(side: int) -> Tensor:
            shape = self.batch, side, side, self.channels
            return torch.randn(shape, device="cuda", dtype=self.dtype).movedim(-1, 1)

        sides = self.side, *[(self.side - 1) // self.stride + 1] * 2
        count = min(_L2_BYTES // (self.batch * self.side**2 * self.channels) + 1, 8)
        weight = torch.randn(self.channels, 1, self.window, self.window, device="cuda", dtype=self.dtype)
        return weight, [tuple(map(image, sides)) for _ in range(max(count, 2))]


def halves(problem: Problem, weight: Tensor, x: Tensor) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Forward and backward between two norms. Their halves add up to all that one BatchNorm does."""
    gamma, beta = torch.rand(2, problem.channels, device="cuda")
    relu6, no_buffers = parse_activation("relu6"), (None, None, None, 0.1, 1e-5, [])
    coefficients = OPS._measure(*arguments_of(Operands(x, gamma, beta)), *no_buffers)
    totals = torch.rand(2 * problem.channels + 1, device="cuda", dtype=torch.float64)
    stencil = weight, problem.stride, [problem.window // 2] * 2

    def before(x: Tensor) -> tuple[Any, ...]:
        return *arguments_of(Operands(x, gamma, beta, activation=relu6)), coefficients, *stencil

    def forward(sample: Any) -> Any:
        z, moments = OPS._depthwise(*before(sample[0]), None, True)
        return OPS._finish(*arguments_of(Operands(z, gamma, beta)), moments[None], *no_buffers)

    def backward(sample: Any) -> Any:
        after = sample[1], *NO_ACTIVATION, sample[2], coefficients, totals, None, None
        wanted = [name in ("weight", "bias") for name in Operands._fields[:-1]]
        return OPS._depthwise_backward(*before(sample[0]), *after, [], True, 1e-5, wanted)

    return forward, backward


def time_halves(problem: Problem) -> float:
    weight, samples = problem.draw()
    gamma, beta = torch.rand(2, problem.channels, device="cuda")

    def stored(sample: Any) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in (sample[0], weight, gamma, beta)]
        y = functional.batch_norm(leaves[0], None, None, *leaves[2:], True, activation="relu6")
        return torch.autograd.grad(F.conv2d(y, leaves[1], **problem.settings), leaves, sample[2])

    forward, backward = halves(problem, weight, samples[0][0])
    times = medians({"stored": stored, "forward": forward, "backward": backward}, samples)
    gain = times["stored"] / (times["forward"] + times["backward"])
    print(*problem, times, f"gain {gain:.2f}", flush=True)
    return gain


def sweep_tilings(problem: Problem) -> float:
    """Gives what the best tilings would gain over the rule's."""
    weight, samples = problem.draw()

    def forced(call: Callable[[Any], Any], tiling: tuple[int, ...], sample: Any) -> Any:
        threads, strips, passes = tiling
        OPS._force_plan([-1, threads, strips, -1, -1, passes, -1, -1, -1], [])
        return call(sample)

    tilings = [(-1,) * 3, *itertools.product((128, 256), (1, 2, 4, 8), (1, 2, 4))]
    by_rule = best = 0.0
    for call in halves(problem, weight, samples[0][0]):
        times = medians({tiling: functools.partial(forced, call, tiling) for tiling in tilings}, samples)
        print(*problem, call.__name__, times[tilings[0]], sorted(times.items(), key=lambda row: row[1])[:3])
        by_rule, best = by_rule + times[tilings[0]], best + min(times.values())
    return by_rule / best


def sweep_routes(problem: Problem) -> float:
    """With a norm after it and alone, in a training step and under no_grad. Gives the least gain."""
    weight, samples = problem.draw()
    gamma, beta = torch.rand(2, problem.channels, device="cuda")
    geometry = problem.stride, problem.window // 2, 1, problem.channels

    def step(ours: bool, has_norm: bool, trains: bool, sample: Any) -> Any:
        leaves = [tensor.detach().requires_grad_(trains) for tensor in (sample[0], weight)]
        with mock.patch.object(depthwise, "is_faster", lambda *_: ours):
            if has_norm:
                norm = gamma, beta, gamma, beta, trains
                y = functional.conv_batch_norm(*leaves, None, *norm, **problem.settings, activation="silu")
            else:
                y = depthwise.convolved_alone(*leaves, None, geometry)
        return torch.autograd.grad(y, leaves, sample[2]) if trains else y

    routes = list(itertools.product((True, False), repeat=3))
    times = medians({route: functools.partial(step, *route) for route in routes}, samples)
    gains = {route[1:]: round(times[(False, *route[1:])] / times[route], 2) for route in routes[:4]}
    print(*problem, times[routes[0]], "gains by (norm, training):", gains, flush=True)
    return min(gains.values())


def route_problems() -> list[Problem]:
    sizes = [(96, 16), (56, 96), (32, 72), (19, 256), (8, 768), (4, 512)]
    stencils = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
    kinds = [(64, torch.bfloat16), (4, torch.float16), (32, torch.float32)]
    return [Problem(*size, *stencil, *kind) for kind in kinds for stencil in stencils for size in sizes]


class Problem1d(NamedTuple):
    shape: tuple[int, int, int]
    outputs: int | None  # of a 1x1 convolution. Without, it is depthwise.
    window: int = 1
    stride: int = 1
    dtype: torch.dtype = torch.bfloat16


def sweep_sequences(problem: Problem1d, device: str = "cuda") -> float:
    """With a norm before it and after it or without, training and not. Gives the least gain."""
    (batch, inputs, length), outputs, window, stride, dtype = problem
    geometry, outputs = (stride, window // 2, 1, 1 if outputs else inputs), outputs or inputs
    weight = torch.randn(outputs, inputs // geometry[3], window, device=device, dtype=dtype)
    first, norm = nn.BatchNorm1d(inputs, device=device), nn.BatchNorm1d(outputs, device=device)
    shapes = problem.shape, (batch, outputs, (length - 1) // stride + 1)
    count = min(_L2_BYTES // (batch * inputs * length) + 2, 8)
    samples = [[torch.randn(shape, device=device, dtype=dtype) for shape in shapes] for _ in range(count)]

    def step(ours: bool, before: bool, after: bool, trains: bool, sample: Any) -> Any:
        x, w = (tensor.detach().requires_grad_(trains) for tensor in (sample[0], weight))
        rules: Any = dict.fromkeys(["depthwise_is_faster", "one_by_one_is_faster"], lambda *_: ours)
        with mock.patch.multiple(conv1d, **rules), torch.set_grad_enabled(trains):
            use = "convolution" if ours else None
            y = fused.batch_norm(x, first.train(trains), activation="silu", defer_for=use) if before else x
            if after:
                y = fused.batch_norm(y, norm.train(trains), product=(w, None, geometry), activation="silu")
            else:
                y = depthwise.convolved_alone(y, w, None, geometry)
        return torch.autograd.grad(y, [x, w], sample[1]) if trains else y

    routes = list(itertools.product((True, False), repeat=4))
    # As under a compiler, where the host's time does not count.
    with (
        mock.patch.object(product, "FEWEST_ELEMENTS_UNTRACED", 0),
        mock.patch("fusedbn._fusions.call.is_always_stored", lambda *_: False),
    ):
        times = medians({route: functools.partial(step, *route) for route in routes}, samples)
    pairs = {
        "".join(str(int(flag)) for flag in route[1:]): (times[route], times[(False, *route[1:])])
        for route in routes[:8]
    }
    print(*problem, "ours and PyTorch's by (before, after, training):", pairs, flush=True)
    return min(theirs / ours for ours, theirs in pairs.values())


def sequence_problems() -> list[Problem1d]:
    shapes = [
        (32, 512, 397),
        (32, 256, 801),
        (128, 64, 128),
        (8, 16, 16001),
        (4, 256, 101),
        (256, 256, 8),
        (1, 512, 50),
    ]
    stencils = [
        (3, 1, torch.float16),
        (31, 1, torch.bfloat16),
        (75, 1, torch.bfloat16),
        (5, 2, torch.float32),
    ]
    planes = [(4, 257), (32, 397), (32, 398), (32, 400), (32, 404), (512, 25), (16, 4097), (16, 4098)]
    widths = [(64, 64), (128, 128), (256, 256), (512, 128), (512, 512), (1024, 1024)]
    return [
        *(Problem1d(shape, None, *stencil) for stencil in stencils for shape in shapes),
        *(
            Problem1d((batch, inputs, length), outputs)
            for batch, length in planes
            for inputs, outputs in widths
        ),
    ]


def main() -> None:
    layers = [Problem(*size) for size in DEPTHWISE_SIZES]
    sweeps: dict[str, tuple[Callable[[Any], float], list[Any]]] = {
        "halves": (time_halves, layers),
        "tilings": (sweep_tilings, layers),
        "routes": (sweep_routes, route_problems()),
        "sequences": (sweep_sequences, sequence_problems()),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", choices=sweeps)
    name = parser.parse_args().sweep
    if not (torch.cuda.is_available() and layer_kernels() and depthwise.depthwise_kernels()):
        sys.exit("the sweep needs a GPU and the kernels")
    load_extension("inspection")
    torch.backends.cudnn.benchmark = name == "halves"  # Its search takes seconds for each problem.
    print(f"geometric mean: {statistics.geometric_mean(map(*sweeps[name])):.2f}")


if __name__ == "__main__":
    main()
