"""An edited result file is read, or refused with the place of the edit."""

import copy
import io
import json

import pytest
from rich.console import Console

from fusedbn._bench.cli import main
from fusedbn._bench.reporting import report, results
from fusedbn._bench.suites.case import UsageError
from tests.harness.support import ROOT

GONE = object()


@pytest.fixture
def document():
    """Every kind of entry: two timed cases of a paired grid, with a GPU's figures, and an accuracy report."""
    stored = json.loads((ROOT / "tests" / "released" / "results.json").read_text())
    case = next(result for result in stored["results"] if result["timing"])
    accuracy = next(result for result in stored["results"] if result["kind"] == "accuracy")
    case.update(group="scaling", checks=case["checks"][:1], notes=["a note"], failures=["a failure"])
    case["tf32"] = {"failures": [], "allclose": False, "checks": copy.deepcopy(case["checks"])}
    timing = case["timing"]["forward"]
    timing["method"] = "graph"
    for entry in timing["contenders"].values():
        entry.update(device_us=dict(entry["wall_us"]), peak_bytes=1 << 20)
    stored["hardware"]["device"] = "cuda"
    return stored | {"results": [case, copy.deepcopy(case), accuracy]}


def places(value, name=""):
    """For each entry at any depth: its container, its key, and its name."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in list(keys):
        inner = f"{name}[{key}]" if isinstance(key, int) else f"{name}.{key}".lstrip(".")
        yield value, key, inner
        yield from places(value[key], inner)


@pytest.mark.parametrize("edit", [GONE, None, "1.5", 0], ids=["missing", "null", "quoted", "zero"])
def test_every_single_edit_is_read_or_named(edit, document, tmp_path, monkeypatch):
    path, refused = tmp_path / "edited.json", 0
    console = Console(file=io.StringIO())
    monkeypatch.setattr(console, "print", lambda *_: None)  # laying the tables out is slow
    for container, key, name in places(document):
        before = copy.copy(container)
        container.pop(key) if edit is GONE else container.__setitem__(key, edit)
        path.write_text(json.dumps(document))
        try:
            report.print_document(console, results.load(path))
        except UsageError as error:
            refused += 1
            assert f": {name} " in str(error)
        container.clear()
        container.extend(before) if isinstance(container, list) else container.update(before)
    assert refused > 50


def test_an_edited_file_is_drawn_with_its_own_means(document, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    first, second, _ = document["results"]
    first["name"] = r"$\nothing$ [/red]"
    first["timing"]["forward"]["ratios"]["speedup"], second["timing"]["forward"]["ratios"]["speedup"] = 4, 9
    first["timing"]["a_later_mode"] = first["timing"]["forward"]
    (tmp_path / "edited.json").write_text(json.dumps(document))
    assert main(["--from-json", f"{tmp_path}/edited.json", "--plot", f"{tmp_path}/times.svg"]) == 0
    assert "6.00x" in capsys.readouterr().out
    assert "a later mode" in (tmp_path / "times.svg").read_text()


@pytest.mark.parametrize(
    ("text", "place"), [("[]", "its content must be an object"), ('{"a": 1,\n}', "line 2")]
)
def test_a_file_of_another_kind_is_refused(text, place, tmp_path, capsys):
    (tmp_path / "other.json").write_text(text)
    assert main(["--from-json", f"{tmp_path}/other.json"]) == 2
    assert place in capsys.readouterr().err
