"""What happens to a model around its conversion: copies, hooks, surgery and reverting."""

import copy
import functools
import gc
import inspect
import io
import pickle
import runpy
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint

import fusedbn
from tests.convert import blocks
from tests.convert.blocks import C, conv, norm
from tests.convert.helpers import assert_same, example, pair, patterns, step


def classes(model):
    return [type(module) for module in model.modules()]


def contents(model):
    objects = [*model.modules(), *model.state_dict(keep_vars=True).values()]
    modes = [module.training for module in model.modules()]
    return classes(model), list(model.state_dict()), [id(value) for value in objects], modes


def attributes(model):
    return [list(vars(module)) for module in model.modules()]


def test_modules_stay_what_they_are_and_revert_leaves_no_trace():
    model = blocks.network()
    model[3].eval()
    before, stock_attributes = contents(model), attributes(model)
    assert fusedbn.convert(model) is model
    assert isinstance(model[1], fusedbn.BatchNorm2d) and isinstance(model[6], fusedbn.BatchNorm2d)
    assert not isinstance(model[1], fusedbn.BatchNorm1d | fusedbn.SyncBatchNorm)
    assert contents(model) == before
    assert inspect.signature(model[9].forward) == inspect.signature(blocks.Dense().forward)
    assert inspect.getfullargspec(model[9].forward) == inspect.getfullargspec(blocks.Dense().forward)
    once = attributes(model)
    assert attributes(fusedbn.convert(model)) == once
    assert fusedbn.revert(model) is model
    assert (contents(model), attributes(model)) == (before, stock_attributes)
    assert not isinstance(model[1], fusedbn.BatchNorm2d)
    assert b"fusedbn" not in pickle.dumps(model)


def test_a_converted_layer_takes_a_residual_and_an_activation(device):
    stock, converted = pair(nn.Sequential(norm()))
    x, residual = example(), example()
    y = converted.to(device)[0](x.to(device), residual=residual.to(device), activation="relu")
    torch.testing.assert_close(y.cpu(), (stock(x) + residual).relu())


@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"])
def test_a_root_layer(name):
    layer = getattr(nn, name)(C)
    assert type(fusedbn.convert(layer)) is getattr(fusedbn, name)
    assert type(fusedbn.revert(layer)) is getattr(nn, name)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_converted_and_independent(duplicate, sync):
    stock, converted = pair(blocks.network(), sync=sync)
    twin = duplicate(converted)
    assert (classes(twin), patterns(twin)) == (classes(converted), patterns(converted))
    assert isinstance(twin[1], fusedbn.SyncBatchNorm) == sync
    assert_same(stock, twin)
    assert converted[1].num_batches_tracked == 0


def test_the_stored_form_of_a_converted_module():
    stored = b"cfusedbn._convert\nunpickle\n(ctorch.nn.modules.container\nSequential\nI00\ntR."
    model = fusedbn.convert(nn.Sequential(norm()))
    assert vars(pickle.loads(stored)).keys() == vars(model).keys() - vars(nn.Sequential()).keys()
    assert pickle.dumps(model, 0).startswith(b"cfusedbn._convert\nunpickle\n")


def test_a_data_parallel_replica_uses_its_own_layers():
    _, converted = pair(blocks.Residual())
    replica = converted._replicate_for_data_parallel()
    replica._modules["bn1"] = copy.deepcopy(converted.bn1)
    replica(example())
    assert (converted.bn1.num_batches_tracked, replica.bn1.num_batches_tracked) == (0, 1)


def transplanted(layer):
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer))
    return twin


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("duplicate", [copy.copy, transplanted, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_on_its_own_attributes(duplicate, nested):
    stock, converted = pair(nn.Sequential(norm(), nn.ReLU()))
    twin = duplicate(converted[0])
    twin.eps = stock[0].eps = 0.5
    twin.weight, twin.bias = converted[0].weight, converted[0].bias  # A replica gets them afterwards.
    if nested:
        converted[0] = twin
    x = example()
    torch.testing.assert_close((converted if nested else twin)(x), (stock if nested else stock[0])(x))
    assert isinstance(twin, fusedbn.BatchNorm2d)


def test_a_model_is_freed_without_the_garbage_collector():
    model = fusedbn.convert(blocks.network().double())
    model(example())
    fusedbn.explain(model)
    fusedbn.explain(model, example())
    parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()


class MakesAFunction(blocks.Residual):
    def forward(self, x):
        def scaled(y):
            return y * x

        return scaled(self.bn1(x))


def test_a_function_that_is_made_in_each_call_is_not_kept():
    model, x = pair(MakesAFunction())[1], example()
    with torch.no_grad():
        model(x)
    x = weakref.ref(x)
    assert x() is None


def test_a_method_outlives_its_module():
    stock, converted = pair(blocks.Residual())
    forward, x = converted.forward, example()
    del converted
    for _ in range(2):
        torch.testing.assert_close(forward(x), stock(x))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded, fusedbn.revert])
def test_a_forward_that_someone_wraps(duplicate):
    stock, converted = pair(nn.Sequential(blocks.Residual()))
    for model in (stock, converted):
        model[0].forward = functools.partial(doubled, model[0].forward)
    assert_same(stock, duplicate(converted))


def doubled(function, x):
    return 2 * function(x)


def test_sequential_can_be_sliced_and_iterated():
    stock, converted = pair(nn.Sequential(conv(), norm(), nn.ReLU(), conv()))
    for part in (slice(2), slice(1, 3), slice(2, None)):
        assert_same(stock[part], converted[part])
    assert_same(stock, nn.Sequential(*converted))
    assert patterns(fusedbn.convert(converted[1:3])) == ["relu"]


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("target", ["bn1", "bn2", "relu", "project", "project.0", "project.1", "global"])
@pytest.mark.parametrize("hook_first", [True, False])
def test_hooks_see_what_they_saw(hook, target, hook_first):
    def record(convert):
        torch.manual_seed(0)
        model, seen = blocks.Residual(project=True).double(), []
        model.relu.inplace = False

        def save(module, *values):
            seen.append([v.clone() for value in values for v in (value if type(value) is tuple else [value])])

        if not hook_first:
            convert(model)
        if target == "global":
            handle = getattr(nn.modules.module, f"register_module_{hook}")(save)
        else:
            handle = getattr(model.get_submodule(target), f"register_{hook}")(save)
        if hook_first:
            convert(model)
        with handle:
            try:
                step(model, example())
            except RuntimeError as error:  # Stock PyTorch forbids `+=` on the output of a backward hook.
                return "modified inplace" in str(error)
        assert seen
        return seen

    torch.testing.assert_close(record(fusedbn.convert), record(lambda model: model))


def test_fusion_resumes_when_a_hook_is_removed():
    _, model = pair(blocks.Residual())
    with model.bn1.register_forward_hook(lambda *_: None):
        assert patterns(model) == ["", "add + relu"]
    assert patterns(model) == ["relu", "add + relu"]


def fold(model):
    model.eval()
    model.conv2, model.bn2 = fuse_conv_bn_eval(model.conv2, model.bn2), nn.Identity()


SURGERY = {
    "torch's sync": nn.SyncBatchNorm.convert_sync_batchnorm,
    "folding": fold,
    "another norm": lambda model: setattr(model, "bn1", nn.GroupNorm(2, C).double()),
    "another activation": lambda model: setattr(model, "relu", nn.LeakyReLU(0.2)),
    "an unknown activation": lambda model: setattr(model, "relu", nn.Tanh()),
    "no shortcut": lambda model: setattr(model, "project", None),
    "an attribute": lambda model: setattr(model.bn1, "eps", 0.5),
    "an instance's forward": lambda model: setattr(model.relu, "forward", torch.tanh),
}


@pytest.mark.parametrize("name", SURGERY)
def test_surgery_after_conversion(name):
    stock, converted = pair(blocks.Residual(project=True))
    assert_same(stock, converted)
    SURGERY[name](stock)
    SURGERY[name](converted)
    assert_same(stock, converted)


def test_a_class_patched_after_conversion(monkeypatch):
    stock, converted = pair(nn.Sequential(norm(), blocks.Residual()))
    monkeypatch.setattr(blocks.Residual, "forward", lambda self, x: self.bn2(x).tanh())
    assert_same(stock, converted)


def test_lazy_layers():
    model = fusedbn.convert(nn.Sequential(nn.LazyConv2d(C, 1), nn.LazyBatchNorm2d(), nn.ReLU())).double()
    model(example())
    assert isinstance(model[1], fusedbn.BatchNorm2d)
    assert patterns(model) == ["relu"]
    assert_same(fusedbn.revert(copy.deepcopy(model)), model)
    untouched = fusedbn.revert(fusedbn.convert(nn.LazyBatchNorm2d()))
    untouched(example().float())
    assert type(untouched) is nn.BatchNorm2d


SOURCE = """
from torch import nn
class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x)) * 2
"""


def test_source_that_is_stale_or_missing_is_not_used(tmp_path):
    (path := tmp_path / "block.py").write_text(SOURCE)
    edited = runpy.run_path(str(path))
    path.write_text(SOURCE.replace("* 2", "* 3"))
    exec(SOURCE, typed := {})
    for namespace, reason in ((edited, "differs from its source file"), (typed, "has no source file")):
        with pytest.warns(UserWarning, match=reason):
            stock, converted = pair(namespace["Block"](norm(), nn.ReLU()))
        assert isinstance(converted[0], fusedbn.BatchNorm2d)
        assert reason in str(fusedbn.explain(converted))
        assert_same(stock, converted)


def test_a_traceback_points_at_the_models_own_line():
    with pytest.raises(RuntimeError) as error:
        fusedbn.convert(blocks.Residual())(torch.randn(2, C + 1, 3, 3))
    assert "y = self.relu(self.bn1(self.conv1(x)))" in [
        frame.line for frame in traceback.extract_tb(error.tb)
    ]


class Checkpointed(blocks.Residual):
    def forward(self, x):
        return checkpoint(super().forward, self.bn1(x), use_reentrant=False)


def test_activation_checkpointing():
    assert_same(*pair(Checkpointed()))


def test_bad_arguments():
    with pytest.raises(ValueError, match="sync=True"):
        fusedbn.convert(norm(), process_group=object())
    for function in (fusedbn.convert, fusedbn.revert, fusedbn.explain):
        with pytest.raises(TypeError, match="not dict"):
            function({})
