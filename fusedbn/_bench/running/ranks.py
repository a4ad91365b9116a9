"""Process groups for the task that spans ranks, and the wrapper that lets the ordinary check judge it."""

import copy
import datetime
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

LOCAL_RANKS = 2


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else LOCAL_RANKS


def ranks_per_device(device: torch.device) -> int:
    local = int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
    return -(-local // torch.cuda.device_count()) if device.type == "cuda" else local


def device_of(device: torch.device, local_rank: int) -> torch.device:
    if device.type != "cuda":
        return device
    return torch.device("cuda", ((device.index or 0) + local_rank) % torch.cuda.device_count())


def join(device: torch.device, rank: int, seconds: float, store: str | None = None) -> None:
    """Joins torchrun's ranks, or local ones that meet in the file `store`."""
    if store:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if ranks_per_device(device) > 1:
            # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"fusedbn-rank-{rank}"
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    _init_group(device, rank, seconds, init_method=f"file://{store}" if store else "env://")


def from_first_rank(text: str) -> str:
    texts = [text]
    dist.broadcast_object_list(texts)
    return texts[0]


def join_candidates(device: torch.device, rank: int, seconds: float, place: str) -> None:
    """Joins the other ranks' candidates in a group of their own. `place` is a path that none has used."""
    store: dist.Store
    if under_torchrun():  # the ranks may be on several machines
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.PrefixStore(place, dist.TCPStore(address, port, is_master=False))
    else:
        store = dist.FileStore(place, world_size())
    _init_group(device, rank, seconds, store=store)


def _init_group(device: torch.device, rank: int, seconds: float, **meeting: Any) -> None:
    backend, timeout = "nccl" if device.type == "cuda" else "gloo", datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, rank=rank, world_size=world_size(), timeout=timeout, **meeting)


def why_untimed(device: torch.device) -> str | None:
    count = dist.get_world_size()
    if device.type != "cuda":
        return f"{count} gloo ranks on the CPU prove correctness only: nothing was timed."
    if ranks_per_device(device) > 1:
        return f"{count} NCCL ranks that share a GPU prove correctness only: nothing was timed."
    return None


def even_share(batch: int) -> int:
    return max(1, batch // dist.get_world_size())


def all_failures(failures: list[str]) -> list[str]:
    """The failures of the first rank that has any."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, failures)
    return next(
        ([f"rank {rank}: {text}" for text in found] for rank, found in enumerate(gathered) if found), []
    )


def shard(make: Callable[[], nn.Module]) -> nn.Module:
    """Makes the model look like one that works on the pooled batch, while it sees only this rank's rows.

    The shares are uneven on purpose. Outputs and gradients are summed over the ranks.
    """
    model = make()
    local = copy.copy(model)  # shares its layers

    def forward(*inputs: Tensor) -> Tensor:
        rank, count, batch = dist.get_rank(), dist.get_world_size(), len(inputs[0])
        rows = slice(*(batch * r * (r + 1) // (count * (count + 1)) for r in (rank, rank + 1)))
        parameters = dict(model.named_parameters())
        shares = _Share.apply(rows, len(inputs), *inputs, *parameters.values())
        local.training = model.training
        ours = dict(zip(parameters, shares[len(inputs) :], strict=True))
        return _Pool.apply(torch.func.functional_call(local, ours, shares[: len(inputs)]), rows, batch)

    model.forward = forward
    return model


class _Share(torch.autograd.Function):
    """This rank's rows of the inputs, then the parameters.

    One node sums all their gradients: separate ones would run in another order on a rank with no rows.
    """

    @staticmethod
    def forward(ctx: Any, rows: slice, inputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rows, ctx.inputs, ctx.batch = rows, inputs, len(tensors[0])
        return tuple(tensor[rows] if index < inputs else tensor[...] for index, tensor in enumerate(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_inputs = [_pooled(grad, ctx.rows, ctx.batch) for grad in grads[: ctx.inputs]]
        return None, None, *of_inputs, *map(_summed, grads[ctx.inputs :])


class Gather(torch.autograd.Function):
    """The rows of all ranks, which have equally many. Each rank goes on to a loss of its own."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        ctx.rows = slice(dist.get_rank() * len(local), (dist.get_rank() + 1) * len(local))
        pooled = local.new_empty(dist.get_world_size() * len(local), *local.shape[1:])
        dist.all_gather_into_tensor(pooled, local.contiguous())
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _summed(grad.contiguous())[ctx.rows]


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, rows: slice, batch: int) -> Tensor:
        ctx.rows = rows
        return _pooled(local, rows, batch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.rows], None, None


def _pooled(local: Tensor, rows: slice, batch: int) -> Tensor:
    pooled = local.new_zeros(batch, *local.shape[1:])
    pooled[rows] = local
    dist.all_reduce(pooled)
    return pooled


def _summed(grad: Tensor) -> Tensor:
    total = grad.clone()
    dist.all_reduce(total)
    return total
