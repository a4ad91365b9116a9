"""Decides for each call of a forward whether a CUDA graph serves it."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusedbn import _torch
from fusedbn._assumptions import GRAPHS
from fusedbn._replay.recording import Recording, outputs_in, tensors_in
from fusedbn._replay.state import State

_Forward = TypeVar("_Forward", bound=Callable[..., Any])
_Free = dict[int, Recording]  # the recordings of one kind of call that no backward needs, by their ids

# Each kind of call keeps the memory of a forward, or with gradients of two.
_MOST_KINDS = 4
# A replay copies its inputs and outputs. Up to here, that takes a GPU less than launching the layers does.
_COPIED_BYTES_FOR_A_LAYER = 4 << 20
_SETTINGS = (type(None), bool, int, float, str)


def cuda_graph(forward: _Forward) -> _Forward:
    """Decorates a written forward. A call that repeats the one before it is recorded, and later replayed."""

    @functools.wraps(forward)
    def replaying(model: nn.Module, *inputs: Any, **keywords: Any) -> Any:
        if keywords or torch.compiler.is_compiling() or not inputs or type(inputs[0]) is not Tensor:
            return forward(model, *inputs, **keywords)
        graphs = vars(model).get(GRAPHS)
        if graphs is None or graphs.owner != id(model):  # A shallow copy has its original's attributes.
            graphs = vars(model)[GRAPHS] = Graphs(id(model))
        if inputs[0].numel() >= graphs.too_many or (kind := _kind_of(inputs)) is None:
            return forward(model, *inputs)
        return graphs.call(functools.partial(forward, model), model, inputs, kind)

    return replaying  # type: ignore[return-value]


def free_stream(device: torch.device) -> Hashable | None:
    """The current stream, unless it is no GPU's or is being recorded already."""
    is_free = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return torch.cuda.current_stream(device) if is_free else None


def _kind_of(inputs: Sequence[Any]) -> Hashable | None:
    """What decides the kernels, apart from the model. None where something must see each operation."""
    tensors = tensors_in(inputs)
    if (
        not all(_torch.is_plain_eager(x) and x.layout == torch.strided and not x.is_nested for x in tensors)
        or not all(isinstance(x, Tensor) or type(x) in _SETTINGS for x in inputs)
        or (stream := free_stream(tensors[0].device)) is None
        or torch.is_autocast_enabled(tensors[0].device.type)  # Its cache of weights would outlive a graph.
        or torch.is_anomaly_enabled()
        or _torch.function_modes()
        or _torch.has_saving_hooks()
        or _torch.is_exporting()
    ):
        return None
    forms = [
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else repr(x)
        for x in inputs
    ]
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    return (
        *forms,
        stream,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
    )


class _Mode:
    """The recordings of a model in training or in eval mode, which last until its state changes."""

    def __init__(self, model: nn.Module) -> None:
        self.state = State(model)
        self.layers = sum(next(layer.children(), None) is None for layer in model.modules())
        self.recordings: dict[Hashable, _Free] = {}
        self.ready_for: Hashable = None  # the last ordinary call's kind, if a graph suits it
        self.is_outdated = False

    def start_if_it_holds(self, model: nn.Module, inputs: Sequence[Any], kind: Hashable) -> Recording | None:
        """Checks the model, and gives the recording that now runs. If it can, it does both at once."""
        recording = self._take(kind)
        if recording is not None and recording.may_start_unchecked and self.state.has_its_memory():
            recording.start(inputs)
            self.is_outdated = not self.state.holds(model)
            if self.is_outdated:
                recording.undo.run()
        else:
            self.is_outdated = not self.state.holds(model)
            if recording is not None and not self.is_outdated:
                recording.start(inputs)
        return None if self.is_outdated else recording

    def _take(self, kind: Hashable) -> Recording | None:
        """One that no backward needs, unless a hook must see the call."""
        with contextlib.suppress(KeyError):  # Asking first would race with another thread.
            return None if self.state.has_hooks() else self.recordings[kind].popitem()[1]
        return None

    def suits(self, copied: Sequence[Any]) -> bool:
        return (
            len(self.recordings) < _MOST_KINDS
            and self.state.devices is not None
            and all(type(tensor) is Tensor and tensor.layout == torch.strided for tensor in copied)
            and len({tensor.device for tensor in copied} | self.state.devices) == 1
            and all(t.numel() and torch.empty_like(t, device="meta").stride() == t.stride() for t in copied)
        )


class _Lease:
    """While it lives, no other call takes the recording."""

    def __init__(self, free: _Free, recording: Recording) -> None:
        self._free, self._recording = free, recording

    def __del__(self) -> None:
        self._free[id(self._recording)] = self._recording


class Graphs:
    def __init__(self, owner: int = 0) -> None:
        self.owner, self.replays = owner, 0
        self._modes: dict[tuple[bool, bool], _Mode] = {}
        # From so many elements in its first input on, no call is even looked at, which would delay the GPU.
        self.too_many: float = math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model records its own.

    def call(
        self, forward: Callable[..., Any], model: nn.Module, inputs: Sequence[Any], kind: Hashable
    ) -> Any:
        key = model.training, torch.is_inference_mode_enabled()
        mode = self._modes.get(key)
        recording = None if mode is None else mode.start_if_it_holds(model, inputs, kind)
        if mode is None or mode.is_outdated:
            mode = self._modes[key] = _Mode(model)
        if kind == mode.ready_for and not mode.state.has_hooks():
            mode.ready_for = None
            mode.recordings[kind] = self._record(forward, mode.state, inputs)
            recording = mode.start_if_it_holds(model, inputs, kind)
        if recording is not None:
            self.replays += 1
            return recording.results(inputs, _Lease(mode.recordings[kind], recording))
        if mode.state.has_hooks():
            return forward(*inputs)
        # This also builds the kernels and lets cuDNN choose its own, which neither can while it is recorded.
        result = forward(*inputs)
        copied = [*tensors_in(inputs), *outputs_in(result)]
        mode.ready_for = kind if kind not in mode.recordings and mode.suits(copied) else None
        if (
            mode.ready_for
            and sum(tensor.nbytes for tensor in copied) > mode.layers * _COPIED_BYTES_FOR_A_LAYER
        ):
            mode.ready_for, self.too_many = None, inputs[0].numel()
        return result

    def _record(self, forward: Callable[..., Any], state: State, inputs: Sequence[Any]) -> _Free:
        needs_gradient = torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            stack.push(self._give_up)
            with torch.inference_mode(False), torch.set_grad_enabled(needs_gradient):
                found = [Recording(forward, state, inputs)]
                # A loop holds one call's result while it makes the next, and a backward could follow either.
                found += [Recording(forward, state, inputs)] if found[0].has_backward else []
            return {id(recording): recording for recording in found}
        return {}

    def _give_up(self, _: Any, error: BaseException | None, __: Any) -> bool:
        if isinstance(error, Exception):
            self.too_many, self._modes = 0, {}
            message = f"fusedbn: this forward cannot be replayed, so it runs without a CUDA graph: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return isinstance(error, Exception)


def replays_of(model: nn.Module) -> int:
    graphs = vars(model).get(GRAPHS)
    return 0 if graphs is None else graphs.replays
