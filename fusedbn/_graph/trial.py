"""Runs a site's call on fake tensors: to check its result, and to load the kernels that it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fusedbn._graph.nodes import difference, example, nodes_in, operator_name
from fusedbn._graph.site import Mismatch, Site
from fusedbn._ops.compiling import as_compiling
from fusedbn._ops.operands import Operands
from fusedbn._torch import with_symbolic_sizes
from fusedbn.extensions.sources import NAMESPACE
from fusedbn.extensions.toolchain import BuildError


class Trial(NamedTuple):
    operators: tuple[str, ...]
    stores_product: bool
    in_cudnn: bool


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []
        self.projects = self.convolves = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(function) or getattr(function, "stands_for", "")
        self.convolves |= not name and getattr(function, "__name__", "").startswith("conv")
        if name.startswith(f"{NAMESPACE}::"):
            self.operators.append(name)
        if name in (f"{NAMESPACE}::normalize", f"{NAMESPACE}::_conv1x1_store"):
            self.projects |= Operands(*args[0]).projection is not None
        return function(*args, **(kwargs or {}))


def try_out(call: Callable[..., Any], site: Site, to_channels_last: bool) -> Trial:
    """With `to_channels_last`, a convolution's input may yet be moved to that format."""
    output, trial = _run(call, site, _fake(site.input))
    if changed := difference(output, site.output):
        raise Mismatch(f"the fused result would have another {changed}")
    if to_channels_last and site.product is not None and output.dim() >= 4 and output.is_contiguous():
        rows = torch.channels_last if output.dim() == 4 else torch.channels_last_3d
        return _run(call, site, _fake(site.input).contiguous(memory_format=rows))[1]
    return trial


def _fake(node: fx.Node) -> Tensor:
    value = example(node)
    return value.new_empty_strided(value.shape, value.stride()).requires_grad_(value.requires_grad)


def _run(call: Callable[..., Any], site: Site, input: Tensor) -> tuple[Tensor, Trial]:
    arguments: Any = fx.map_arg(site.arguments(), _fake)
    # The graph holds no casts, but only autocast lets a product's type differ from that of a factor.
    dtype, factors = site.output.dtype, nodes_in(site.input, site.product) if site.product else []
    casts = any(example(factor).dtype != dtype for factor in factors)
    autocast = torch.autocast(input.device.type, dtype if casts else None, casts, cache_enabled=False)
    gradients = torch.set_grad_enabled(site.output.requires_grad)  # Some kernels pay only with a backward.
    try:
        with gradients, autocast, as_compiling(), with_symbolic_sizes(), _Recorder() as recorder:
            output = call(**{**arguments, "input": input})
    except BuildError:
        raise
    except (RuntimeError, ValueError) as error:  # PyTorch's own operators have accepted the same tensors
        raise Mismatch(f"the kernels refuse it: {str(error).splitlines()[0]}") from error
    operators = *recorder.operators, str(dtype), str(recorder.projects)
    return output, Trial(operators, not recorder.projects, recorder.convolves)
