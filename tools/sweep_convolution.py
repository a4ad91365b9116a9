"""Times the choices behind conv_batch_norm's rules. Needs a GPU. See docs/convolution.md.

python tools/sweep_convolution.py tilings   for extensions/csrc/fusions/conv1x1/tiling.cpp
python tools/sweep_convolution.py routes    for is_faster() in fusedbn/_fusions/conv1x1.py
python tools/sweep_convolution.py inputs    for is_faster() in fusedbn/_fusions/widening.py
"""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fusedbn import functional, fused
from fusedbn._bench.timing.timers import graph_times
from fusedbn._fusions import conv1x1
from fusedbn._norm.kernels import layer_kernels
from fusedbn._ops.activations import parse_activation
from fusedbn._ops.operands import Operands, tensors_of
from fusedbn.extensions.loader import OPS, load_extension

_L2_BYTES = 50 * 2**20
# In the order of `Kernel` in tiling.h. A tiling is (slices, row_warps, rows, stages, sharing), and -1 leaves
# one to the rules. The planner brings a tiling that does not fit to the nearest that does.
_TILINGS = {
    "moments": ((2, 4, 6, 8, 12), (-1,), (64, 128, 256), (2, 3, 4), (6,)),
    "output": ((2, 4, 8, 16), (1, 2, 4), (32, 64, 128), (3, 6), (4,)),
    "gradient_sums": ((1, 2, 3, 4, 5, 6, 8), (-1,), (32, 64, 128, 256), (2, 3, 4), (6,)),
    "input_gradient": ((1, -1), (4, 8, 12, 16, 20), (-1,), (4, 5, 6, 8), (1, 5)),
}


class Problem(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    activation: str | None
    residual: bool = False


_TILING_PROBLEMS = [
    Problem(802_816, 64, 256, "relu", True),
    Problem(200_704, 128, 512, "relu", True),
    Problem(50_176, 256, 1024, "relu", True),
    Problem(1_605_632, 16, 96, "relu"),
    Problem(401_408, 24, 144, "silu"),
    Problem(100_352, 32, 192, "relu"),
    Problem(100_352, 40, 240, "silu"),
    Problem(25_088, 64, 384, "relu"),
    Problem(25_088, 112, 672, "silu"),
    Problem(50_176, 80, 480, "hardswish"),
    Problem(200_704, 192, 384, None),
]


class Sample(NamedTuple):
    x: Tensor
    weight: Tensor
    residual: Tensor | None
    dy: Tensor


def draw_samples(problem: Problem) -> list[Sample]:
    """Enough of them that none is still in L2 when its turn comes again."""

    def image(channels: int) -> Tensor:
        rows = torch.randn(problem.rows // 784, 28, 28, channels, device="cuda", dtype=torch.bfloat16)
        return rows.movedim(-1, 1)

    count = min(max(2 * _L2_BYTES // (problem.rows * problem.outputs * 2), 1), 6)
    weight = torch.randn(problem.outputs, problem.inputs, 1, 1, device="cuda") / problem.inputs**0.5
    return [
        Sample(
            image(problem.inputs),
            weight,
            image(problem.outputs) if problem.residual else None,
            image(problem.outputs),
        )
        for _ in range(count)
    ]


def medians(calls: dict[Any, Callable[[Any], Any]], samples: list[Any]) -> dict[Any, float]:
    return {name: round(times["median"], 1) for name, times in graph_times(calls, samples).items()}


def sweep_tilings(problem: Problem) -> Iterator[dict[str, Any]]:
    """Varies one kernel's tiling at a time, and times the whole direction that it is part of."""
    samples, activation = draw_samples(problem), parse_activation(problem.activation)
    gamma, beta = torch.randn(2, problem.outputs, device="cuda")

    def forward(sample: Sample) -> Any:
        operands = Operands(sample.x, gamma, beta, residual=sample.residual, projection=sample.weight)
        return OPS._conv1x1_train(tensors_of(operands), *activation, True, None, None, None, 0.1, 1e-5, [])

    _, stats, mask = forward(samples[0])

    def backward(sample: Sample) -> Any:
        tensors = tensors_of(Operands(sample.x, gamma, beta, projection=sample.weight))
        wanted = [True, True, True, False, False, problem.residual, True]
        saved = stats, mask if problem.residual else None
        return OPS._conv1x1_backward(tensors, *activation, sample.dy, None, *saved, True, 1e-5, wanted)

    def run_with(place: int, tiling: tuple[int, ...], sample: Sample) -> Any:
        OPS._force_tilings([-1] * 5 * place + list(tiling) + [-1] * 5 * (len(_TILINGS) - 1 - place))
        return (forward if place < 2 else backward)(sample)

    for place, (kernel, values) in enumerate(_TILINGS.items()):
        tilings = [(-1,) * 5, *itertools.product(*values)]
        times = medians({tiling: functools.partial(run_with, place, tiling) for tiling in tilings}, samples)
        ranked = sorted(times.items(), key=lambda entry: entry[1])
        print(*problem, kernel, "rule:", times[tilings[0]], "best:", *ranked[:3], flush=True)
        yield {**problem._asdict(), "kernel": kernel, "times": ranked}


def route_problems() -> Iterator[Problem]:
    kinds = [("relu", True), ("silu", False)]
    for rows, inputs, growth in itertools.product(
        (3136, 12_544, 50_176, 200_704), (64, 128, 256), (0.5, 1, 4)
    ):
        yield from (Problem(rows, inputs, int(inputs * growth), *kind) for kind in kinds)


def sweep_routes(problem: Problem) -> Iterator[dict[str, Any]]:
    """The kernels against PyTorch's convolution and the layer: a training step, and an eval forward."""
    samples = draw_samples(problem)
    gamma, beta, mean = torch.randn(3, problem.outputs, device="cuda")
    variance = torch.ones_like(mean)

    def step(never_stored: bool, training: bool, sample: Sample) -> Any:
        given = (sample.x, sample.weight, gamma, beta, sample.residual)
        leaves = [tensor.detach().requires_grad_(training) for tensor in given if tensor is not None]
        with (
            mock.patch.object(conv1x1, "is_faster", lambda *_: never_stored),
            torch.autocast("cuda", torch.bfloat16, cache_enabled=False),
        ):
            y = functional.conv_batch_norm(
                *leaves[:2],
                None,
                mean,
                variance,
                *leaves[2:4],
                training,
                residual=leaves[4] if problem.residual else None,
                activation=problem.activation,
            )
        return torch.autograd.grad(y, leaves, sample.dy) if training else y

    routes = list(itertools.product((True, False), repeat=2))
    times = medians({route: functools.partial(step, *route) for route in routes}, samples)
    gains = {mode: round(times[False, mode] / times[True, mode], 2) for mode in (True, False)}
    print(*problem, "gain in training:", gains[True], "in eval:", gains[False], flush=True)
    yield {**problem._asdict(), "times": [[*route, time] for route, time in times.items()]}


def input_problems() -> Iterator[Problem]:
    for elements, inputs in itertools.product((49 * 2**16, 49 * 2**18, 49 * 2**20), (32, 64, 128, 256)):
        yield Problem(elements // inputs, inputs, 4 * inputs, "relu", True)


def sweep_inputs(problem: Problem) -> Iterator[dict[str, Any]]:
    """A bottleneck's last two norms: the first applied as the kernels load, against its stored result."""
    first, second = (nn.BatchNorm2d(width, device="cuda") for width in (problem.inputs, problem.outputs))

    def step(use: str | None, sample: Sample) -> Any:
        x, weight, residual = (tensor.detach().requires_grad_() for tensor in sample[:3])  # type: ignore[union-attr]
        with (
            mock.patch.object(conv1x1, "is_faster", lambda *_: True),
            torch.autocast("cuda", torch.bfloat16, cache_enabled=False),
        ):
            held = fused.batch_norm(x, first, activation=problem.activation, defer_for=use)
            product = weight, None, (1, 0, 1, 1)
            y = fused.batch_norm(held, second, product=product, residual=residual, activation="relu")
        return torch.autograd.grad(y, [x, weight, residual], sample.dy)

    uses = (None, "convolution")
    stored, loaded = medians(
        {use: functools.partial(step, use) for use in uses}, draw_samples(problem)
    ).values()
    print(*problem, "stored:", stored, "applied as it loads:", loaded, flush=True)
    yield {**problem._asdict(), "times": [stored, loaded]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rules", choices=["tilings", "routes", "inputs"])
    parser.add_argument("--json", type=Path, help="where to write every time")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() and layer_kernels() and conv1x1.conv1x1_kernels()):
        sys.exit("the sweep needs a GPU and the kernels")
    if arguments.rules == "tilings":
        load_extension("inspection")
        OPS._force_plan([-1] * 9, [])
        found = [row for problem in _TILING_PROBLEMS for row in sweep_tilings(problem)]
    elif arguments.rules == "inputs":
        found = [row for problem in input_problems() for row in sweep_inputs(problem)]
    else:
        torch.backends.cudnn.benchmark = True
        found = [row for problem in route_problems() for row in sweep_routes(problem)]
    if arguments.json:
        arguments.json.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
