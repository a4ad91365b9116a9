"""Every private PyTorch name that the project uses. A PyTorch that lacks one fails here, and says which."""

import contextlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _missing(name: str) -> ImportError:
    return ImportError(
        f"fusedbn needs {name}, which torch {torch.__version__} does not have. "
        "It is tested with torch 2.11 to 2.14: install one of those, or a newer fusedbn."
    )


def private(name: str) -> Any:
    """The object of this dotted name. Its module is imported if need be."""
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(name)
    raise _missing(name)


def _holder_of(name: str) -> Any:
    """For a variable, whose value must be read anew each time: the module that holds it."""
    private(name)
    return private(name.rpartition(".")[0])


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    BatchNormBase = private("torch.nn.modules.batchnorm._BatchNorm")

# What PyTorch expects a subclass of its layers to override or call. Other files may spell these out.
SUBCLASS_HOOKS = ("_check_input_dim", "_load_from_state_dict")
for _hook in SUBCLASS_HOOKS:
    private(f"torch.nn.modules.batchnorm._BatchNorm.{_hook}")

suggest_memory_format = private("torch._prims_common.suggest_memory_format")
functorch_is_active = private("torch._C._are_functorch_transforms_active")
# Unlike torch.compiler.disable, it does not import the compiler, which takes a second.
outside_compile = private("torch._disable_dynamo")
# An assertion on sizes that torch.compile can keep symbolic.
check_sizes = private("torch._check")

_tracing_state = private("torch._C._get_tracing_state")
_compiler = _holder_of("torch.compiler._is_exporting_flag")
_forward_ad = _holder_of("torch.autograd.forward_ad._current_level")


def is_exporting() -> bool:
    """Whether torch.export, ONNX or torch.jit.trace is recording this call."""
    # The flag itself: in torch 2.11, is_exporting() also says yes to torch.compile.
    return _compiler._is_exporting_flag or _tracing_state() is not None


def forward_ad_is_active() -> bool:
    return _forward_ad._current_level >= 0


def constant_under_compile(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def _hook_registry() -> Any:
    """The module that holds the global hooks, once it is clear that has_hooks() can see every hook."""
    probe = nn.Module()
    for kind in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"):
        private(f"torch.nn.modules.module._global_{kind}")
        if not hasattr(probe, f"_{kind}"):
            raise _missing(f"torch.nn.Module._{kind}")
    private("torch.nn.Module._compiled_call_impl")
    return nn.modules.module


_hooks = _hook_registry()


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs a hook, or goes through `module.compile()`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
        or module._compiled_call_impl is not None
    )


def spin_gpu(cycles: int) -> None:
    """Keeps the current stream busy."""
    private("torch.cuda._sleep")(cycles)


def inductor_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    return private("torch._inductor.config").patch(**settings)


def wrap_inductor_autotuning(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the function with which Inductor times a kernel's configurations by `wrap(function)`."""
    autotuner = _holder_of("torch._inductor.runtime.triton_heuristics.CachingAutotuner.benchmark_all_configs")
    autotuner.benchmark_all_configs = wrap(autotuner.benchmark_all_configs)
