import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedbn
from tests.convert.helpers import example, pair, patterns, relative_error
from tests.recipes.support import follow, run_without_fusedbn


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


def write_dataset(ultralytics):
    from matplotlib import font_manager
    from PIL import Image

    # Or it is downloaded.
    shutil.copy(font_manager.findfont("DejaVu Sans"), ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf")
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for index in range(4):
        Image.fromarray(torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()).save(
            f"images/{index}.png"
        )
        Path(f"labels/{index}.txt").write_text("0 0.5 0.5 0.6 0.6\n")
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
    for checkpoint in (names["model"].trainer.best, names["model"].trainer.last):
        assert b"fusedbn" not in checkpoint.read_bytes()
    run_without_fusedbn(
        f"import ultralytics; ultralytics.YOLO('{checkpoint}').predict('images/0.png', imgsz=64)"
    )
