import contextlib
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedbn
from tests import backends
from tests.convert.helpers import example, pair, patterns, relative_error
from tests.manual import backend_without_inductor
from tests.recipes.support import follow, recipe, run_without_fusedbn


@pytest.fixture
def ultralytics(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.getbasetemp()))
    return pytest.importorskip("ultralytics")


class Flattened(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return torch.cat([leaf.flatten() for leaf in tree_leaves(self.model(x))])


@pytest.mark.parametrize(("name", "fused"), [("yolov8n", 57), ("yolo11n", 77)])
def test_network(ultralytics, name, fused):
    stock, converted = pair(Flattened(ultralytics.YOLO(f"{name}.yaml").model))
    x = example((2, 3, 64, 64))
    assert Counter(patterns(converted))["silu"] == Counter(patterns(converted, x))["silu"] == fused
    assert relative_error(stock, converted, x) < 1e-9
    assert relative_error(stock.eval(), converted.eval(), x) < 1e-9
    with torch.no_grad():  # It looks at the exact class of the head.
        torch.testing.assert_close(converted.model(x, augment=True)[0], stock.model(x, augment=True)[0])


def test_converting_the_wrapper_warns(ultralytics):
    with pytest.warns(UserWarning, match="on_pretrain_routine_end"):
        fusedbn.convert(ultralytics.YOLO("yolov8n.yaml"))


def write_dataset(ultralytics, count=4):
    """Each image is dark noise with one bright box."""
    from PIL import Image

    (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it is downloaded
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    for index in range(count):
        image = torch.randint(128, (64, 64, 3), dtype=torch.uint8)
        (left, top), (width, height) = torch.randint(24, (2,)).tolist(), torch.randint(16, 40, (2,)).tolist()
        image[top : top + height, left : left + width] += 128
        Image.fromarray(image.numpy()).save(f"images/{index}.png")
        box = left + width / 2, top + height / 2, width, height
        Path(f"labels/{index}.txt").write_text(f"0 {' '.join(str(value / 64) for value in box)}\n")
    Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [box]\n")


@pytest.fixture
def settings(ultralytics, kernels):
    write_dataset(ultralytics)
    found = {"data": "data.yaml", "epochs": 1, "imgsz": 64, "batch": 2, "workers": 0, "device": kernels}
    deterministic = torch.are_deterministic_algorithms_enabled()
    yield found | {"amp": False, "plots": False, "project": str(Path.cwd())}
    torch.use_deterministic_algorithms(deterministic)


def record_steps(monkeypatch):
    """A list that is given the images' side, the loss and the first layer's weight at each training step."""
    from ultralytics.nn.tasks import DetectionModel

    steps, loss = [], DetectionModel.loss

    def recorded(self, batch, *arguments):
        found = loss(self, batch, *arguments)
        if self.training:
            weight = self.model[0].conv.weight.detach().clone()
            steps.append((batch["img"].size(-1), found[0].sum().item(), weight))
        return found

    monkeypatch.setattr(DetectionModel, "loss", recorded)
    return steps


@pytest.mark.slow
@pytest.mark.kernel
@pytest.mark.usefixtures("without_tf32")
def test_recipe_with_images_of_varying_sizes(ultralytics, settings, monkeypatch):
    settings |= {"epochs": 4, "imgsz": 96, "multi_scale": 0.34, "nbs": 2, "optimizer": "SGD", "lr0": 1e-4}
    settings |= {"warmup_epochs": 0, "mosaic": 0.0, "val": False}
    steps = record_steps(monkeypatch)
    ultralytics.YOLO("yolo11n.yaml").train(**settings)
    expected = steps.copy()
    steps.clear()
    names, fused = follow("ultralytics", settings=settings)
    assert len(steps) == 8 and len({step[0] for step in steps}) >= 3
    torch.testing.assert_close(*([step[:2] for step in run] for run in (steps, expected)), rtol=1e-3, atol=0)
    moved, stock_moved = (run[-1][2] - run[0][2] for run in (steps, expected))
    assert (moved - stock_moved).norm() < 0.01 * stock_moved.norm()
    assert len(fused) == 81 and sum("silu" in pattern for pattern in fused) == 77
    assert_checkpoints_load_without_fusedbn(names["model"].trainer)


def assert_checkpoints_load_without_fusedbn(trainer):
    for checkpoint in (trainer.best, trainer.last):
        assert b"fusedbn" not in checkpoint.read_bytes()
    run_without_fusedbn(
        f"import ultralytics; ultralytics.YOLO('{checkpoint}').predict('images/0.png', imgsz=64)"
    )


# One of each of YOLO11's convolutional blocks, which Inductor compiles in a minute.
SMALL_YOLO = """
nc: 1
backbone:
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [64, 3, 4]]
  - [-1, 1, C3k2, [64, False]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, SPPF, [64, 5]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [-1, 1, Conv, [64, 1]]
  - [[-1], 1, Detect, [nc]]
"""


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("inductor", [False, True], ids=["alone", "inductor"])
def test_training_in_16_bits_reaches_the_stock_loss(inductor, ultralytics, settings, monkeypatch):
    write_dataset(ultralytics, 64)
    Path("small.yaml").write_text(SMALL_YOLO)
    settings |= {"epochs": 30, "batch": 16, "nbs": 16, "imgsz": 320, "multi_scale": 0.2, "amp": "bf16"}
    settings |= {"optimizer": "AdamW", "lr0": 2e-3, "warmup_epochs": 0, "mosaic": 0.0, "val": False}
    settings |= {"deterministic": False, "cache": True}
    steps = record_steps(monkeypatch)
    ultralytics.YOLO("small.yaml").train(**settings)
    stock_sides, stock_losses, _ = zip(*steps, strict=True)
    steps.clear()

    launches, names = backends.launches(), {"settings": settings}
    torch.compiler.reset()
    with contextlib.nullcontext() if inductor else backend_without_inductor():
        exec(recipe("ultralytics").replace("yolo11n.yaml", "small.yaml"), names)
    sides, losses, _ = zip(*steps, strict=True)
    norms = sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in names["model"].trainer.model.modules())
    assert backends.launches() - launches >= 2 * norms * len(steps)
    assert sides == stock_sides and len(set(sides)) >= 4
    assert losses[0] == pytest.approx(stock_losses[0], rel=0.01)
    end, stock_end = statistics.mean(losses[-20:]), statistics.mean(stock_losses[-20:])
    print(f"loss {losses[0]:.1f} -> {end:.2f}, stock {stock_end:.2f}, sides {sorted(set(sides))}")
    assert stock_end < stock_losses[0] / 2 and end < 1.1 * stock_end
    assert_checkpoints_load_without_fusedbn(names["model"].trainer)
