"""Takes a value that holds tensors to another process, through a window of memory that both can see.

Tensors of any size pass through it piece by piece, so they need no room on the host. CUDA's own sharing
would be faster, but some containers lack it, and it leaks when a process is killed.
"""

import io
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW_BYTES = 64 << 20


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Label(NamedTuple):
    """All of a value but its tensors' contents."""

    pickled: bytes
    forms: list[Form]


def open_window(path: Path, size: int) -> Tensor:
    return torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8, device="cpu")


class Outgoing:
    def __init__(self, value: object, window: Tensor) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        self.label = Label(file.getvalue(), pickler.forms)
        self._loads = _loads(pickler.contents, window)

    def write(self) -> bool:
        """Fills the window once more, unless nothing is left."""
        pairs = next(self._loads, [])
        for in_window, in_tensor in pairs:
            in_window.copy_(in_tensor)
        return bool(pairs)


class Incoming:
    def __init__(self, label: Label, window: Tensor) -> None:
        self._label = label
        self._tensors = [
            torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
            for form in label.forms
        ]
        self._loads = _loads(self._tensors, window)

    def read(self) -> None:
        for in_window, in_tensor in next(self._loads):
            in_tensor.copy_(in_window)

    def value(self) -> Any:
        for tensor, form in zip(self._tensors, self._label.forms, strict=True):
            tensor.requires_grad_(form.requires_grad)
        return _Unpickler(self._label.pickled, self._tensors).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.forms: list[Form] = []
        self.contents: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}  # a tensor that is met twice arrives as one

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return None
        if value not in self._numbers:
            self._numbers[value] = len(self.forms)
            plain = value.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
            self.contents.append(plain)
            self.forms.append(
                Form(tuple(plain.shape), plain.stride(), plain.dtype, plain.device, value.requires_grad)
            )
        return self._numbers[value]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last, gaps included, so that its strides survive."""
    span = 1 + sum(
        (length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.as_strided((span,), (1,)).view(torch.uint8)


def _loads(tensors: Sequence[Tensor], window: Tensor) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """For each filling of the window: its parts, each with the bytes of a tensor that it stands for."""
    pairs, free = [], window
    for rest in (_bytes_of(tensor) for tensor in tensors if tensor.numel() and not tensor.is_meta):
        while length := min(len(rest), len(free)):
            pairs.append((free[:length], rest[:length]))
            free, rest = free[length:], rest[length:]
            if not len(free):
                yield pairs
                pairs, free = [], window
    if pairs:
        yield pairs
