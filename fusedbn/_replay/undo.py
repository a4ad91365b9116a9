"""Takes back a replay, so that one can start before its model is checked. The GPU would wait for that."""

import torch
from torch import Tensor

_MOST_BYTES = 4 << 20  # Copying more would take the GPU longer than the check takes the host.


class Undo:
    """For a forward that changes nothing but these tensors and the GPU's random numbers."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        is_small = sum(tensor.nbytes for tensor in tensors) <= _MOST_BYTES
        self.is_possible = is_small and all(map(Tensor.is_contiguous, tensors))
        flat = [tensor.data.flatten() for tensor in tensors if self.is_possible]
        types = dict.fromkeys(tensor.dtype for tensor in flat)
        self._groups = [[tensor for tensor in flat if tensor.dtype == dtype] for dtype in types]
        self._generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None

    def record(self) -> None:
        """The first step of the graph."""
        self._copies = [torch.cat(group) for group in self._groups]

    def prepare(self) -> None:
        """Before each replay."""
        self._offset = self._generator.get_offset() if self._generator else 0

    def run(self) -> None:
        for group, copy in zip(self._groups, self._copies, strict=True):
            for tensor, values in zip(group, copy.split([t.numel() for t in group]), strict=True):
                tensor.copy_(values)
        if self._generator:
            self._generator.set_offset(self._offset)
            # The tensors may be freed next, and their memory go to another stream.
            torch.cuda.synchronize(self._generator.device)
