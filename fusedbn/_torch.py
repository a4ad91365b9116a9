"""Every private PyTorch name that the project uses. A PyTorch that lacks one fails here, and says which."""

import contextlib
import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _missing(name: str) -> ImportError:
    return ImportError(
        f"fusedbn needs {name}, which torch {torch.__version__} does not have. "
        "It is tested with torch 2.10 to 2.14: install one of those, or a newer fusedbn."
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

_suggest_memory_format = private("torch._prims_common.suggest_memory_format")
functorch_is_active = private("torch._C._are_functorch_transforms_active")
# Unlike torch.compiler.disable, it does not import the compiler, which takes a second.
outside_compile = private("torch._disable_dynamo")
# An assertion on sizes that torch.compile can keep symbolic.
check_sizes = private("torch._check")

_tracing_state = private("torch._C._get_tracing_state")
_compiler = _holder_of("torch.compiler._is_exporting_flag")
_forward_ad = _holder_of("torch.autograd.forward_ad._current_level")


def suggest_memory_format(tensor: Tensor) -> torch.memory_format:
    """PyTorch's function is in Python, and slow enough to show in a small layer's time."""
    is_real = not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.layout == torch.strided
    if is_real and tensor.dim() == 4 and min(tensor.shape) > 1:
        _, channels, height, width = tensor.shape
        if tensor.stride() == (height * width * channels, 1, width * channels, channels):
            return torch.channels_last
    return _suggest_memory_format(tensor)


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


_graph_task_id = private("torch._C._current_graph_task_id")
_top_saving_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_pop_saving_hooks = private("torch._C._autograd._pop_saved_tensors_default_hooks")
_push_saving_hooks = private("torch._C._autograd._push_saved_tensors_default_hooks")


def backward_is_running() -> bool:
    return _graph_task_id() != -1


def checkpoint_regions() -> list[tuple[Any, Any]]:
    """The non-reentrant checkpoints around this call, innermost first.

    Each is an object for the region, and one for this recomputation of it, or None in its first run.
    """
    stack = []
    while (hooks := _top_saving_hooks(True)) is not None:
        stack.append(hooks)
        _pop_saving_hooks()
    for hooks in reversed(stack):
        _push_saving_hooks(*hooks)
    regions: list[tuple[Any, Any]] = []
    for pack, _ in stack:
        owner = getattr(pack, "__qualname__", "").partition(".")[0]
        if owner == "_checkpoint_hook":
            regions.append((_closure_value(pack, "frame"), None))
        elif owner == "_recomputation_hook":
            regions.append((_closure_value(pack, "target_frame_ref")(), pack))
    return regions


def _closure_value(function: Any, name: str) -> Any:
    function = inspect.unwrap(function)
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


@constant_under_compile
def activation_memory_budget() -> float:
    """The share of a forward graph's results that torch.compile may keep for backward."""
    return private("torch._functorch.config").activation_memory_budget


@constant_under_compile
def compiling_a_region() -> bool:
    """Whether torch.compile is tracing the body of an operator such as `checkpoint`."""
    translators, translator = private("torch._dynamo.symbolic_convert.InstructionTranslator"), None
    with contextlib.suppress(AttributeError):  # if Dynamo has never run in this thread
        translator = translators.current_tx()
    return translator is not None and translator.output.current_tracer.parent is not None


_Batched = tuple[Tensor | None, int | None]


def below_vmap(function: Callable[[int, list[_Batched]], Tensor | None], tensors: list[Any]) -> Tensor | None:
    """Calls `function` outside the innermost transform if that is `vmap`, and otherwise gives None.

    It gets the number of members, and each tensor with the dimension that numbers them, if it has one. It
    gives a tensor with the members in dimension 0, or None.
    """
    functorch = private("torch._C._functorch")
    transform = private("torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter")()
    if transform.key() != functorch.TransformType.Vmap:
        return None
    level = transform.level()
    pairs = [(None, None) if t is None else functorch._unwrap_batched(t, level) for t in tensors]
    with transform.lower():
        result = function(transform.batch_size(), pairs)
    return None if result is None else functorch._add_batch_dim(result, 0, level)


_TRACING_TENSORS = (
    private("torch._subclasses.fake_tensor.FakeTensor"),
    private("torch._subclasses.functional_tensor.FunctionalTensor"),
)


@constant_under_compile
def overrides_operators(kind: type[Tensor]) -> bool:
    """Whether this class of tensor, such as DTensor, has rules of its own for the operators that it knows."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and kind not in _TRACING_TENSORS


_dispatch_modes = private("torch._C._len_torch_dispatch_stack")
_is_batched_gradient = private("torch._C._functorch.is_legacy_batchedtensor")


def is_transformed(tensor: Tensor) -> bool:
    return functorch_is_active() or forward_ad_is_active() or _is_batched_gradient(tensor)


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether operations on this tensor simply run: no subclass, mode or transform sees them."""
    return type(tensor) is Tensor and not _dispatch_modes() and not is_transformed(tensor)


def watch_process_group(report: Callable[[bool], object]) -> None:
    """Reports whether the default process group exists: now, and whenever it is made or destroyed."""
    if not torch.distributed.is_available():
        return
    c10d = _holder_of("torch.distributed.distributed_c10d._update_default_pg")
    update = c10d._update_default_pg

    @functools.wraps(update)
    def update_and_report(group: Any) -> None:
        update(group)
        report(group is not None)

    c10d._update_default_pg = update_and_report
    report(torch.distributed.is_initialized())


HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Beside them, the dictionaries that hold a module's children, parameters and buffers.
CHILD_TABLE = "_modules"
PARAMETER_TABLE = "_parameters"
BUFFER_TABLE = "_buffers"


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(_hooks, f"_global{name}") for name in HOOK_TABLES]


_wrapped_call = private("torch.nn.Module._wrapped_call_impl")
_call = private("torch.nn.Module._call_impl")


def has_plain_call(kind: Any) -> bool:
    """Whether this class of module is called as PyTorch calls any: its hooks, and then `forward`."""
    return kind.__call__ is _wrapped_call and kind._call_impl is _call


def module_being_called(frame: FrameType) -> nn.Module | None:
    """The module whose `forward` this frame calls, if the frame is that of PyTorch's `Module.__call__`."""
    return frame.f_locals.get("self") if frame.f_globals is vars(_hooks) else None


# The method with which DataParallel copies a module, and the one through which a convolution's forward runs.
REPLICATE = private("torch.nn.Module._replicate_for_data_parallel").__name__
CONVOLUTION_HELPER = "_conv_forward"
private(f"torch.nn.Conv2d.{CONVOLUTION_HELPER}")

traceable_assert = private("torch._assert")

_mode_count = private("torch._C._len_torch_function_stack")
_mode_at = private("torch._C._get_function_stack_at")
_DeviceContext = private("torch.utils._device.DeviceContext")


def function_modes() -> list[Any]:
    """The active TorchFunctionModes, but for the one that only sets the default device."""
    count = _mode_count()
    return [_mode_at(i) for i in range(count) if not isinstance(_mode_at(i), _DeviceContext)] if count else []


def spin_gpu(cycles: int) -> None:
    """Keeps the current stream busy."""
    private("torch.cuda._sleep")(cycles)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` also resets other settings, and raises once `fp32_precision` is set."""
    was_enabled, enable = torch.backends.cudnn.enabled, private("torch._C._set_cudnn_enabled")
    enable(False)
    try:
        yield
    finally:
        enable(was_enabled)


def inductor_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    return private("torch._inductor.config").patch(**settings)


def wrap_inductor_autotuning(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the function with which Inductor times a kernel's configurations by `wrap(function)`."""
    autotuner = _holder_of("torch._inductor.runtime.triton_heuristics.CachingAutotuner.benchmark_all_configs")
    autotuner.benchmark_all_configs = wrap(autotuner.benchmark_all_configs)


BACKEND_REGISTRY = "torch._dynamo.backends.registry"
# The modules that define the functions which Dynamo records whole, and Python's operators.
FUNCTION_HOMES = ("torch", "torch._C._nn", "torch.nn.functional", "torch._jit_internal", "_operator")
_OpOverload = private("torch._ops.OpOverload")
_HigherOrderOperator = private("torch._ops.HigherOrderOperator")
private("torch.compiler._is_compiling_flag")


def offer_backend(registry: Any, name: str, target: str) -> None:
    """Adds an entry point. register_backend() would raise if Dynamo were loading the installed one."""
    registry._BACKENDS.setdefault(name, importlib.metadata.EntryPoint(name, target, "torch_dynamo_backends"))


def inductor_backend(mode: str | None, options: dict[str, Any]) -> Any:
    """What torch.compile calls by default. It checks the mode and the options."""
    return private("torch._TorchCompileInductorWrapper")(mode, options, None)


def shorten_fallback_notes() -> None:
    """Before torch 2.14, Inductor describes the arguments of each operator that is new to it, for a log line.

    A description holds those of the calls that led to it, so behind a chain of shortcuts it takes for ever.
    """
    for name in ("MissingOperatorWithDecomp", "MissingOperatorWithoutDecomp"):
        kind = _holder_of(f"torch._inductor.exc.{name}.operator_str")
        kind.operator_str = staticmethod(lambda target, *arguments: f"  target: {target}")


def inductor_setting(backend: Any, name: str) -> Any:
    return backend.config[name] if name in backend.config else private(f"torch._inductor.config.{name}")


def mark_cacheable(backend: Any, functions: Iterable[Callable[..., Any]], key: str) -> dict[str, Any]:
    """Settings that let AOTAutograd cache a graph which calls these functions, with `key` in its key."""
    setting = "unsafe_marked_cacheable_functions"
    keys = {f"{function.__module__}.{function.__name__}": key for function in functions}
    return {setting: inductor_setting(backend, setting) | keys}


@contextlib.contextmanager
def as_compiling() -> Iterator[None]:
    """Makes torch.compiler.is_compiling() true. In torch 2.11 it is not while a backend runs."""
    with contextlib.ExitStack() as stack:  # It is in exported files, where KernelBench refuses a try block.
        stack.callback(setattr, _compiler, "_is_compiling_flag", _compiler._is_compiling_flag)
        _compiler._is_compiling_flag = True
        yield


def with_symbolic_sizes() -> contextlib.AbstractContextManager[Any]:
    """Some operators, such as padding, take symbolic sizes only in this context. The tracers enter it too."""
    return private("torch._dispatch.python.enable_python_dispatcher")()


def is_fake(value: Any) -> bool:
    return type(value) is _TRACING_TENSORS[0]


def new_fake_mode() -> contextlib.AbstractContextManager[Any]:
    """Within it, new tensors are stand-ins that hold no memory."""
    return private("torch._subclasses.fake_tensor.FakeTensorMode")()


def needs_values(error: BaseException) -> bool:
    """Whether an operation on stand-ins has failed because its result depends on their values."""
    kinds = "DataDependentOutputException", "DynamicOutputShapeException"
    return isinstance(error, tuple(private(f"torch._subclasses.fake_tensor.{kind}") for kind in kinds))


def operator_name(target: Any) -> str | None:
    """Such as "aten::mm", if `target` is an overload of a registered operator."""
    return target._schema.name if isinstance(target, _OpOverload) else None


def is_checkpoint(target: Any) -> bool:
    """Whether a node of Dynamo's graph with this target runs a checkpointed region."""
    return isinstance(target, _HigherOrderOperator) and target.name() == "tag_activation_checkpoint"
