"""A whole training step: a stock network, the same under torch.compile, and the same converted."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fusedbn
from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.diagnose import TRAINING, explain
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.case import UsageError, format_shape
from fusedbn._bench.timing import timers
from fusedbn._bench.timing.contenders import tensor_bytes

NETWORKS = {"resnet50": "torchvision", "efficientnet_b0": "timm"}
TRAINING_STEP = "training_step"
# A training loop does not wait for the GPU after every step.
_STEPS_IN_A_ROW = 3

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Network:
    name: str
    device: torch.device

    def __post_init__(self) -> None:
        if importlib.util.find_spec(NETWORKS[self.name]) is None:
            raise UsageError(f"--network {self.name} needs a package: pip install {NETWORKS[self.name]}")

    @property
    def shape(self) -> tuple[int, ...]:
        return (256, 3, 224, 224) if self.device.type == "cuda" else (4, 3, 64, 64)

    @property
    def dtype(self) -> torch.dtype:
        """Most CPUs emulate bfloat16 convolutions, very slowly."""
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def describe(self) -> Result:
        dtype = str(self.dtype).removeprefix("torch.")
        name = f"{self.name} {format_shape(self.shape)} {dtype} NHWC"
        return {
            "kind": "network",
            "group": self.name,
            "name": name,
            "shape": list(self.shape),
            "dtype": dtype,
        }

    def bytes_needed(self) -> int:
        return (14 if self.device.type == "cuda" else 2) << 30

    def stock(self, seed: int) -> Any:
        torch.manual_seed(seed)
        library: Any = importlib.import_module(NETWORKS[self.name])
        create = library.create_model if NETWORKS[self.name] == "timm" else library.models.get_model
        with self.device:
            return create(self.name).to(memory_format=torch.channels_last)

    def batch(self, shape: tuple[int, ...]) -> Batch:
        images = torch.randn(shape, device=self.device).contiguous(memory_format=torch.channels_last)
        return images, torch.randint(1000, shape[:1], device=self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def check_network(network: Network, options: Options) -> Result:
    """Compares a converted network with the stock one, and compiles it without a graph break."""
    result = results.new_result(network.describe())
    try:
        stock = network.stock(options.seed)
        with torch.no_grad():
            for layer in stock.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.weight.uniform_(0.5, 1.5)
                    layer.bias.uniform_(-0.5, 0.5)
        batch = network.batch((min(8, network.shape[0]), 3, 64, 64))
        exact = _observe(network, copy.deepcopy(stock).double(), batch)
        expected = _observe(network, copy.deepcopy(stock), batch)
        converted = fusedbn.convert(copy.deepcopy(stock))
        found = {
            TRAINING: _observe(network, copy.deepcopy(converted), batch),
            "float64": _observe(network, copy.deepcopy(converted).double(), batch),
        }
        # Rounding flips ReLU gates all through a deep network: only float64 gradients can be compared.
        del found[TRAINING]["gradients"]
        comparisons = []
        for stage, quantities in found.items():
            for name, value in quantities.items():
                comparisons.append(Comparison(stage, name))
                comparisons[-1].add(value, (expected if stage == TRAINING else exact)[name], exact[name])
        result["checks"] = [comparison.record() for comparison in comparisons]
        result["failures"] = explain(comparisons)
        result["status"] = results.WRONG if result["failures"] else results.CORRECT
        result["fullgraph"] = False
        torch.compiler.reset()
        _observe(network, torch.compile(converted, backend="aot_eager", fullgraph=True), batch)
        result["fullgraph"] = True
        result["notes"].append("The converted model compiles with fullgraph=True (backend aot_eager).")
    except Exception as error:
        results.record_error(result, error)
    return result


def compile_step(network: Network, options: Options) -> Callable[[Batch], None]:
    torch.compiler.reset()
    step = _training_step(network, torch.compile(network.stock(options.seed), dynamic=False))
    step(network.batch(network.shape))
    return step


def time_network(network: Network, options: Options, result: Result) -> None:
    stock = network.stock(options.seed)
    steps = {}
    if "eager" in options.peers:
        steps["eager"] = _training_step(network, copy.deepcopy(stock))
    if "compile" in options.peers:
        steps["compile"] = compile_step(network, options)
    steps["ours"] = _training_step(network, fusedbn.convert(stock))
    batch = network.batch(network.shape)

    calls = {name: functools.partial(_repeat, step) for name, step in steps.items()}
    for call in calls.values():
        call(batch)
    entries: dict[str, dict[str, Any]] = {}
    for name, times in timers.wall_times(timers.stopwatches(calls, [batch], network.device)).items():
        entries[name] = {
            "wall_us": times | {key: times[key] / _STEPS_IN_A_ROW for key in ("median", "q1", "q3")}
        }
        if network.device.type == "cuda":
            # The parameters count twice: the optimiser keeps a momentum for each.
            held = tensor_bytes([*batch, *stock.state_dict().values(), *stock.parameters()])
            entries[name]["peak_bytes"] = held + timers.extra_bytes(functools.partial(steps[name], batch))
    result["timing"][TRAINING_STEP] = {
        "method": "wall",
        "contenders": entries,
        "ratios": results.ratios(entries),
    }


def _repeat(step: Callable[[Batch], None], batch: Batch) -> None:
    for _ in range(_STEPS_IN_A_ROW):
        step(batch)


def _training_step(network: Network, model: Any) -> Callable[[Batch], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step(batch: Batch) -> None:
        with network.autocast():
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _observe(network: Network, model: Any, batch: Batch) -> dict[str, Tensor]:
    parameters = list(model.parameters())
    with network.autocast():
        logits = model(batch[0].to(parameters[0].dtype))
        loss = nn.functional.cross_entropy(logits, batch[1])
    gradients = torch.autograd.grad(loss, parameters)
    return {
        "logits": logits.detach(),
        "gradients": torch.cat([gradient.flatten() for gradient in gradients]),
        "buffers": torch.cat([buffer.flatten().to(parameters[0].dtype) for buffer in model.buffers()]),
    }
