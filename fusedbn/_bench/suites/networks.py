"""A whole training step: the networks, and the check that comes before their timing."""

import copy
import importlib.util
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fusedbn
from fusedbn._bench.checking.compare import Comparison
from fusedbn._bench.checking.diagnose import TRAINING, explain
from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.results import Result
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.case import UsageError, format_shape


class Recipe(NamedTuple):
    library: str
    batch: int
    channels_last: bool = True


NETWORKS = {
    "resnet50": Recipe("torchvision", 256),
    "efficientnet_b0": Recipe("timm", 128),
    "mobilenet_v2": Recipe("torchvision", 128),
    "resnet18": Recipe("torchvision", 32, channels_last=False),
}

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Network:
    name: str
    device: torch.device

    def __post_init__(self) -> None:
        if importlib.util.find_spec(self.recipe.library) is None:
            raise UsageError(f"--network {self.name} needs a package: pip install {self.recipe.library}")

    @property
    def recipe(self) -> Recipe:
        return NETWORKS[self.name]

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.recipe.channels_last else torch.contiguous_format

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.recipe.batch, 3, 224, 224) if self.device.type == "cuda" else (4, 3, 64, 64)

    @property
    def dtype(self) -> torch.dtype:
        """Most CPUs emulate bfloat16 convolutions, very slowly."""
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def describe(self) -> Result:
        dtype = str(self.dtype).removeprefix("torch.")
        name = f"{self.name} {format_shape(self.shape)} {dtype}" + " NHWC" * self.recipe.channels_last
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
        library: Any = importlib.import_module(self.recipe.library)
        create = library.create_model if self.recipe.library == "timm" else library.models.get_model
        with self.device:
            return create(self.name).to(memory_format=self.memory_format)

    def batch(self, shape: tuple[int, ...]) -> Batch:
        images = torch.randn(shape, device=self.device).contiguous(memory_format=self.memory_format)
        return images, torch.randint(1000, shape[:1], device=self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def _without_inductor(model: nn.Module) -> Any:
    return torch.compile(model, backend="fusedbn", dynamic=False, options={"inductor": False})


def check_network(network: Network, options: Options) -> Result:
    """Compares `convert` and the backend with the stock network, and looks for graph breaks."""
    result = results.new_result(network.describe())
    try:
        stock = network.stock(options.seed)
        with torch.no_grad():
            for layer in stock.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.weight.uniform_(0.5, 1.5)
                    layer.bias.uniform_(-0.5, 0.5)
                if isinstance(layer, nn.Dropout):  # its mask depends on the type
                    layer.p = 0.0
        batch = network.batch((min(8, network.shape[0]), 3, 64, 64))
        exact = _observe(network, copy.deepcopy(stock).double(), batch)
        expected = _observe(network, copy.deepcopy(stock), batch)
        comparisons = []
        torch.compiler.reset()
        for label, transform in {"": fusedbn.convert, "backend, ": _without_inductor}.items():
            rounded = _observe(network, transform(copy.deepcopy(stock)), batch)
            # Rounding flips ReLU gates all through a deep network: only float64 gradients can be compared.
            del rounded["gradients"]
            wide = _observe(network, transform(copy.deepcopy(stock).double()), batch)
            for stage, quantities, reference in ((TRAINING, rounded, expected), ("float64", wide, exact)):
                for name, value in quantities.items():
                    comparisons.append(Comparison(label + stage, name))
                    comparisons[-1].add(value, reference[name], exact[name])
        result["checks"] = [comparison.record() for comparison in comparisons]
        result["failures"] = explain(comparisons)
        result["status"] = results.WRONG if result["failures"] else results.CORRECT
        result["fullgraph"] = False
        torch.compiler.reset()
        _observe(network, torch.compile(fusedbn.convert(stock), backend="aot_eager", fullgraph=True), batch)
        result["fullgraph"] = True
        result["notes"].append("The converted model compiles with fullgraph=True (backend aot_eager).")
    except Exception as error:
        results.record_error(result, error)
    return result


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
