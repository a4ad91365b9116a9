"""What the harness knows about a task, and one instance of it: a case."""

import contextlib
import enum
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusedbn._bench.suites.user_files import load_file, seed_everything

Shape = tuple[int, ...]
Floor = Callable[[Sequence[Tensor], Sequence[Tensor]], object]


class UsageError(Exception):
    """A request that cannot be served; the message names the cause."""


class Data(enum.Enum):
    UNIFORM = enum.auto()  # torch.rand, as KernelBench draws it
    VARIED = enum.auto()  # each channel with a mean and a spread of its own
    LARGE_MEAN = enum.auto()  # a mean that dwarfs the spread


class Task:
    """A reference model and its replacement. The defaults describe a layer over one (N, C, ...) tensor."""

    name: str
    summary = ""
    sizes: ClassVar[Mapping[str, Shape]] = {}  # the default comes first
    tiny: Shape = (8, 32, 14, 14)  # the default without a GPU
    dimensions: Sequence[int] = (4,)
    dtype = torch.float32
    channels_last = False
    live_tensors = 4  # how many tensors of the input's size a training step holds at once
    differentiable = True
    autocast = False  # whether 16-bit cases need autocast, as a matrix product does
    has_matrix_product = False
    distributed = False
    extensions: Sequence[str] = ("batch_norm",)  # that ModelNew uses; they are built ahead of any timing

    def load(self) -> Any:
        """Runs whatever file the task comes from. That must not happen between a seed and its use."""

    def init_inputs(self, case: "Case") -> list[Any]:
        """The constructor's arguments."""
        return [case.shape[1]]

    def reference(self, case: "Case") -> nn.Module:
        return importlib.import_module(f"fusedbn.reference.{self.name}").Model(*self.init_inputs(case))

    def ours(self, case: "Case") -> nn.Module:
        return importlib.import_module(f"fusedbn.models.{self.name}").ModelNew(*self.init_inputs(case))

    def eager(self, case: "Case") -> nn.Module:
        """The model timed as the eager peer."""
        return self.reference(case)

    def inputs(self, case: "Case", data: Data) -> list[Any]:
        """The arguments of `forward`, drawn anew on each call."""
        return [case.random(data)]

    def floor(self, case: "Case") -> Floor | None:
        """Elementwise kernels that move as many bytes as the step must."""

        def copy_bytes(inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> object:
            output = torch.neg(inputs[0]) if len(inputs) == 1 else torch.add(*inputs)
            if not grads:
                return output
            return torch.add(grads[0], *inputs) if len(inputs) == 1 else torch.addcmul(grads[0], *inputs)

        return copy_bytes

    def live_elements(self, case: "Case") -> int:
        return self.live_tensors * math.prod(case.shape)

    def values_per_channel(self, shape: Shape) -> int:
        return math.prod(shape) // shape[1]


@dataclass(frozen=True)
class Case:
    task: Task
    group: str  # the task or grid that it is reported under
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    channels_last: bool = False
    training: bool = True  # the mode that is timed; both are checked
    gradients: bool = True
    compile_peer: bool = True
    origin: str = ""
    candidate: Path | None = None

    @property
    def differentiable(self) -> bool:
        return self.gradients and self.task.differentiable

    def reference(self) -> nn.Module:
        return self.task.reference(self)

    def load_candidate(self) -> Any:
        return self.candidate and load_file(self.candidate, "ModelNew").ModelNew

    def ours(self) -> nn.Module:
        if self.candidate is None:
            return self.task.ours(self)
        return self.load_candidate()(*self.task.init_inputs(self))

    def build(self, make: Callable[[], nn.Module], seed: int) -> nn.Module:
        """A model on the device. Parameters stay float32 for 16-bit input, as under autocast."""
        self.task.load()
        seed_everything(seed)
        with self.device, torch.enable_grad():  # which also undoes a constructor's set_grad_enabled
            model = make()
        return model.to(self.device, self.parameter_dtype)

    @property
    def parameter_dtype(self) -> torch.dtype:
        # KernelBench casts the whole model of a problem file, which is the one kind of case without a shape.
        return torch.promote_types(self.dtype, torch.float32) if self.shape else self.dtype

    def inputs(self, data: Data) -> list[Any]:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # whatever a problem file sets meanwhile
            return self.task.inputs(self, data)

    def run(self, model: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
        """Calls the model and returns its outputs as a list."""
        context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.task.autocast and self.dtype.itemsize == 2:
            context = torch.autocast(self.device.type, self.dtype, cache_enabled=False)
        with context:
            return tensors_of(model(*inputs))

    def random(self, data: Data) -> Tensor:
        """A tensor of the case's shape, dtype and layout, drawn on the device."""
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if self.channels_last else {}
        layout = formats.get(len(self.shape), torch.contiguous_format)
        x = torch.empty(self.shape, dtype=self.dtype, device=self.device, memory_format=layout)
        if data is Data.UNIFORM:
            return x.uniform_()
        if data is Data.LARGE_MEAN:
            return x.normal_(min(1e4, 1 / torch.finfo(self.dtype).eps))
        mean, spread = x.new_empty(2, self.shape[1], *[1] * (x.dim() - 2))
        return x.normal_().mul_(spread.uniform_(0.5, 2)).add_(mean.normal_())

    def bytes_needed(self) -> int:
        """The check holds a training step three times: in float64, for the reference and for ours."""
        copies = 3 if self.candidate else 2  # what crosses to a candidate's process is on both sides
        return self.task.live_elements(self) * (8 + copies * self.dtype.itemsize)

    def describe(self) -> dict[str, Any]:
        layout = "channels_last" if self.channels_last else "contiguous"
        dtype = str(self.dtype).removeprefix("torch.")
        words = [
            self.task.name if self.task.name != self.group else "",
            format_shape(self.shape),
            dtype,
            "NHWC" if self.channels_last else "",
            f"({self.origin})" if self.origin else "",
        ]
        return {
            "kind": "case",
            "group": self.group,
            "name": " ".join(filter(None, words)),
            "task": self.task.name,
            "shape": list(self.shape),
            "dtype": dtype,
            "layout": layout,
            "training": self.training,
            "candidate": self.candidate.name if self.candidate else None,
        }


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def tensors_of(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_of(item)]
    return []
