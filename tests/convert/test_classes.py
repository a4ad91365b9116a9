"""No code can tell a converted module by its class, since the class is the stock one."""

import copy
import io
import pickle
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fusedbn
from tests.convert import blocks
from tests.convert.blocks import C, conv, norm
from tests.convert.helpers import assert_same, example, pair, patterns


class FreezesItsNorms(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for module in self.modules():
            if type(module) == nn.BatchNorm1d:  # noqa: E721
                module.eval()
        return self


@pytest.mark.parametrize("sync", [False, True])
def test_a_layer_that_is_frozen_by_its_exact_class_stays_frozen(device, sync):
    model = fusedbn.convert(FreezesItsNorms(nn.BatchNorm1d(1)).to(device), sync=sync).train()
    y = model(torch.tensor([[1.0], [3.0]], device=device))
    assert y.flatten().tolist() == pytest.approx([1, 3], abs=1e-4)


EXACT_TESTS = {
    "is": lambda module: type(module) is nn.BatchNorm2d,
    "__class__": lambda module: module.__class__ in {nn.BatchNorm2d: 1},
    "home": lambda module: type(module).__module__ == "torch.nn.modules.batchnorm",
    "block": lambda module: type(module) is blocks.Residual,
    "container": lambda module: type(module) is nn.Sequential and len(module) == 2,
}


@pytest.mark.parametrize("name", EXACT_TESTS)
def test_code_outside_the_model_finds_the_exact_classes(device, name):
    stock, converted = pair(nn.Sequential(blocks.Residual(project=True)))
    for model in (stock, converted):
        found = list(filter(EXACT_TESTS[name], model.modules()))
        assert found
        for module in found:
            module.register_forward_hook(lambda _, inputs, output: output * 2)
    assert_same(stock, converted, device=device)


class ExactClass(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x) * (2 if type(layer) in (nn.BatchNorm2d, blocks.Residual) else 1)
        return x


class OwnClass(blocks.Residual):
    def forward(self, x):
        return super(type(self), self).forward(x)

    def train(self, mode=True):
        return super(type(self), self).train(mode)


class OwnCall(blocks.Residual):
    def __call__(self, x):
        return super().__call__(x) * 2


class WatchesSubclasses(blocks.Residual):
    def __init_subclass__(cls):
        raise TypeError("it is final")


@pytest.mark.parametrize(
    "build", [lambda: ExactClass(blocks.Residual()), OwnClass, OwnCall, WatchesSubclasses]
)
def test_classes_that_look_at_classes_are_fused(device, build):
    stock, converted = pair(nn.Sequential(build()))
    assert patterns(converted) == ["relu", "add + relu"]
    assert_same(stock, converted, device=device)


class Counts(blocks.Residual):
    gain: ClassVar = 1
    calls: ClassVar = 0

    @classmethod
    def set_gain(cls, gain):
        cls.gain = gain

    def forward(self, x):
        type(self).calls += 1
        return super().forward(x) * self.gain


def test_class_attributes_are_set_on_the_models_own_class(device, monkeypatch):
    for name in ("gain", "calls"):
        monkeypatch.setattr(Counts, name, getattr(Counts, name))
    stock, converted = pair(Counts())
    converted.set_gain(3)
    assert_same(stock, converted, device=device)
    assert (Counts.gain, Counts.calls, Counts.__subclasses__()) == (3, 4, [])


@pytest.mark.parametrize("sync", [False, True])
def test_loading_with_only_the_models_classes_allowed(device, sync):
    stock, converted = pair(
        nn.Sequential(blocks.Residual(project=True), blocks.NormAct(nn.ReLU())), sync=sync
    )
    torch.save(converted, file := io.BytesIO())
    with torch.serialization.safe_globals(list({type(module) for module in stock.modules()})):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert patterns(loaded) == patterns(converted)
    assert_same(stock, loaded, device=device)
    assert pickle.loads(pickle.dumps(type(converted[0]))) is blocks.Residual


def test_the_pickles_constructor_makes_only_modules():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        fusedbn._convert.unpickle(dict, False)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_opacus_refuses_a_converted_model(sync, alone):
    opacus = pytest.importorskip("opacus")
    layer = nn.BatchNorm2d(C, track_running_stats=False)
    model = nn.Sequential(conv(), layer, nn.ReLU())
    fusedbn.convert(layer if alone else model, sync=sync)
    with pytest.raises(opacus.validators.errors.UnsupportedModuleError, match="BatchNorm"):
        opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(example()), batch_size=2),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )


def test_weight_decay_groups_after_sync():
    classes = tuple(kind for name, kind in vars(nn).items() if "Norm" in name)

    def exempt(model):
        return [name for name, module in model.named_modules() if isinstance(module, classes)]

    stock = nn.Sequential(blocks.network(), nn.BatchNorm1d(C), nn.BatchNorm3d(C), fusedbn.SyncBatchNorm(C))
    expected = exempt(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock)))
    assert exempt(fusedbn.convert(stock, sync=True)) == expected
    assert len(expected) == 18


@pytest.mark.may_use_aten
def test_timm_freezes_every_synchronised_layer(device):
    timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")
    stock, converted = pair(torchvision.models.resnet18(), sync=True)
    for model in (nn.SyncBatchNorm.convert_sync_batchnorm(stock), converted):
        timm.utils.freeze(model)
        assert sum(isinstance(m, torchvision.ops.FrozenBatchNorm2d) for m in model.modules()) == 20
    x = example((2, 3, 32, 32)).to(device)
    torch.testing.assert_close(converted.to(device, x.dtype)(x), stock.to(device, x.dtype)(x))


class Positive(nn.Module):
    def forward(self, x):
        return x.exp()


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_that_is_parametrized_after_conversion(device, nested, sync):
    stock, converted = pair(nn.Sequential(norm(), nn.ReLU()) if nested else norm(), sync=sync)
    for model in (stock, converted):
        parametrize.register_parametrization(model[0] if nested else model, "weight", Positive())
    twin = copy.deepcopy(converted)
    assert_same(copy.deepcopy(stock), copy.deepcopy(converted), device=device)

    layer = fusedbn.revert(converted)[0] if nested else fusedbn.revert(converted)
    assert not any(base.__module__.startswith("fusedbn") for base in type(layer).__mro__)
    assert not isinstance(layer, fusedbn.BatchNorm2d | fusedbn.SyncBatchNorm)
    assert isinstance(twin[0] if nested else twin, fusedbn.SyncBatchNorm if sync else fusedbn.BatchNorm2d)
    assert_same(stock, converted, device=device)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is (nn.SyncBatchNorm if sync else nn.BatchNorm2d)
