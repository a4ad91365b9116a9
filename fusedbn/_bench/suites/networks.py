"""The networks whose training step is timed: the listed ones, a library's by name, or a user's file."""

import importlib.util
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._bench.reporting.results import Result
from fusedbn._bench.suites.case import Shape, UsageError, format_shape
from fusedbn._bench.suites.user_files import load_file, seed_everything

_SHAPE_ON_CPU = (4, 3, 64, 64)
_ROW_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _from_torchvision(name: str) -> nn.Module:
    build = importlib.import_module("torchvision.models").get_model_builder(name)
    has_backbone = "weights_backbone" in inspect.signature(build).parameters  # which it would download
    return build(weights_backbone=None) if has_backbone else build()


def _from_timm(name: str) -> nn.Module:
    return importlib.import_module("timm").create_model(name)


def _from_ultralytics(name: str) -> nn.Module:
    os.environ.setdefault("YOLO_OFFLINE", "true")
    return importlib.import_module("ultralytics.nn.tasks").DetectionModel(f"{name}.yaml", verbose=False)


def _frozen_backbone(name: str) -> nn.Module:
    backbones = importlib.import_module("torchvision.models.detection.backbone_utils")
    return backbones.resnet_fpn_backbone(backbone_name=name, weights=None, trainable_layers=3)


def _load(path: str) -> Any:
    return load_file(Path(path), "Model", "get_inputs", "get_init_inputs")


def _from_file(path: str) -> nn.Module:
    return _load(path).Model(*_load(path).get_init_inputs())


@dataclass(frozen=True)
class Recipe:
    library: str | None
    build: Callable[[str], nn.Module]
    model: str
    shape: Shape  # none for a file, which makes its own inputs
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    synchronised: bool = False

    @property
    def is_installed(self) -> bool:
        return self.library is None or importlib.util.find_spec(self.library) is not None


def _torchvision(model: str, batch: int, side: int = 224, **settings: Any) -> Recipe:
    return Recipe("torchvision", _from_torchvision, model, (batch, 3, side, side), **settings)


NETWORKS = {
    "resnet50": _torchvision("resnet50", 256),
    "efficientnet_b0": Recipe("timm", _from_timm, "efficientnet_b0", (128, 3, 224, 224)),
    "mobilenet_v2": _torchvision("mobilenet_v2", 128),
    "resnet18": _torchvision("resnet18", 32, channels_last=False),
    "densenet121": _torchvision("densenet121", 64),
    "yolo11s": Recipe("ultralytics", _from_ultralytics, "yolo11s", (32, 3, 640, 640), torch.float16),
    "deeplabv3_resnet50": _torchvision("deeplabv3_resnet50", 8, 520, dtype=torch.float16),
    "resnet50_fpn": Recipe("torchvision", _frozen_backbone, "resnet50", (4, 3, 800, 1088), torch.float16),
    "resnet50_sync": _torchvision("resnet50", 64, synchronised=True),
}


def recipe_for(name: str) -> Recipe:
    """A listed name, a Python file, or a library's name, with or without `torchvision:` or `timm:`."""
    if name in NETWORKS:
        if not NETWORKS[name].is_installed:
            raise UsageError(f"--network {name} needs a package: pip install {NETWORKS[name].library}")
        return NETWORKS[name]
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise UsageError(f"no such file: {name}")
        return Recipe(None, _from_file, str(Path(name).absolute()), ())
    library, _, model = name.rpartition(":")
    if library in ("", "torchvision") and importlib.util.find_spec("torchvision"):
        models = importlib.import_module("torchvision.models")
        if model in models.list_models(models):
            return _torchvision(model, 64, 299 if model == "inception_v3" else 224)
        if model in models.list_models(models.segmentation):
            return _torchvision(model, 8, 520)
    if library in ("", "timm") and importlib.util.find_spec("timm"):
        timm = importlib.import_module("timm")
        if timm.is_model(model):
            size = getattr(timm.get_pretrained_cfg(model), "input_size", (3, 224, 224))
            return Recipe("timm", _from_timm, model, (64, *size))
    raise UsageError(
        f"unknown network {name!r}; give {', '.join(NETWORKS)}, all, a .py file, or the name of a classifier "
        "or a segmenter in torchvision or timm, which must be installed"
    )


def settings_on_cpu(recipe: Recipe) -> dict[str, Any]:
    """Most CPUs emulate 16-bit convolutions, very slowly."""
    return {"dtype": torch.float32, "shape": _SHAPE_ON_CPU if recipe.shape else ()}


@dataclass(frozen=True)
class Network:
    name: str
    recipe: Recipe
    device: torch.device

    def describe(self) -> Result:
        recipe, dtype = self.recipe, str(self.recipe.dtype).removeprefix("torch.")
        words = [self.name, format_shape(recipe.shape), dtype, "NHWC" * recipe.channels_last]
        return {
            "kind": "network",
            "group": self.name,
            "name": " ".join(filter(None, words)),
            "shape": list(recipe.shape),
            "dtype": dtype,
        }

    def in_type(self, dtype: torch.dtype) -> "Network":
        return replace(self, recipe=replace(self.recipe, dtype=dtype))

    def bytes_needed(self) -> int:
        return (14 if self.device.type == "cuda" and self.name in NETWORKS else 2) << 30

    def stock(self, seed: int) -> nn.Module:
        """Without random masks, with which no two forms could be compared."""
        if self.recipe.library is None:
            _load(self.recipe.model)  # It must not run between the seed and its use.
        seed_everything(seed)
        model = self.recipe.build(self.recipe.model).to(self.device)
        for layer in model.modules():
            kind = type(layer).__name__
            if "Dropout" in kind or kind == "StochasticDepth":
                layer.p = 0.0  # type: ignore[assignment]
            for rate in ("drop_prob", "drop_rate"):  # timm's, and torchvision's DenseNet's
                if isinstance(getattr(layer, rate, None), float):
                    setattr(layer, rate, 0.0)
        for parameter in model.parameters():
            parameter.data = self._laid_out(parameter.data)
        return model

    def inputs(self, shape: Shape = ()) -> list[Any]:
        if self.recipe.library is None:
            values = _load(self.recipe.model).get_inputs()
        else:
            shape = shape or self.recipe.shape
            # Images of noise alone would all pool to the same features. So each has a colour of its own.
            colours = torch.randn(*shape[:2], *[1] * (len(shape) - 2), device=self.device)
            values = [torch.randn(shape, device=self.device).add_(colours)]
        return [self._laid_out(v.to(self.device)) if isinstance(v, Tensor) else v for v in values]

    def autocast(self) -> torch.autocast:
        is_narrow = self.recipe.dtype.itemsize == 2
        return torch.autocast(self.device.type, self.recipe.dtype if is_narrow else None, enabled=is_narrow)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if self.recipe.channels_last and tensor.dim() in _ROW_FORMATS:
            return tensor.to(memory_format=_ROW_FORMATS[tensor.dim()])
        return tensor
