import copy
from collections import Counter

import pytest
import torch
from torch import nn

from tests.convert.blocks import C, norm
from tests.convert.helpers import assert_same, example, pair, patterns, relative_error
from tests.recipes.support import follow, run_without_fusedbn


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def mobilevit(transformers):
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8, 8, 8, 8, 8, 8, 16], "initializer_range": 0.2}
    return transformers.MobileViTForImageClassification(transformers.MobileViTConfig(**sizes))


class Logits(nn.Sequential):
    def forward(self, x):
        return self[0](pixel_values=x).logits


def test_mobilevit(transformers):
    stock, converted = pair(Logits(mobilevit(transformers)))
    x = example((2, 3, 64, 64))
    assert Counter(patterns(converted))["silu"] == Counter(patterns(converted, x))["silu"] == 25
    assert relative_error(stock, converted, x) < 1e-9
    assert relative_error(stock.eval(), converted.eval(), x) < 1e-9


ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu", "mish": "mish"}
ACTIVATIONS |= {"relu2": "relu", "gelu_python": "", "quick_gelu": "", "linear": ""}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_classes(transformers, name, device):
    stock, converted = pair(nn.Sequential(norm(), transformers.activations.ACT2FN[name]))
    assert patterns(converted) == [ACTIVATIONS[name]]
    assert_same(stock, converted, device=device)


def test_detrs_frozen_layer(transformers, device):
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

    stock, converted = pair(nn.Sequential(DetrFrozenBatchNorm2d(C), nn.ReLU()))
    assert patterns(converted) == ["relu"]
    assert_same(stock, converted, device=device)


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.parametrize("bf16", [False, True])
def test_recipe(transformers, bf16, kernels):
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    stock = transformers.ResNetForImageClassification(config).to(torch.float32 if bf16 else torch.float64)
    images = example((8, 3, 16, 16)).to(stock.dtype)
    dataset = [
        {"pixel_values": image, "labels": i % 2, "unused": "dropped"} for i, image in enumerate(images)
    ]
    settings = {
        "output_dir": "out",
        "max_steps": 2,
        "per_device_train_batch_size": 4,
    }
    settings |= {
        "use_cpu": kernels == "cpu",
        "report_to": [],
        "optim": "sgd",
        "learning_rate": 0.1,
        "bf16": bf16,
    }
    names, fused = follow(
        "The Hugging Face Trainer", model=copy.deepcopy(stock), settings=settings, dataset=dataset
    )
    assert len(fused) == 5
    if not bf16:
        transformers.Trainer(stock, transformers.TrainingArguments(**settings), train_dataset=dataset).train()
        torch.testing.assert_close(names["trainer"].model.state_dict(), stock.state_dict())
        run_without_fusedbn("import transformers as t; t.ResNetForImageClassification.from_pretrained('out')")
