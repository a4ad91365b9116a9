"""A PyTorch that lacks one private name costs one feature and one warning, and never a result."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn import _torch
from tests import missing_name

TREE = ast.parse(Path(_torch.__file__).read_text())
TEXTS = [node.value for node in ast.walk(TREE) if isinstance(node, ast.Constant) and type(node.value) is str]
NAMES = {text for text in TEXTS if re.fullmatch(r"torch\.[\w.]*(\._|\.jit\.)[\w.]+|torch\._[\w.]+", text)}
NAMES -= {*_torch.FUNCTION_HOMES, _torch.BACKEND_REGISTRY, "torch.nn.modules.module._global"}
NAMES -= {"torch._functorch.config"}  # It serves only where another name is missing.
NAMES |= {*_torch._OWN_HOOKS, *_torch._GLOBAL_HOOKS, f"torch.nn.Module().{_torch.CHILD_TABLE}"}
NAMES -= {*_torch._TREE_NAMES}  # They are looked for together, and have a test of their own.
# What only torch.compile needs. The scenario compiles for these alone, since that takes seconds.
COMPILER = re.compile(
    r"dynamo(?!.guards)|nductor|_functorch\.config|donated|Tensor$|dispatcher"
    r"|transforms_active|_current_level"
)
# Their features are not in the scenario, or nothing is lost without them.
UNNOTICED = re.compile(
    r"\.jit\.|_assert|_disable_dynamo|_conv_forward|\._modules|_sleep|Autotuner|config\.patch|MissingOperator"
    r"|FakeTensorMode|Exception|_pop_torch_function|_push_on_torch_function|_schema"
    r"|_c10d_functional|_resolve_process_group|_foreach_copy_|TensorGuards"
)


def use_without(name, processes, on_kernels):
    with processes.Pool(1) as pool:
        arguments = name, on_kernels and bool(COMPILER.search(name)), on_kernels
        return pool.apply_async(missing_name.use_without, arguments).get(timeout=600)


def assert_names_the_cure(warnings, name):
    assert len(warnings) == 1, warnings
    assert f"does not have {name}, so " in warnings[0] and "install one of those" in warnings[0]


@pytest.mark.kernel
@pytest.mark.parametrize("name", sorted(NAMES))
def test_the_layers_import_and_give_right_results(name, processes, built):
    warnings, launches = use_without(name, processes, on_kernels=True)
    assert launches > 0
    if warnings or not (UNNOTICED.search(name) or name in ON_A_CPU):
        assert_names_the_cure(warnings, name)


ON_A_CPU = ("torch._C._len_torch_dispatch_stack", "torch._C._functorch.is_legacy_batchedtensor")


@pytest.mark.parametrize("name", [*ON_A_CPU, "torch._prims_common.suggest_memory_format"])
def test_so_does_the_portable_path(name, processes):
    assert_names_the_cure(use_without(name, processes, on_kernels=False)[0], name)


def test_this_pytorch_has_every_name():
    """So that a new release shows here, and not as a user's warning."""
    names = sorted({*NAMES, *_torch._TREE_NAMES})
    assert [name for name in names if _torch._first_missing(name) and ".jit." not in name] == []


def test_without_a_name_of_the_trees_there_are_no_cuda_graphs(monkeypatch):
    monkeypatch.setattr(_torch, "_TREE_NAMES", (*_torch._TREE_NAMES, "torch._inductor.utils.absent"))
    with pytest.warns(RuntimeWarning, match="uses no CUDA graphs"):
        assert _torch.cuda_graph_trees() is None


def test_every_private_attribute_that_is_spelt_out_is_looked_for():
    attributes = {node.attr for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}
    private = {name for name in attributes if re.fullmatch(r"_[^_].*", name)}
    guarded_in_place = {"_dynamo_marked_constant", "_BACKENDS", "_boxed_call", "_version"}
    assert private - {name.rpartition(".")[2] for name in NAMES} == guarded_in_place


def test_a_feature_with_no_safe_answer_raises_and_names_the_cure(monkeypatch):
    find = _torch._find
    monkeypatch.setattr(
        _torch, "_find", lambda name: _torch._ABSENT if "_forward_hooks" in name else find(name)
    )
    model = nn.Sequential(nn.BatchNorm1d(2))
    for feature in (
        lambda: fusedbn.fused.Assumptions(model, ""),
        lambda: fusedbn.explain(model, torch.ones(2, 2)),
    ):
        with pytest.raises(RuntimeError, match=r"needs .*_forward_hooks .* install one of those"):
            feature()


def test_a_registry_without_its_table_leaves_the_name_to_the_entry_point():
    with pytest.warns(RuntimeWarning, match="only if fusedbn is installed"):
        _torch.offer_backend(object(), "not installed", "inspect:unwrap")
