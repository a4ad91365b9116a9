"""The calls that are timed: the peers, ours and the floor, on a rotating set of inputs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedbn._bench.suites.case import Case, Data, is_float

PEERS = ("eager", "compile")
# The forms of fusedbn's torch.compile backend, which networks run beside `ours`.
BACKENDS = ("backend_alone", "backend")
# The file that is written for a KernelBench problem.
EXPORTED, WITHOUT_TF32 = "exported", "exported_without_tf32"
# Eager PyTorch, replayed in the same way as a file that is written with --cuda-graph.
EAGER_GRAPH = "eager_graph"
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
FORWARD, FORWARD_BACKWARD, TRAINING_STEP = "forward", "forward_backward", "training_step"

# Five times the L2 cache of an H100.
_ROTATED_BYTES = 256 << 20
_MOST_SAMPLES = 128


class Sample(NamedTuple):
    inputs: list[Any]
    leaves: list[Tensor]
    grads: list[Tensor]


Call = Callable[[Sample], Any]


def modes(case: Case) -> list[str]:
    return [FORWARD, FORWARD_BACKWARD] if case.differentiable and case.training else [FORWARD]


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    matmul: Any = torch.backends.cuda.matmul
    previous = matmul.allow_tf32, matmul.fp32_precision
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        # The first assignment also rewrites the second setting, which is part of Inductor's cache key.
        matmul.allow_tf32, matmul.fp32_precision = previous


def compiled(case: Case, model: nn.Module) -> Any:
    # After a reset, no recompile limit can be reached, which would run the model eagerly without a word.
    torch.compiler.reset()
    # Anyone's problem file may break the graph; ours must not.
    return torch.compile(model, dynamic=False, fullgraph=bool(case.shape))


def draw_samples(case: Case, model: nn.Module, rotate: bool = True) -> list[Sample]:
    """Enough sets of inputs that none is still in L2 when its turn comes again."""
    first = case.inputs(Data.VARIED)
    count = 1
    if rotate and case.device.type == "cuda":
        count = min(math.ceil(_ROTATED_BYTES / max(1, tensor_bytes(first))), _MOST_SAMPLES)
    backward = FORWARD_BACKWARD in modes(case)
    outputs = []
    if backward:
        with torch.no_grad():
            outputs = [output for output in case.run(model, first) if is_float(output)]
    samples = []
    for index in range(count):
        inputs = case.inputs(Data.VARIED) if index else first
        leaves = [value.requires_grad_() for value in inputs if backward and is_float(value)]
        samples.append(Sample(inputs, leaves, [torch.randn_like(output) for output in outputs]))
    return samples


def model_call(case: Case, model: Any, mode: str) -> Call:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def forward(sample: Sample) -> Any:
        with torch.no_grad():
            return case.run(model, sample.inputs)

    def forward_backward(sample: Sample) -> Any:
        outputs = [output for output in case.run(model, sample.inputs) if output.is_floating_point()]
        return torch.autograd.grad(outputs, sample.leaves + parameters, sample.grads, allow_unused=True)

    return forward if mode == FORWARD else forward_backward


def floor_call(case: Case, mode: str) -> Call | None:
    floor = case.task.floor(case)
    if floor is None:
        return None
    return torch.no_grad()(lambda sample: floor(sample.inputs, [] if mode == FORWARD else sample.grads))


def tensor_bytes(values: Sequence[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
