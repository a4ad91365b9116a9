"""Times a network's training step: stock, under torch.compile, converted, and under fusedbn's backend."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import fusedbn
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.case import synchronize
from fusedbn._bench.suites.networks import Batch, Network
from fusedbn._bench.timing import timers
from fusedbn._bench.timing.contenders import TRAINING_STEP, tensor_bytes

# These go through Inductor, so they run only beside the peer `compile`, and are worth compiling ahead.
WITH_INDUCTOR = ("compile", "backend")
# In these the peer replays CUDA graphs, and so does the backend. A step then allocates nothing to count.
_GRAPH_MODES = ("reduce-overhead", "max-autotune")
# A training loop does not wait for the GPU after every step.
_STEPS_IN_A_ROW = 3

Step = Callable[[Batch], None]


def training_step(name: str, network: Network, options: Options) -> tuple[Step, int]:
    """A contender's step on a model of its own, and the bytes that it holds between steps."""
    torch.backends.cudnn.benchmark = True
    model = network.stock(options.seed)
    graphs = {"cuda_graphs": options.compile_mode in _GRAPH_MODES}
    backend = functools.partial(torch.compile, dynamic=False, backend="fusedbn")
    forms: dict[str, Callable[[Any], Any]] = {
        "eager": lambda model: model,
        "compile": functools.partial(torch.compile, dynamic=False, mode=options.compile_mode),
        "ours": fusedbn.convert,
        "backend": functools.partial(backend, options=graphs),
        "backend_alone": functools.partial(backend, options=graphs | {"inductor": False}),
    }
    call = forms[name](model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step(batch: Batch) -> None:
        with network.autocast():
            loss = nn.functional.cross_entropy(call(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # The parameters count twice: the optimiser keeps a momentum for each.
    return step, tensor_bytes([*model.state_dict().values(), *model.parameters()])


def time_network(network: Network, options: Options, result: Result) -> None:
    """On a GPU it wants a process of its own: once a profiler has run, every launch is slower."""
    torch.compiler.reset()
    on_gpu, batch = network.device.type == "cuda", network.batch(network.shape)
    names = [*options.peers, "ours", "backend_alone", *["backend"] * ("compile" in options.peers)]
    steps, held = {}, {}
    entries: dict[str, dict[str, Any]] = {name: {} for name in names}
    for name in names:
        steps[name], held[name] = training_step(name, network, options)
        start = time.perf_counter()
        steps[name](batch)
        synchronize(network.device)
        entries[name]["first_step_seconds"] = time.perf_counter() - start
        _repeat(steps[name], batch)  # CUDA graphs are recorded in the next steps

    calls = {name: functools.partial(_repeat, step) for name, step in steps.items()}
    for name, times in timers.wall_times(timers.stopwatches(calls, [batch], network.device)).items():
        entries[name]["wall_us"] = times | {
            key: times[key] / _STEPS_IN_A_ROW for key in ("median", "q1", "q3")
        }
    if on_gpu:
        for name, step in steps.items():
            if name in ("eager", "ours") or options.compile_mode not in _GRAPH_MODES:
                extra = timers.extra_bytes(functools.partial(step, batch))
                entries[name]["peak_bytes"] = held[name] + tensor_bytes(batch) + extra
        for name, times in timers.profiled_times(steps, batch).items():
            entries[name]["device_us"] = times
    timing = {
        "method": "profiler" if on_gpu else "wall",
        "contenders": entries,
        "ratios": results.ratios(entries),
    }
    result["timing"][TRAINING_STEP] = timing
    result["compile_mode"] = options.compile_mode
    if options.compile_mode != "default":
        result["notes"].append(f"The peer compile runs in the mode {options.compile_mode}.")
    if options.compile_mode in _GRAPH_MODES:
        result["notes"].append("The backend uses CUDA graphs, as that mode does.")


def _repeat(step: Step, batch: Batch) -> None:
    for _ in range(_STEPS_IN_A_ROW):
        step(batch)
