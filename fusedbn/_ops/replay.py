"""Runs a function's operators without its Python, which takes a small layer longer than its kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.normalize import layer_kernels
from fusedbn._torch import is_fake, is_transformed
from fusedbn.extensions.sources import NAMESPACE

# A model whose sizes keep changing would collect recordings for ever.
MOST_RECORDINGS = 8

_is_available = lazy_extension("replay", fakes={})


def can_replay() -> bool:
    return layer_kernels() and _is_available()  # The first extension to load must link to the core.


class Replayed:
    """For a function whose calls follow from its tensors' shapes, strides and types, and do all its work.

    The first call with such tensors runs it, and csrc/ops/replay.cpp notes the operators.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function, self._tries_left = function, MOST_RECORDINGS
        self._replay = getattr(torch.classes, NAMESPACE)._Replay()
        self._run = self._replay.run

    def call(self, *inputs: Tensor) -> Sequence[Tensor]:
        if is_fake(inputs[0]) or is_transformed(inputs[0]):  # DDP runs each bucket's graph on stand-ins.
            return self._function(*inputs)
        outputs = self._run(inputs)
        if outputs is not None:
            return outputs
        self._tries_left -= 1
        if self._tries_left < 0 or not self._replay.start(inputs):
            return self._function(*inputs)
        try:
            outputs = self._function(*inputs)
        finally:
            self._replay.finish(outputs)
        return outputs
