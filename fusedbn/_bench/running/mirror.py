"""A process group in which one process stands for several ranks, all with the same data.

So one GPU can run a synchronised step. Unlike PyTorch's `fake` group, it gives the right sums.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

RANKS = 8
_NAME = "fusedbn_mirror"


class _Done(dist.Work):
    def wait(self, *_: Any, **__: Any) -> bool:
        return True


class _Mirror(dist.ProcessGroup):
    """PyTorch finds these methods by name, and its releases differ in the names."""

    def __init__(self, _store: Any, rank: int, size: int, _timeout: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self.done = _Done()  # It must outlive each call: PyTorch keeps only the half that is in C++.

    def allreduce(self, tensors: list[Tensor], *_: Any, **__: Any) -> Any:  # type: ignore[override]
        for tensor in tensors:
            tensor.detach().mul_(RANKS)
        return self.done

    def all_gather_single(self, output: Tensor, input: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        output.detach().view(RANKS, -1).copy_(input.detach().reshape(1, -1))
        return self.done

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        for output, input in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, input)
        return self.done

    def broadcast(self, *_: Any, **__: Any) -> Any:
        return self.done

    allreduce_coalesced = allreduce  # type: ignore[assignment]
    _allgather_base = all_gather_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]

    def getBackendName(self) -> str:
        return _NAME

    def setGroupName(self, name: str) -> None:
        self.given_name = name

    def getGroupName(self) -> str:
        return self.given_name


@contextlib.contextmanager
def joined() -> Iterator[None]:
    if _NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(_NAME, _Mirror, devices=["cpu", "cuda"])
    dist.init_process_group(_NAME, store=dist.HashStore(), rank=0, world_size=RANKS)
    try:
        yield
    finally:
        dist.destroy_process_group()
