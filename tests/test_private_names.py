"""Each private PyTorch name still does what fusedbn/_torch.py takes it for, and no other file uses one."""

import ast
import importlib.util
import inspect
import operator
import re
from pathlib import Path

import pytest
import torch
import torch.utils.flop_counter
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fusedbn import _torch
from fusedbn._graph.nodes import operation, operator_name
from fusedbn._graph.operations import CHECKPOINT
from tests.convert.helpers import HAS_TORCHSCRIPT
from tests.sources import SOURCES, imports_of


def test_every_name_is_tested_here():
    tree = ast.parse(Path(_torch.__file__).read_text())
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {ast.unparse(node.targets[0]).strip("(") for node in tree.body if isinstance(node, ast.Assign)}
    tested = set(re.findall(r"\b_torch\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == set()


def test_private_imports_the_module_of_a_name():
    assert _torch.private("torch.nn.modules.batchnorm._NormBase") in nn.InstanceNorm1d.__mro__


def test_batch_norm_base():
    assert issubclass(nn.BatchNorm3d, _torch.BatchNormBase) and issubclass(
        nn.SyncBatchNorm, _torch.BatchNormBase
    )
    assert not issubclass(nn.InstanceNorm1d, _torch.BatchNormBase)


def test_a_layer_checks_its_input_through_the_subclass_hook():
    assert "_check_input_dim" in _torch.SUBCLASS_HOOKS
    with pytest.raises(ValueError, match="expected 4D input"):
        _torch.check_input_dim(nn.BatchNorm2d(3), torch.ones(2, 3))


def test_suggest_memory_format():
    x = torch.empty(2, 3, 4, 5)
    assert _torch.suggest_memory_format(x) == torch.contiguous_format
    assert _torch.suggest_memory_format(x.to(memory_format=torch.channels_last)[:, :2]) == torch.channels_last
    assert _torch.suggest_memory_format(x.to(memory_format=torch.channels_last)) == torch.channels_last


def test_functorch_is_active():
    assert not _torch.functorch_is_active()
    assert torch.vmap(lambda x: x + _torch.functorch_is_active())(torch.zeros(1)) == 1


def test_forward_ad_is_active():
    with forward_ad.dual_level():
        assert _torch.forward_ad_is_active()
    assert not _torch.forward_ad_is_active()


def test_outside_compile():
    outside = _torch.outside_compile(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda x: (x + outside(), x + torch.compiler.is_compiling()), backend="eager")
    assert compiled(torch.zeros(1)) == (0, 1)


class AddsExporting(nn.Module):
    def forward(self, x):
        return x + int(_torch.is_exporting())


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_is_exporting():
    model, x = AddsExporting(), torch.zeros(1)
    assert model(x) == torch.compile(model, backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(model, (x,)).module()(x) == 1
    assert torch.export.export(model, (x,), strict=True).module()(x) == 1
    assert not HAS_TORCHSCRIPT or torch.jit.trace(model, x, check_trace=False)(x) == 1


def test_torchscript_is_known_where_pytorch_has_it():
    assert not _torch.is_jit_scripting() and not _torch.is_jit_tracing()
    assert not isinstance(nn.ReLU(), _torch.ScriptModule)


def test_constant_under_compile():
    calls = []

    @_torch.constant_under_compile
    def count():
        calls.append(Path.cwd())  # which torch.compile cannot trace
        return len(calls)

    compiled = torch.compile(lambda x: x + count(), backend="eager", fullgraph=True)
    assert [compiled(torch.zeros(1)) for _ in range(2)] == [1, 1]


def test_argument_names():
    assert _torch.argument_names(torch.ops.aten.mm.default) == ["self", "mat2"]


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind, everywhere, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # outlives the hook
    layer = nn.ReLU()
    holder, name = (nn.modules.module, f"module_{kind}") if everywhere else (layer, kind)
    with getattr(holder, f"register_{name}_hook")(print):
        assert _torch.has_hooks(layer)
    assert not _torch.has_hooks(layer)


def test_has_hooks_sees_a_compiled_module():
    layer = nn.ReLU()
    layer.compile(backend="eager")
    assert _torch.has_hooks(layer)


def test_checkpoint_regions():
    seen = []

    def region(x):
        with torch.autograd.graph.save_on_cpu():
            seen.append(_torch.checkpoint_regions())
        return x.sin()

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    [(first, no_recomputation)], [(again, recomputation)] = seen
    assert first is again and no_recomputation is None and recomputation is not None
    assert _torch.checkpoint_regions() == []


def test_has_saving_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert _torch.has_saving_hooks()
    assert not _torch.has_saving_hooks()


def test_version_of():
    x = torch.ones(2)
    assert _torch.version_of(x) < _torch.version_of(x[:1].add_(1)) == _torch.version_of(x)


def test_activation_memory_budget():
    with torch._functorch.config.patch(activation_memory_budget=0.25):
        assert _torch.activation_memory_budget() == 0.25


def test_compiling_a_region():
    def flag(x):
        return x + _torch.compiling_a_region()

    def both(x):
        return flag(x), checkpoint(flag, x, use_reentrant=False)

    assert torch.compile(both, backend="eager", fullgraph=True)(torch.zeros(1)) == (0, 1)
    assert not _torch.compiling_a_region()


def test_below_vmap():
    def members_first(members, pairs):
        (x, dim), absent = pairs
        assert (members, absent, _torch.functorch_is_active()) == (3, (None, None), False)
        return x.movedim(dim, 0)

    x = torch.randn(2, 3)
    assert torch.equal(torch.vmap(lambda x: _torch.below_vmap(members_first, [x, None]), 1)(x), x.T)
    assert torch.func.grad(lambda x: x * (_torch.below_vmap(members_first, [x]) is None))(x[0, 0]) == 1


def test_overrides_operators():
    from torch.distributed.tensor import DTensor

    kinds = (DTensor, torch.Tensor, nn.Parameter, torch._subclasses.FakeTensor)
    assert [_torch.overrides_operators(kind) for kind in kinds] == [True, False, False, False]


def test_copy_each():
    targets, sources = (
        [torch.zeros(size, dtype=torch.bfloat16) for size in (2, 3)],
        [torch.rand(2), torch.rand(3)],
    )
    _torch.copy_each(targets, sources)
    assert all(map(torch.equal, targets, [source.bfloat16() for source in sources]))


def test_is_plain_eager():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(_torch.is_plain_eager(grad)))
    for batched in (False, True):
        torch.autograd.grad(x * 2, x, torch.ones([1] * (1 + batched)), is_grads_batched=batched)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert [*seen, _torch.is_plain_eager(x)] == [True, False, False]


def test_watch_process_group(monkeypatch):
    c10d, seen = torch.distributed.distributed_c10d, []
    monkeypatch.setattr(c10d, "_update_default_pg", c10d._update_default_pg)  # to have it put back
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    _torch.watch_process_group(seen.append)
    c10d.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    c10d.destroy_process_group()
    assert seen == [False, True, False]


def test_collectives_by_name(process_group):
    collectives, world = _torch.collectives_by_name(), torch.distributed.group.WORLD
    assert _torch.can_trace_collectives() and collectives.resolve_process_group(world.group_name) is world
    gathered = collectives.all_gather_into_tensor(torch.ones(1, 2), 1, world.group_name)
    summed = collectives.all_reduce(collectives.wait_tensor(gathered), "sum", world.group_name)
    assert collectives.wait_tensor(summed).tolist() == [[1, 1]]


def test_hook_tables():
    _torch.require_module_tables()
    layer = nn.ReLU()
    with layer.register_forward_pre_hook(print), nn.modules.module.register_module_forward_hook(repr):
        assert [hook for name in _torch.HOOK_TABLES for hook in vars(layer)[name].values()] == [print]
        assert [hook for table in _torch.global_hook_tables() for hook in table.values()] == [repr]


def test_child_table():
    layer = nn.ReLU()
    assert vars(nn.Sequential(layer))[_torch.CHILD_TABLE] == {"0": layer}


def test_parameter_and_buffer_tables():
    layer = nn.BatchNorm1d(2)
    assert vars(layer)[_torch.PARAMETER_TABLE] == dict(layer.named_parameters())
    assert vars(layer)[_torch.BUFFER_TABLE] == dict(layer.named_buffers())


def test_new_fake_mode_and_needs_values():
    with _torch.new_fake_mode():
        x = torch.empty(2**40)
    assert _torch.is_fake(x)
    for work, depends in ((x.nonzero, True), (x[0].item, True), (lambda: x + x[:2], False)):
        with pytest.raises(RuntimeError) as caught:
            work()
        assert _torch.needs_values(caught.value) == depends


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_has_plain_call(name):
    assert _torch.has_plain_call(nn.ReLU)
    assert not _torch.has_plain_call(type("Own", (nn.ReLU,), {name: print}))


def test_module_being_called():
    layer = nn.ReLU()
    layer.forward = lambda: _torch.module_being_called(inspect.currentframe().f_back)
    assert (layer(), layer.forward()) == (layer, None)
    with layer.register_forward_hook(lambda *_: None):
        assert layer() is layer


def test_data_parallel_replicates_through_the_instance():
    assert _torch.REPLICATE in inspect.getsource(nn.parallel.replicate)


def test_a_convolution_runs_through_its_helper(monkeypatch):
    monkeypatch.setattr(nn.Conv2d, *_torch.CONVOLUTION_HELPERS, lambda *_: 7)
    assert nn.Conv2d(1, 1, 1)(None) == 7


def test_traceable_assert():
    with pytest.raises(AssertionError, match="the cause"):
        _torch.traceable_assert(False, "the cause")


def test_function_modes():
    with torch.device("cpu"):
        assert _torch.function_modes() == []
        with torch.overrides.BaseTorchFunctionMode() as mode:
            assert _torch.function_modes() == [mode]


def test_without_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        with _torch.without_function_modes():
            assert not _torch.any_function_mode()
        assert _torch.any_function_mode() and _torch.function_modes() == [outer, inner]


def test_spin_gpu_calls_sleep(monkeypatch):
    cycles = []
    monkeypatch.setattr(torch.cuda, "_sleep", cycles.append)
    _torch.spin_gpu(7)
    assert cycles == [7]


@pytest.mark.gpu
def test_spin_gpu_keeps_the_stream_busy():
    _torch.spin_gpu(1)
    _torch.spin_gpu(10**9)
    assert not torch.cuda.current_stream().query()


def test_dynamo_settings():
    with _torch.dynamo_settings(recompile_limit=37, accumulated_recompile_limit=38):
        assert torch._dynamo.config.recompile_limit == 37


def test_inductor_settings():
    with _torch.inductor_settings(compile_threads=37):
        assert torch._inductor.config.compile_threads == 37
    assert torch._inductor.config.compile_threads != 37


def test_wrap_inductor_autotuning(monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    original = CachingAutotuner.benchmark_all_configs
    monkeypatch.setattr(CachingAutotuner, "benchmark_all_configs", original)  # to have it put back
    _torch.wrap_inductor_autotuning(lambda function: [function])
    assert CachingAutotuner.benchmark_all_configs == [original]
    assert "benchmark_all_configs" in CachingAutotuner.autotune_to_one_config.__code__.co_names


def test_offer_backend(monkeypatch):
    registry = importlib.import_module(_torch.BACKEND_REGISTRY)
    for table in ("_BACKENDS", "_COMPILER_FNS"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    _torch.offer_backend(registry, "offered", "inspect:unwrap")
    assert registry.lookup_backend("offered") is inspect.unwrap


def test_function_homes():
    homes = {function.__module__ for function in (torch.conv2d, nn.functional.linear, operator.add)}
    homes |= {function.__globals__["__name__"] for function in (nn.functional.relu, nn.functional.max_pool2d)}
    assert homes == set(_torch.FUNCTION_HOMES)


def test_inductor_backend_and_its_settings():
    backend = _torch.inductor_backend("reduce-overhead", {}, {})
    assert backend.config["triton.cudagraphs"] and _torch.inductor_may_change_layout(backend)
    assert not _torch.inductor_may_change_layout(
        _torch.inductor_backend(None, {"layout_optimization": False}, {})
    )
    with _torch.inductor_settings(**_torch.mark_cacheable(backend, [inspect.unwrap], "key")):
        assert {"inspect.unwrap": "key"} in torch._inductor.config.save_config_portable().values()


def test_a_note_of_a_fallback_describes_no_argument():
    _torch.shorten_fallback_notes()
    assert "Inductor gives this" not in str(
        torch._inductor.exc.MissingOperatorWithoutDecomp("op", ["Inductor gives this"], {})
    )
    assert ".operator_str" in inspect.getsource(
        _torch.private("torch._inductor.graph.GraphLowering.call_function")
    )


def test_only_a_tensor_with_memory_of_its_own_is_donated():
    name = "torch._functorch._aot_autograd.graph_compile.collect_fw_donated_buffer_idxs"
    with _torch.private("torch._subclasses.FakeTensorMode")():
        given, base = torch.empty(3), torch.empty(2, 3)
        saved = [base, torch.empty(3), base[1], given, None]
    with _torch.donating_no_shared_memory():
        assert _torch.private(name)([given], [], [], saved) == [1]


def test_with_symbolic_sizes():
    with _torch.with_symbolic_sizes():
        assert torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher)


def test_is_transformed():
    seen, x = [], torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: seen.append(_torch.is_transformed(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_what_the_nodes_of_a_graph_hold():
    nodes = []

    def function(x):
        return checkpoint(torch.sin, torch.ops.aten.cos.default(x), use_reentrant=False)

    torch.compile(function, backend=lambda module, _: nodes.extend(module.graph.nodes) or module)(
        torch.ones(1)
    )
    assert _torch.is_fake(nodes[0].meta["example_value"]) and not _torch.is_fake(torch.ones(1))
    assert list(filter(None, (operator_name(node.target) for node in nodes))) == ["aten::cos"]
    assert sum(operation(node) == CHECKPOINT for node in nodes) == 1


def test_cuda_graph_trees_take_what_the_backend_gives():
    keywords = {"device_index", "is_backward", "is_inference", "placeholders", "mutated_input_idxs"}
    trees = _torch.cuda_graph_trees()
    assert keywords <= set(inspect.signature(torch._inductor.cudagraph_trees.cudagraphify).parameters)
    assert [*inspect.signature(trees.check_for_skip).parameters] == ["aot_model", "num_fixed"]
    assert trees.get_static_input_idxs(0) == []


def test_a_boxed_function_is_given_one_list():
    def compiler(module, _):
        return _torch.boxed(lambda arguments: module(*arguments))

    backend = _torch.cuda_graph_trees().aot_autograd(fw_compiler=compiler)
    assert torch.compile(lambda a, b: a - b, backend=backend)(torch.ones(1), torch.zeros(1)) == 1


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_names_in(tree, module):
    """Those reached from an import of torch, and those that PyTorch's objects are known to have."""
    graph = torch.fx.Graph()
    objects = [nn.BatchNorm1d(1), torch.ones(1), torch.ops.aten.mm.default, graph, graph.placeholder("x")]
    attributes = {name for value in objects for name in dir(value)} - set(_torch.SUBCLASS_HOOKS)
    from_torch = {
        bound: dotted for bound, dotted in imports_of(tree, module) if dotted.split(".")[0] == "torch"
    }
    found = [part for dotted in from_torch.values() for part in dotted.split(".")]
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if re.match(r"\w*", ast.unparse(node))[0] in from_torch:
                found.append(name)
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                found += attributes & {name}
            case ast.ClassDef(body=body):
                found += attributes & {getattr(method, "name", "") for method in body}
    return set(filter(is_private, found))


@pytest.mark.parametrize(
    "text",
    [
        "import torch._dynamo",
        "from torch.nn.modules.batchnorm import _BatchNorm as Base",
        "import torch as t; t._C.anything",
        "layer._forward_hooks",
        "getattr(x, '_version')",
    ],
)
def test_the_search_finds_a_private_name(text):
    assert private_names_in(ast.parse(text), "fusedbn.example")


def test_no_other_file_uses_a_private_name():
    found = {module: private_names_in(tree, module) for module, tree in SOURCES.items()}
    assert [(module, names) for module, names in found.items() if names and module != "fusedbn._torch"] == []


@pytest.mark.parametrize(
    ("change", "holds"),
    [
        (lambda p: p.data.add_(1), True),
        (lambda p: p.requires_grad_(False), False),
        (lambda p: setattr(p, "data", p.data.t()), False),
        (lambda p: setattr(p, "data", p.data[:2]), False),
        (lambda p: setattr(p, "data", p.data.double()), False),
    ],
)
def test_form_guard(change, holds):
    parameter = torch.nn.Parameter(torch.ones(3, 3))
    guard = _torch.form_guard([torch.ones(2), parameter])
    change(parameter)
    with torch.no_grad():
        assert guard() == holds
