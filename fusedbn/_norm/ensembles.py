"""The layers' rule for `vmap`. Channels do not mix, so an ensemble is one layer with more channels."""

from collections.abc import Callable

from torch import Tensor

from fusedbn._norm.source import Source
from fusedbn._ops.operands import Operands, Running, operands_from, replaced, tensors_of
from fusedbn._torch import below_vmap

# A tensor, and the dimension that numbers the members if each has its own.
Batched = tuple[Tensor | None, int | None]


def as_one_layer(
    run: Callable[[Operands, Source], Tensor], operands: Operands, source: Source
) -> Tensor | None:
    """`run` on the folded tensors. None if the innermost transform is not `vmap`, or they do not fold."""

    def fold_and_run(members: int, tensors: list[Batched]) -> Tensor | None:
        *given, mean, spread, counter = tensors
        if members == 0 or all(dim is None for _, dim in tensors):
            return None
        if source.training and not all(map(_can_be_moved_when_folded, (mean, spread, counter))):
            return None
        folded = operands_from([_fold(members, *tensor) for tensor in given], *operands.activation)
        buffers = [_fold(members, *buffer) for buffer in (mean, spread, counter)]
        output = run(folded, replaced(source, running=Running._make([*buffers, source.running.momentum])))
        return output.unflatten(1, (members, -1)).transpose(0, 1)

    return below_vmap(fold_and_run, [*tensors_of(operands), *source.running[:3]])


def _can_be_moved_when_folded(buffer: Batched) -> bool:
    """Each member needs its own, and folding them must not copy."""
    tensor, dim = buffer
    return tensor is None or (dim is not None and tensor.movedim(dim, 0).is_contiguous())


def _fold(members: int, tensor: Tensor | None, dim: int | None) -> Tensor | None:
    if tensor is None:
        return None
    stacked = tensor.expand(members, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return stacked.flatten() if stacked.dim() <= 2 else stacked.transpose(0, 1).flatten(1, 2)
