"""What the layers need to know of, and ask of, torch.compile and the exporters."""

import torch
from torch import Tensor

from fusedbn.extensions.sources import NAMESPACE


def is_exporting() -> bool:
    # The flag itself: in torch 2.11, is_exporting() also says yes to torch.compile.
    return torch.compiler._is_exporting_flag or torch._C._get_tracing_state() is not None


def _define_opaque_copy() -> torch._ops.OpOverload:
    operators = getattr(torch.ops, NAMESPACE)
    if not hasattr(operators, "_opaque_copy"):  # an exported file may be run twice
        torch.library.define(f"{NAMESPACE}::_opaque_copy", "(Tensor values) -> Tensor")
        torch.library.impl(f"{NAMESPACE}::_opaque_copy", "CompositeExplicitAutograd", torch.clone)
    return operators._opaque_copy.default


_OPAQUE_COPY = _define_opaque_copy()


def kept_for_backward(constants: Tensor) -> Tensor:
    """Stops torch.compile from computing these again in backward, from buffers that have moved by then."""
    return _OPAQUE_COPY(constants) if torch.compiler.is_compiling() and not is_exporting() else constants
