"""The parts of a step that are the same for every model in a check."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._bench.suites.case import is_float


def widened(inputs: Sequence[Any]) -> list[Any]:
    return [value.detach().to(torch.float64, copy=True) if is_float(value) else value for value in inputs]


def assign(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    # Through .data, so that neither address nor version tells a cache that anything has changed.
    state = model.state_dict()
    for name, value in values.items():
        state[name].data.copy_(value)


def copies_of(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: state[name].clone() for name in names}


def leaves_of(model: nn.Module, inputs: Sequence[Any], parameters: Iterable[str]) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    of_inputs = {f"input {index}": value for index, value in enumerate(inputs) if is_float(value)}
    return of_inputs | {name: state[name] for name in parameters}


def gradients_of(outputs: list[Tensor], leaves: dict[str, Tensor], grads: list[Tensor]) -> dict[str, Tensor]:
    names = [name for name, leaf in leaves.items() if leaf.requires_grad]
    found = torch.autograd.grad(outputs, [leaves[name] for name in names], grads, allow_unused=True)
    return {name: grad for name, grad in zip(names, found, strict=True) if grad is not None}


@contextlib.contextmanager
def cudnn_without(setting: str) -> Iterator[None]:
    """`torch.backends.cudnn.flags` also resets other settings, and raises once `fp32_precision` is set."""
    before = getattr(torch.backends.cudnn, setting)
    setattr(torch.backends.cudnn, setting, False)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, setting, before)


def without_cudnn() -> contextlib.AbstractContextManager[None]:
    return cudnn_without("enabled")


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Where TF32 is allowed, cuDNN takes it for some formats and sizes only, so two right models differ."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        for kind in (cudnn.conv, cudnn.rnn):
            stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            kind.fp32_precision = "ieee"
        yield
