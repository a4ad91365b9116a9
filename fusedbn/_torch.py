"""Every private PyTorch name that the project uses, and what happens in a PyTorch that lacks it.

A missing name never fails the import. The function that needs it gives the answer that is safe whatever the
truth is, and warns once of what that costs. A feature that has no safe answer raises when it is used.
"""

import collections
import contextlib
import functools
import importlib.metadata
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module_home
from torch.overrides import TorchFunctionMode, has_torch_function

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CURE = "It is tested with torch 2.10 to 2.16: install one of those, or a newer fusedbn."
_ABSENT: Any = object()
_warned_of: set[str] = set()


def constant_under_compile(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _find(name: str, otherwise: Any = _ABSENT) -> Any:
    """The object of this dotted name. Its module is imported if need be. `Class().name` asks an instance."""
    dotted, _, attribute = name.partition("().")
    with contextlib.suppress(ImportError, AttributeError):
        found = pkgutil.resolve_name(dotted)
        return getattr(found(), attribute) if attribute else found
    return otherwise


def _first_missing(*names: str) -> str | None:
    return next((name for name in names if _find(name) is _ABSENT), None)


@constant_under_compile
def _warn_of(name: str, loss: str) -> bool:
    if name not in _warned_of:
        _warned_of.add(name)
        message = f"torch {torch.__version__} does not have {name}, so {loss}. {_CURE}"
        warnings.warn(f"fusedbn: {message}", RuntimeWarning, stacklevel=2)
    return True


def _lacks(*names: str, loss: str) -> bool:
    """For the names of modules that are slow to import, which are looked for only when they are needed."""
    missing = _first_missing(*names)
    return missing is not None and _warn_of(missing, loss)


def _needs(*names: str, loss: str, otherwise: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Decorates a function that uses these names. If one is missing, `otherwise` answers in its place."""
    missing = _first_missing(*names)

    def substitute(*arguments: Any) -> Any:
        _warn_of(missing or "", loss)
        return otherwise(*arguments)

    return lambda function: function if missing is None else substitute  # type: ignore[return-value]


def _bound(name: str, loss: str, otherwise: Callable[..., Any]) -> Any:
    """The private function itself, where a call through one of ours would show in a small layer's time."""
    return _needs(name, loss=loss, otherwise=otherwise)(_find(name))


def private(name: str) -> Any:
    """For a feature that cannot do without the name."""
    if (found := _find(name)) is _ABSENT:
        raise RuntimeError(f"fusedbn needs {name} for this, and torch {torch.__version__} lacks it. {_CURE}")
    return found


# ---- Layers and modules ----

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
else:
    BatchNormBase = next(base for base in nn.BatchNorm1d.__mro__ if issubclass(nn.SyncBatchNorm, base))

# What PyTorch expects a subclass of its layers to override or call. Other files may spell these out.
SUBCLASS_HOOKS = ("_check_input_dim", "_load_from_state_dict")


@_needs(
    "torch.nn.BatchNorm1d._check_input_dim",
    "torch.nn.BatchNorm2d._check_input_dim",
    "torch.nn.BatchNorm3d._check_input_dim",
    loss="the layers take input with any number of dimensions",
    otherwise=lambda layer, input: None,
)
def check_input_dim(layer: Any, input: Tensor) -> None:
    layer._check_input_dim(input)


HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Beside them, the dictionaries that hold a module's children, parameters and buffers.
CHILD_TABLE = "_modules"
PARAMETER_TABLE = "_parameters"
BUFFER_TABLE = "_buffers"
_OWN_HOOKS = tuple(f"torch.nn.Module().{table}" for table in HOOK_TABLES)
_GLOBAL_HOOKS = tuple(f"torch.nn.modules.module._global{table}" for table in HOOK_TABLES)
_CONVERTS_LESS = "convert() fuses nothing with its layers"


@_needs(
    *_OWN_HOOKS,
    *_GLOBAL_HOOKS,
    "torch.nn.Module._compiled_call_impl",
    loss=_CONVERTS_LESS,
    otherwise=lambda module: True,
)
def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module runs a hook, or goes through `module.compile()`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module_home._global_forward_hooks
        or _module_home._global_forward_pre_hooks
        or _module_home._global_backward_hooks
        or _module_home._global_backward_pre_hooks
        or module._compiled_call_impl is not None
    )


def require_module_tables() -> None:
    """For code that reads a module's hooks and children from its `__dict__`."""
    for name in (*_OWN_HOOKS, f"torch.nn.Module().{CHILD_TABLE}"):
        private(name)


def global_hook_tables() -> list[dict[int, Any]]:
    return list(map(private, _GLOBAL_HOOKS))


_CALL_NAMES = "torch.nn.Module._wrapped_call_impl", "torch.nn.Module._call_impl"
_wrapped_call, _call = map(_find, _CALL_NAMES)


@_needs(*_CALL_NAMES, loss=_CONVERTS_LESS, otherwise=lambda kind: False)
def has_plain_call(kind: Any) -> bool:
    """Whether this class of module is called as PyTorch calls any: its hooks, and then `forward`."""
    return kind.__call__ is _wrapped_call and kind._call_impl is _call


def module_being_called(frame: FrameType) -> nn.Module | None:
    """The module whose `forward` this frame calls, if the frame is that of PyTorch's `Module.__call__`."""
    return frame.f_locals.get("self") if frame.f_globals is vars(_module_home) else None


# These are only recognised or overridden, so nothing is lost where PyTorch has none.
REPLICATE = "_replicate_for_data_parallel"  # the method with which DataParallel copies a module
CONVOLUTION_HELPERS = ("_conv_forward",) * (_first_missing("torch.nn.Conv2d._conv_forward") is None)
traceable_assert = _find("torch._assert")
# TorchScript's names are public, but PyTorch is removing them: torch 2.16 has no `script` or `trace`.
ScriptModule = _find("torch.jit.ScriptModule", ())
is_jit_scripting = _find("torch.jit.is_scripting", lambda: False)
is_jit_tracing = _find("torch.jit.is_tracing", lambda: False)


# ---- Tensors, transforms and modes ----


def _format_by_strides(tensor: Tensor) -> torch.memory_format:
    """PyTorch's rule also settles the cases in which a size is 1."""
    if tensor.dim() not in (4, 5) or tensor.layout != torch.strided or tensor.stride(1) >= tensor.stride(-1):
        return torch.contiguous_format
    return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


_suggest_memory_format = _bound(
    "torch._prims_common.suggest_memory_format",
    "a result may have another memory format than PyTorch's where a size is 1",
    _format_by_strides,
)


def suggest_memory_format(tensor: Tensor) -> torch.memory_format:
    """PyTorch's function is in Python, and slow enough to show in a small layer's time."""
    is_real = not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.layout == torch.strided
    if is_real and tensor.dim() == 4 and min(tensor.shape) > 1:
        _, channels, height, width = tensor.shape
        if tensor.stride() == (height * width * channels, 1, width * channels, channels):
            return torch.channels_last
    return _suggest_memory_format(tensor)


class _WithoutRules(torch.autograd.Function):
    """Every transform of torch.func refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


@constant_under_compile
def _functorch_refuses_a_function() -> bool:
    with contextlib.suppress(Exception):
        _WithoutRules.apply()
        return False
    return True


@constant_under_compile
def _first_dual_level_is_taken() -> bool:
    with contextlib.suppress(Exception), forward_ad.dual_level() as level:
        return level > 0
    return True


_SLOWER_CALLS = "each call takes a few microseconds longer"
functorch_is_active = _bound(
    "torch._C._are_functorch_transforms_active", _SLOWER_CALLS, _functorch_refuses_a_function
)


@_needs("torch.autograd.forward_ad._current_level", loss=_SLOWER_CALLS, otherwise=_first_dual_level_is_taken)
def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


_is_batched_gradient = _bound(
    "torch._C._functorch.is_legacy_batchedtensor",
    "CPU tensors, and the backward of pools and gates, take the portable path",
    lambda tensor: True,
)
_dispatch_modes = _bound("torch._C._len_torch_dispatch_stack", "CPU tensors take a slower path", lambda: 1)


def is_transformed(tensor: Tensor) -> bool:
    return functorch_is_active() or forward_ad_is_active() or _is_batched_gradient(tensor)


def _copy_one_by_one(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = _bound("torch._foreach_copy_", "each weight is cast in its own launch", _copy_one_by_one)


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether operations on this tensor simply run: no subclass, mode or transform sees them."""
    return type(tensor) is Tensor and not _dispatch_modes() and not is_transformed(tensor)


_Batched = tuple[Tensor | None, int | None]
_VMAP_NAMES = (
    "torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter",
    "torch._C._functorch.TransformType.Vmap",
    "torch._C._functorch._unwrap_batched",
    "torch._C._functorch._add_batch_dim",
)


@_needs(*_VMAP_NAMES, loss="vmap takes the portable path", otherwise=lambda function, tensors: None)
def below_vmap(function: Callable[[int, list[_Batched]], Tensor | None], tensors: list[Any]) -> Tensor | None:
    """Calls `function` outside the innermost transform if that is `vmap`, and otherwise gives None.

    It gets the number of members, and each tensor with the dimension that numbers them, if it has one. It
    gives a tensor with the members in dimension 0, or None.
    """
    innermost_transform, vmap, unwrap, wrap = map(private, _VMAP_NAMES)
    transform = innermost_transform()
    if transform.key() != vmap:
        return None
    level = transform.level()
    pairs = [(None, None) if t is None else unwrap(t, level) for t in tensors]
    with transform.lower():
        result = function(transform.batch_size(), pairs)
    return None if result is None else wrap(result, 0, level)


_TRACING_NAMES = (
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
)
_TRACING_TENSORS = tuple(map(_find, _TRACING_NAMES))
_COMPILES_UNFUSED = "the backend fuses nothing"


@constant_under_compile
def overrides_operators(kind: type[Tensor]) -> bool:
    """Whether this class of tensor, such as DTensor, has rules of its own for the operators that it knows."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and kind not in _TRACING_TENSORS


@_needs(*_TRACING_NAMES, loss=_COMPILES_UNFUSED, otherwise=lambda value: False)
def is_fake(value: Any) -> bool:
    return type(value) is _TRACING_TENSORS[0]


def new_fake_mode() -> contextlib.AbstractContextManager[Any]:
    """Within it, new tensors are fake, and hold no memory."""
    return private("torch._subclasses.fake_tensor.FakeTensorMode")()


def needs_values(error: BaseException) -> bool:
    """Whether an operation on fake tensors has failed because its result depends on their values."""
    names = (
        "torch._subclasses.fake_tensor.DataDependentOutputException",
        "torch._subclasses.fake_tensor.DynamicOutputShapeException",
    )
    return isinstance(error, tuple(_find(name, ()) for name in names))


_MODE_NAMES = (
    "torch._C._len_torch_function_stack",
    "torch._C._get_function_stack_at",
    "torch.utils._device.DeviceContext",
)
_mode_count, _mode_at, _DeviceContext = map(_find, _MODE_NAMES)


def any_function_mode() -> bool:
    """Whether a TorchFunctionMode is active, the one that sets the default device included."""
    return has_torch_function((None,))


@_needs(
    *_MODE_NAMES,
    loss="a converted model leaves the kernels while a default device is set",
    otherwise=lambda: [TorchFunctionMode()] if any_function_mode() else [],
)
def function_modes() -> list[Any]:
    """The active TorchFunctionModes, but for the one that only sets the default device."""
    count = _mode_count()
    return [_mode_at(i) for i in range(count) if not isinstance(_mode_at(i), _DeviceContext)] if count else []


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    pop = private("torch._C._pop_torch_function_stack")
    push = private("torch._C._push_on_torch_function_stack")
    with contextlib.ExitStack() as stack:
        while any_function_mode():
            stack.callback(push, pop())
        yield


@_needs(
    "torch.ops.aten.mm.default._schema",
    loss="some errors give an argument's number and not its name",
    otherwise=lambda operator: [],
)
def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


# ---- Checkpoints and collectives ----

_SAVING_NAMES = (
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._autograd._pop_saved_tensors_default_hooks",
    "torch._C._autograd._push_saved_tensors_default_hooks",
)
_top_saving_hooks, _pop_saving_hooks, _push_saving_hooks = map(_find, _SAVING_NAMES)


@_needs(*_SAVING_NAMES, loss="Batch Renormalization raises under activation checkpointing", otherwise=list)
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


@_needs(_SAVING_NAMES[0], loss="a written file replays no CUDA graph", otherwise=lambda: True)
def has_saving_hooks() -> bool:
    """Whether `saved_tensors_hooks` are set, as a checkpoint sets them."""
    return _top_saving_hooks(True) is not None


_TENSOR_GUARDS = "torch._C._dynamo.guards.TensorGuards"


@_needs(_TENSOR_GUARDS, loss="a written file replays no CUDA graph", otherwise=lambda _: lambda: False)
def form_guard(tensors: list[Tensor]) -> Callable[[], bool]:
    """Gives a check, in C++, that these distinct tensors keep their shapes, strides, types and flags.

    It also fails once inference mode or autocast has been switched.
    """
    guards = _find(_TENSOR_GUARDS)(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guards.check, *tensors)


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place. Without the name, a written file warns and records no graph."""
    return tensor._version


def _closure_value(function: Any, name: str) -> Any:
    function = inspect.unwrap(function)
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def watch_process_group(report: Callable[[bool], object]) -> None:
    """Reports whether the default process group exists: now, and whenever it is made or destroyed."""
    if not torch.distributed.is_available():
        return
    name = "torch.distributed.distributed_c10d._update_default_pg"
    if _lacks(name, loss="the kernels launch as they do beside collectives, which is a little slower"):
        report(True)
        return
    update = private(name)

    @functools.wraps(update)
    def update_and_report(group: Any) -> None:
        update(group)
        report(group is not None)

    torch.distributed.distributed_c10d._update_default_pg = update_and_report  # type: ignore[assignment]
    report(torch.distributed.is_initialized())


_COLLECTIVE_NAMES = (
    "torch.ops._c10d_functional.all_gather_into_tensor",
    "torch.ops._c10d_functional.all_reduce",
    "torch.ops._c10d_functional.wait_tensor",
    "torch.distributed.distributed_c10d._resolve_process_group",
)


@constant_under_compile
def can_trace_collectives() -> bool:
    return not _lacks(*_COLLECTIVE_NAMES, loss="torch.compile breaks its graph at a synchronised layer")


@functools.cache
def collectives_by_name() -> Any:
    """An object with these functions as its attributes. They take a process group as its name."""
    return SimpleNamespace(**{n.rpartition(".")[2].lstrip("_"): private(n) for n in _COLLECTIVE_NAMES})


# ---- torch.compile ----

# It is torch.compiler.disable, but does not import the compiler, which takes a second.
outside_compile = _find("torch._disable_dynamo", torch.compiler.disable)


@constant_under_compile
def _export_is_running() -> bool:
    """Called and not traced, since the Dynamo of torch 2.11 answers yes for torch.compile too."""
    return torch.compiler.is_exporting()


def is_exporting() -> bool:
    """Whether torch.export, ONNX or torch.jit.trace is recording this call."""
    return _export_is_running() or is_jit_tracing()


_MOVES_APART = "a compiled layer moves its running statistics in kernels of their own"


@constant_under_compile
def activation_memory_budget() -> float:
    """The share of a forward graph's results that torch.compile may keep for backward."""
    name = "torch._functorch.config.activation_memory_budget"
    return 0.0 if _lacks(name, loss=_MOVES_APART) else private(name)


@constant_under_compile
def compiling_a_region() -> bool:
    """Whether torch.compile is tracing the body of an operator such as `checkpoint`."""
    name, translator = "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx", None
    if _lacks(name, loss=_MOVES_APART):
        return True
    with contextlib.suppress(AttributeError):  # if Dynamo has never run in this thread
        translator = private(name)()
    return translator is not None and translator.output.current_tracer.parent is not None


BACKEND_REGISTRY = "torch._dynamo.backends.registry"
# The modules that define the functions which Dynamo records whole, and Python's operators.
FUNCTION_HOMES = ("torch", "torch._C._nn", "torch.nn.functional", "torch._jit_internal", "_operator")


def offer_backend(registry: Any, name: str, target: str) -> None:
    """Adds an entry point. register_backend() would raise if Dynamo were loading the installed one."""
    entry = importlib.metadata.EntryPoint(name, target, "torch_dynamo_backends")
    if hasattr(registry, "_BACKENDS"):
        registry._BACKENDS.setdefault(name, entry)
    elif not importlib.metadata.entry_points(group=entry.group, name=name):
        loss = "torch.compile knows the backend only if fusedbn is installed"
        _warn_of(f"{BACKEND_REGISTRY}._BACKENDS", loss)


def inductor_backend(mode: str | None, options: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """What torch.compile calls by default, or None. It checks the mode and the options.

    Of the further `keywords` that torch.compile gives a backend, it gets those that it knows.
    """
    name = "torch._TorchCompileInductorWrapper"
    if _lacks(name, loss="the backend runs without Inductor"):
        return None
    known = inspect.signature(private(name)).parameters
    given = {"mode": mode, "options": options, "dynamic": None} | keywords
    return private(name)(**{keyword: value for keyword, value in given.items() if keyword in known})


def inductor_may_change_layout(backend: Any) -> bool:
    name = "torch._inductor.config.layout_optimization"
    if _lacks(name, loss="the backend leaves a model's memory format to Inductor"):
        return False
    return backend.config.get("layout_optimization", private(name))


def mark_cacheable(backend: Any, functions: Iterable[Callable[..., Any]], key: str) -> dict[str, Any]:
    """Settings that let AOTAutograd cache a graph which calls these functions, with `key` in its key."""
    name = "torch._inductor.config.unsafe_marked_cacheable_functions"
    if _lacks(name, loss="a second start of a compiled model takes longer"):
        return {}
    setting = name.rpartition(".")[2]
    keys = {f"{function.__module__}.{function.__name__}": key for function in functions}
    return {setting: backend.config.get(setting, private(name)) | keys}


_TREE_NAMES = (
    "torch._dynamo.backends.common.aot_autograd",
    "torch._dynamo.backends.cudagraphs.check_for_skip",
    "torch._dynamo.backends.cudagraphs.find_input_mutations",
    "torch._dynamo.backends.cudagraphs.get_device_index",
    "torch._dynamo.backends.cudagraphs.get_stack_traces",
    "torch._dynamo.backends.debugging.boxed_nop",
    "torch._inductor.compile_fx.get_static_input_idxs",
    "torch._inductor.cudagraph_trees.cudagraphify_impl",
    "torch._inductor.cudagraph_trees.get_manager",
    "torch._inductor.cudagraph_trees.reset_cudagraph_trees",
    "torch._inductor.cudagraph_utils.get_placeholder_info",
    "torch._inductor.utils.count_tangents",
)


def cuda_graph_trees() -> Any:
    """An object with these functions as its attributes, or None."""
    if _lacks(*_TREE_NAMES, loss="without Inductor, the backend uses no CUDA graphs"):
        return None
    return SimpleNamespace(**{name.rpartition(".")[2]: private(name) for name in _TREE_NAMES})


def boxed(function: _Function) -> _Function:
    """Tells AOTAutograd that it takes its arguments as one list, which it may empty to free them."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def shorten_fallback_notes() -> None:
    """Before torch 2.14, Inductor describes the arguments of each operator that is new to it, for a log line.

    A description holds those of the calls that led to it, so behind a chain of shortcuts it takes for ever.
    """
    names = (
        "torch._inductor.exc.MissingOperatorWithDecomp",
        "torch._inductor.exc.MissingOperatorWithoutDecomp",
    )
    for kind in filter(None, (_find(name, None) for name in names)):
        kind.operator_str = staticmethod(lambda target, *arguments: f"  target: {target}")


@contextlib.contextmanager
def donating_no_shared_memory() -> Iterator[None]:
    """Inductor's backward may write over a saved tensor that AOTAutograd has *donated* to it.

    AOTAutograd donates a view even if its base is saved too, and a later kernel may still read that.
    """
    name = "torch._functorch._aot_autograd.graph_compile.collect_fw_donated_buffer_idxs"
    if _lacks(name, loss="a compiled backward may take more memory"):
        with private("torch._functorch.config").patch(donated_buffer=False):
            yield
        return
    collect = private(name)

    def unshared(inputs: Any, outputs: Any, gradients: Any, saved: list[Any]) -> list[int]:
        storages = {i: saved[i].untyped_storage() for i in collect(inputs, outputs, gradients, saved)}
        holders = collections.Counter(storages.values())
        return [i for i, storage in storages.items() if holders[storage] == 1]

    with mock.patch(name, unshared):
        yield


def with_symbolic_sizes() -> contextlib.AbstractContextManager[Any]:
    """Some operators, such as padding, take symbolic sizes only in this context. The tracers enter it too."""
    name = "torch._dispatch.python.enable_python_dispatcher"
    lacks = _lacks(name, loss="the backend fuses less where sizes are dynamic")
    return contextlib.nullcontext() if lacks else private(name)()


# ---- The benchmark ----


def spin_gpu(cycles: int) -> None:
    """Keeps the current stream busy."""
    name = "torch.cuda._sleep"
    if not _lacks(name, loss="the benchmark may miss a kernel that runs on the wrong stream"):
        private(name)(cycles)


def inductor_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    name = "torch._inductor.config.patch"
    lacks = _lacks(name, loss="the benchmark compiles with Inductor's default settings")
    return contextlib.nullcontext() if lacks else private(name)(**settings)


def dynamo_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    name = "torch._dynamo.config.patch"
    lacks = _lacks(name, loss="the benchmark traces with Dynamo's default settings")
    return contextlib.nullcontext() if lacks else private(name)(**settings)


def wrap_inductor_autotuning(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the function with which Inductor times a kernel's configurations by `wrap(function)`."""
    name = "torch._inductor.runtime.triton_heuristics.CachingAutotuner.benchmark_all_configs"
    if not _lacks(name, loss="with --jobs, Inductor tunes its kernels while other jobs use the GPU"):
        private(name.rpartition(".")[0]).benchmark_all_configs = wrap(private(name))
