"""What happens to a model around its conversion: copies, hooks, surgery and reverting."""

import copy
import inspect
import io
import pickle
import runpy
import traceback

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
    attributes = [(list(vars(module)), module.training) for module in model.modules()]
    return list(model.state_dict()), [id(value) for value in objects], attributes


def test_only_classes_change_and_revert_restores_them():
    model = blocks.network()
    model[3].eval()
    stock_classes, before = classes(model), contents(model)
    assert fusedbn.convert(model) is model
    assert type(model[1]) is fusedbn.BatchNorm2d
    assert contents(model) == before
    assert all(map(issubclass, classes(model), stock_classes))
    assert inspect.signature(model[9].forward) == inspect.signature(blocks.Dense().forward)
    once = classes(model)
    assert classes(fusedbn.convert(model)) == once
    assert fusedbn.revert(model) is model
    assert (classes(model), contents(model)) == (stock_classes, before)
    assert b"fusedbn" not in pickle.dumps(model)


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
    assert classes(twin) == classes(converted)
    assert_same(stock, twin)
    assert converted[1].num_batches_tracked == 0


def test_the_stored_form_of_a_converted_module():
    stored = b"cfusedbn._convert\nunpickle\n(ctorch.nn.modules.container\nSequential\nI00\ntR."
    model = fusedbn.convert(nn.Sequential(norm()))
    assert type(pickle.loads(stored)) is type(model)
    assert pickle.dumps(model, 0).startswith(b"cfusedbn._convert\nunpickle\n")


def test_a_data_parallel_replica_uses_its_own_layers():
    _, converted = pair(blocks.Residual())
    replica = converted._replicate_for_data_parallel()
    replica._modules["bn1"] = copy.deepcopy(converted.bn1)
    replica(example())
    assert (converted.bn1.num_batches_tracked, replica.bn1.num_batches_tracked) == (0, 1)


def test_sequential_can_be_sliced_and_iterated():
    stock, converted = pair(nn.Sequential(conv(), norm(), nn.ReLU(), conv()))
    for part in (slice(2), slice(1, 3), slice(2, None)):
        assert_same(stock[part], converted[part])
    assert_same(stock, nn.Sequential(*converted))
    assert patterns(converted[1:3]) == ["relu"]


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
    assert type(model[1]) is fusedbn.BatchNorm2d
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
        stock, converted = pair(namespace["Block"](norm(), nn.ReLU()))
        assert type(converted[0]) is fusedbn.BatchNorm2d
        assert reason in str(fusedbn.explain(converted))
        assert_same(stock, converted)


class Decorated(blocks.Residual):
    @torch.enable_grad()
    def forward(self, x):
        return super().forward(x)


class OwnClass(blocks.Residual):
    def forward(self, x):
        return super(type(self), self).forward(x)


class ExactClass(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x) * (2 if type(layer) is nn.BatchNorm2d else 1)
        return x


class OwnCall(blocks.Residual):
    def __call__(self, x):
        return super().__call__(x) * 2


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Decorated, "decorator"),
        (OwnClass, "its own class"),
        (lambda: ExactClass(norm()), "compares exact classes"),
        (OwnCall, "defines __call__"),
    ],
)
def test_classes_that_are_left_alone(build, reason):
    stock, converted = pair(nn.Sequential(build()))
    assert_same(stock, converted)
    assert reason in str(fusedbn.explain(converted))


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


def test_sync():
    group = object()
    model = fusedbn.convert(fusedbn.convert(blocks.network()), sync=True, process_group=group)
    layers = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    assert all(isinstance(layer, fusedbn.SyncBatchNorm) and layer.process_group is group for layer in layers)
    assert patterns(model) == patterns(fusedbn.convert(blocks.network()))
    assert classes(model) == classes(fusedbn.convert(model))
    with pytest.warns(UserWarning, match="no longer synchronised"):
        fusedbn.revert(model)
    assert (type(model[1]), model[1].process_group) == (nn.SyncBatchNorm, group)
    assert type(model[6]) is blocks.NormAct


@pytest.mark.parametrize(
    ("layer", "reason"), [(blocks.HandMadeNorm(C), "neither"), (nn.LazyBatchNorm2d(), "lazy")]
)
def test_sync_is_all_or_nothing(layer, reason):
    model = nn.Sequential(norm(), layer)
    before = classes(model)
    with pytest.raises(ValueError, match=f"cannot synchronise 1: .*{reason}"):
        fusedbn.convert(model, sync=True)
    assert classes(model) == before


class Decays(blocks.Residual):
    def forward(self, x):
        self.conv1.weight.data.mul_(0.5)
        return super().forward(x)


def test_explain_spares_parameters_that_a_forward_updates():
    stock, model = pair(Decays())
    assert patterns(model, example()) == ["relu", "add + relu"]
    assert torch.equal(model.conv1.weight, stock.conv1.weight)


def test_bad_arguments():
    with pytest.raises(ValueError, match="sync=True"):
        fusedbn.convert(norm(), process_group=object())
    for function in (fusedbn.convert, fusedbn.revert, fusedbn.explain):
        with pytest.raises(TypeError, match="not dict"):
            function({})


@pytest.mark.parametrize("inputs", [(), (example(),)])
def test_explain_gives_reasons_and_changes_nothing(inputs):
    stock, model = pair(nn.Sequential(blocks.Gated(blocks.Excite()), nn.Dropout(), blocks.NormAct(nn.ReLU())))
    before, random_state = classes(model), torch.get_rng_state()
    assert str(fusedbn.explain(model, *inputs)).splitlines() == [
        "0.bn  BatchNorm         followed by a test or a look-up that may run code",
        "2     BatchNorm + relu",
        "",
        "1 x BatchNorm, 1 x BatchNorm + relu",
    ]
    assert classes(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert "call convert()" in str(fusedbn.explain(stock, *inputs))
