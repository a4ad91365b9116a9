"""A network's training step in each form, and its timing."""

import functools
import importlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fusedbn
from fusedbn._bench.checking.random_state import random_gradient
from fusedbn._bench.reporting import results
from fusedbn._bench.running import ranks
from fusedbn._bench.suites.case import synchronize, tensors_of
from fusedbn._bench.suites.networks import Network
from fusedbn._bench.timing import timers
from fusedbn._bench.timing.contenders import tensor_bytes

# These go through Inductor, so they run only beside the peer `compile`, and are worth compiling ahead.
WITH_INDUCTOR = ("compile", "backend")
# These modes replay CUDA graphs. A step then allocates nothing to count.
GRAPH_MODES = ("reduce-overhead", "max-autotune")
# A training loop does not wait for the GPU after every step.
_STEPS_IN_A_ROW = 3


class Form:
    """One contender, on a model of its own. The check and the timing call the same object."""

    def __init__(self, name: str, network: Network, model: nn.Module, mode: str = "default") -> None:
        self.network = network
        self.has_graphs = mode in GRAPH_MODES and name not in ("eager", "ours")
        if network.recipe.synchronised and name in ("eager", "compile"):
            model = _with_stock_sync(model, network)
        elif network.recipe.synchronised:
            model = fusedbn.convert(model, sync=True)
        elif name == "ours":
            model = fusedbn.convert(model)
        self.model = model
        if ranks.under_torchrun():
            model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        arguments: dict[str, dict[str, Any]] = {
            "compile": {"mode": mode},
            "backend": {"backend": "fusedbn", "mode": mode},
            "backend_alone": {
                "backend": "fusedbn",
                "options": {"inductor": False, "cuda_graphs": self.has_graphs},
            },
        }
        self._call = torch.compile(model, dynamic=False, **arguments[name]) if name in arguments else model
        # The rate is so low that no number of steps makes a value overflow.
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-7, momentum=0.9, fused=True)
        self._grads: list[Tensor] = []

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        """The outputs that take a gradient."""
        with self.network.autocast():
            return [output for output in tensors_of(self._call(*inputs)) if output.requires_grad]

    def step(self, inputs: Sequence[Any]) -> None:
        outputs = self.forward(inputs)
        self._grads = self._grads or gradients_for(outputs)
        torch.autograd.backward(outputs, self._grads)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def steps(self, inputs: Sequence[Any]) -> None:
        for _ in range(_STEPS_IN_A_ROW):
            self.step(inputs)

    def warm_up(self, inputs: Sequence[Any]) -> float:
        """Returns the seconds that the first step took. CUDA graphs are recorded in the next ones."""
        start = time.perf_counter()
        self.step(inputs)
        synchronize(self.network.device)
        seconds = time.perf_counter() - start
        self.steps(inputs)
        return seconds

    def held_bytes(self) -> int:
        """Between steps. The optimiser keeps a momentum for each parameter that is trained."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return tensor_bytes([*self.model.state_dict().values(), *trained, *self._grads])


def gradients_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """In place of a loss. They are scaled so that neither they nor their sums leave float16's range."""
    if not outputs:
        raise ValueError("no output of the network takes a gradient")
    return [random_gradient(output) / math.sqrt(output.numel()) for output in outputs]


def _with_stock_sync(model: nn.Module, network: Network) -> nn.Module:
    if network.device.type == "cuda" and network.recipe.library == "timm":  # Its layers hold an activation.
        return importlib.import_module("timm.layers").convert_sync_batchnorm(model)
    if network.device.type == "cuda":
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    # PyTorch's layer needs a GPU. Here each rank normalises the pooled batch, and keeps its own rows.
    count, rank = dist.get_world_size(), dist.get_rank()
    pool = ranks.Gather.apply if ranks.under_torchrun() else lambda x: torch.cat([x] * count)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            layer.register_forward_pre_hook(lambda _, inputs: pool(*inputs))
            layer.register_forward_hook(lambda _, __, y: y.chunk(count)[rank].clone())
    return model


def time_steps(forms: Mapping[str, Form], inputs: list[Any], device: torch.device) -> dict[str, Any]:
    """On a GPU it wants a process of its own: once a profiler has run, every launch is slower."""
    entries: dict[str, dict[str, Any]] = {name: {} for name in forms}
    calls = {name: form.steps for name, form in forms.items()}
    for name, times in timers.wall_times(timers.stopwatches(calls, [inputs], device)).items():
        entries[name]["wall_us"] = times | {
            key: times[key] / _STEPS_IN_A_ROW for key in ("median", "q1", "q3")
        }
    if device.type == "cuda":
        for name, form in forms.items():
            if not form.has_graphs:
                extra = timers.extra_bytes(functools.partial(form.step, inputs))
                entries[name]["peak_bytes"] = form.held_bytes() + tensor_bytes(inputs) + extra
    # A collective's kernel runs for as long as it waits, so across ranks only the wall time means anything.
    is_profiled = device.type == "cuda" and not ranks.under_torchrun()
    if is_profiled:
        steps = {name: form.step for name, form in forms.items()}
        for name, times in timers.profiled_times(steps, inputs).items():
            entries[name]["device_us"] = times
    method = "profiler" if is_profiled else "wall"
    return {"method": method, "contenders": entries, "ratios": results.ratios(entries)}
