"""Draws a result document: a layer's times beside the floor, and a network's wall times."""

import importlib.util
from pathlib import Path
from typing import Any

from fusedbn._bench.reporting import results
from fusedbn._bench.reporting.report import mode_name
from fusedbn._bench.reporting.results import Document, Result
from fusedbn._bench.suites.case import UsageError
from fusedbn._bench.timing.contenders import PEERS

_BARS = {
    "eager": ("PyTorch eager", "#b4b9c2"),
    "compile": ("torch.compile", "#6b7a90"),
    "ours": ("fusedbn", "#e8590c"),
    "backend_alone": ("fusedbn's backend, without Inductor", "#f7a35c"),
    "backend": ("fusedbn's backend", "#a61e0d"),
    "eager_graph": ("PyTorch eager, as a CUDA graph", "#8f98a8"),
    "exported": ("fusedbn's exported file", "#5c1004"),
}
_NETWORKS = "whole networks"
_UNITS = {"floor": "the floor", "compile": "torch.compile's", "ours": "ours", "exported": "the file's"}
_SUFFIXES = (".png", ".svg", ".pdf")


def require_plotting(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot needs a file name that ends in {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def draw(document: Document, path: Path) -> bool:
    """One panel for each group that has times, and one for all networks. Returns whether there was any."""
    import matplotlib

    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        return _draw(document, path)


def _draw(document: Document, path: Path) -> bool:
    from matplotlib.figure import Figure

    panels: dict[str, list[Result]] = {}
    for name, members in results.groups(document).items():
        for member in (member for member in members if member["timing"]):
            panels.setdefault(_NETWORKS if member["kind"] == "network" else name, []).append(member)
    if not panels:
        return False
    heights = [1.2 + 0.14 * len(_bars_of(members)) * len(members) for members in panels.values()]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, members) in zip(axes, panels.items(), strict=True):
        _draw_panel(panel, name, members, document["hardware"]["device"] == "cuda")
    hardware = document["hardware"]
    caveat = "" if hardware["device"] == "cuda" else " (portable path: no CUDA kernel was timed)"
    figure.suptitle(f"{hardware['name']}, torch {document['versions']['torch']}{caveat}", fontsize=10)
    legend = {
        label: bar for panel in axes for bar, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=5, fontsize=9, frameon=False
    )
    figure.savefig(path, dpi=130)
    return True


def _bars_of(members: list[Result]) -> list[str]:
    timed = {
        name for member in members for timing in member["timing"].values() for name in timing["contenders"]
    }
    return [name for name in _BARS if name in timed or name in (*PEERS, "ours")]


def _draw_panel(panel: Any, name: str, members: list[Result], on_gpu: bool) -> None:
    mode = list(members[0]["timing"])[-1]
    members = [member for member in members if mode in member["timing"]]
    are_networks = name == _NETWORKS
    rows = [
        {
            contender: entry["wall_us"]["median"] if are_networks else results.median(entry)
            for contender, entry in member["timing"][mode]["contenders"].items()
        }
        for member in members
    ]
    wanted = "compile" if are_networks else "floor"
    unit = next(name for name in (wanted, "ours", "exported") if all(name in row for row in rows))
    names = _bars_of(members)
    pitch = 0.84 / len(names)
    for offset, contender in enumerate(names):
        label, colour = _BARS[contender]
        label = "fusedbn.convert" if are_networks and contender == "ours" else label
        present = [(index, row) for index, row in enumerate(rows) if contender in row]
        if present:
            positions = [index + (offset - (len(names) - 1) / 2) * pitch for index, _ in present]
            lengths = [row[contender] / row[unit] for _, row in present]
            bars = panel.barh(positions, lengths, pitch - 0.01, color=colour, label=label)
            medians = [row[contender] for _, row in present]
            times = [f"{us / 1e3:,.1f} ms" if are_networks else f"{us:,.0f} µs" for us in medians]
            panel.bar_label(bars, times, padding=3, fontsize=7)
    if unit == "floor":
        panel.axvline(1, color="black", linestyle="--", linewidth=1, label="floor")
    title = f"{name}, {mode_name(mode)}"
    if are_networks:
        title += f": wall time, with the compile mode {members[0].get('compile_mode', 'default')}"
    elif on_gpu:
        title += _headline(results.summarise(members).get(mode, {}))
    panel.set_title(title, loc="left", fontsize=11)
    panel.set_yticks(range(len(members)), [member["name"] for member in members], fontsize=8)
    panel.set_xlabel(f"time as a multiple of {_UNITS[unit]} (shorter is faster)")
    panel.set_ylim(len(members) - 0.5, -0.5)
    panel.margins(x=0.08)
    panel.spines[["top", "right"]].set_visible(False)


def _headline(summary: dict[str, Any]) -> str:
    speedup = summary.get("backend_speedup") or summary.get("speedup")
    subject = "the backend, " if "backend_speedup" in summary else ""
    return f": {subject}{speedup['geomean']:.2f}x the best peer (geometric mean)" if speedup else ""
