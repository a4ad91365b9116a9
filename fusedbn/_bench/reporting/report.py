"""Prints a result document as tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fusedbn._bench.reporting import results, scores
from fusedbn._bench.reporting.results import Document, Result
from fusedbn._bench.suites.case import format_shape
from fusedbn._bench.suites.grids import GRIDS
from fusedbn._bench.suites.networks import NETWORKS
from fusedbn._bench.suites.tasks import TASKS
from fusedbn._bench.timing.contenders import (
    EAGER_GRAPH,
    EXPORTED,
    FORWARD,
    PEERS,
    TRAINING_STEP,
    WITHOUT_TF32,
)

_STYLES = {
    results.CORRECT: "green",
    results.WRONG: "bold red",
    results.ERROR: "bold red",
    results.SKIPPED: "yellow",
}
_CONTENDERS = ("eager", "compile", "tf32", "ours", "floor")
_STEP_CONTENDERS = {
    "eager": "eager",
    "compile": "torch.compile",
    "ours": "fusedbn.convert",
    "backend_alone": "backend, without Inductor",
    "backend": "backend",
}

WITHOUT_GPU = (
    "This run has no GPU, so none of fusedbn's kernels will be timed. It checks the results of the portable "
    "path, which is made of PyTorch's operations. Its times say nothing of a GPU's."
)

_ALLCLOSE = {True: "accepts", False: "rejects", None: ""}

Cell = str | Text


def mode_name(mode: str) -> str:
    return mode.replace("forward_backward", "forward + backward").replace("_", " ")


def print_list(console: Console) -> None:
    rows = []
    for task in TASKS.values():
        sizes = [f"{i} {name}: {format_shape(shape)}" for i, (name, shape) in enumerate(task.sizes.items())]
        dtype = _type_and_layout(task)
        rows.append(
            [task.name, task.summary, dtype, "\n".join([*sizes, f"  tiny: {format_shape(task.tiny)}"])]
        )
    console.print(_table(["--task", "computes", "dtype", "--size"], rows, numbers=False))
    console.print(
        _table(["--grid", "holds"], [[name, grid.summary] for name, grid in GRIDS.items()], numbers=False)
    )
    rows = [
        [name, f"{recipe.library}", format_shape(recipe.shape), _type_and_layout(recipe)]
        for name, recipe in NETWORKS.items()
    ]
    console.print(_table(["--network", "needs", "--size", "dtype"], rows, numbers=False))


def _type_and_layout(task: Any) -> str:
    return str(task.dtype).removeprefix("torch.") + " NHWC" * task.channels_last


def print_document(console: Console, document: Document) -> None:
    """Speedups are shown only where the kernels ran."""
    versions, on_gpu = document["versions"], document["hardware"]["device"] == "cuda"
    if problems := [result for result in document["results"] if result["kind"] == "problem"]:
        _print_problems(console, problems, on_gpu)
    for name, members in results.groups(document).items():
        if not (members := [member for member in members if member["kind"] != "problem"]):
            continue
        console.rule(Text(name, "bold"), align="left")
        if members[0]["kind"] == "accuracy":
            _print_accuracy(console, members)
        else:
            _print_verdicts(console, members)
        for mode in dict.fromkeys(mode for member in members for mode in member["timing"]):
            if mode == TRAINING_STEP:
                _print_steps(console, members, on_gpu)
            else:
                _print_times(console, members, mode, results.summarise(members).get(mode, {}), on_gpu)
        if name in GRIDS and GRIDS[name].paired:
            _print_growth(console, members)
        _print_remarks(console, members)
    console.rule()
    setting = f"{document['hardware']['name']}, torch {versions['torch']}, fusedbn {versions['fusedbn']}"
    console.print(Text(f"{setting}, seed {document['seed']}"))
    if not on_gpu:
        console.print(
            Text("No CUDA kernel was timed: this run took the portable path, on the CPU.", "yellow")
        )
    statuses = [result["status"] for result in document["results"]]
    counts = [
        Text(f"{statuses.count(status)} {status}", style)
        for status, style in _STYLES.items()
        if status in statuses
    ]
    console.print(Text(", ").join(counts))


def _print_remarks(console: Console, members: Sequence[Result]) -> None:
    for note in dict.fromkeys(note for member in members for note in member["notes"]):
        console.print(Text(note, "yellow"))
    for member in members:
        for failure in member["failures"]:
            console.print(Text.assemble((f"{member['name']}: ", "bold red"), failure))


def _print_problems(console: Console, members: Sequence[Result], on_gpu: bool) -> None:
    """The exported file comes first. Stored results may have fusedbn's other forms too."""
    graphed = ", CUDA\ngraph" * any(member.get("cuda_graph") for member in members)
    columns = {EXPORTED: "exported", "eager": "eager", EAGER_GRAPH: f"eager{graphed}"}
    columns |= {"compile": f"compile{graphed}", "ours": "convert", "backend_alone": "backend\nalone"}
    columns |= {"backend": "backend"}
    # Without a second peer, the second speedup would repeat the first.
    has_more_peers = any(scores.wall_time(member, "compile", EAGER_GRAPH) for member in members)
    baselines = scores.BASELINES if has_more_peers else (scores.BASELINES[0], ())
    rows: list[list[Cell]] = []
    for member in sorted(members, key=scores.natural_order):
        accepted = {EXPORTED: member.get("allclose")} | member.get("allclose_of", {})
        times = [scores.wall_time(member, name) for name in columns]
        replayed = member["timing"].get(FORWARD, {}).get("contenders", {}).get(EXPORTED, {}).get("replayed")
        rows.append(
            [
                f"{member['group']}/{member['name']}"[:30],
                Text(member["status"], _STYLES[member["status"]]),
                *(_ALLCLOSE[accepted.get(name)] for name in (EXPORTED, WITHOUT_TF32, "compile")),
                *(_ratio(scores.speedup(member, peers) if on_gpu else None) for peers in baselines),
                *(f"{value:.0f}" if value else "" for value in times),
                "" if replayed is None else "yes" if replayed else "no",
            ]
        )
    groups = {
        name: [m for m in members if m["group"] == name] for name in sorted({m["group"] for m in members})
    }
    for name, group in [*groups.items(), *[("all", list(members))] * (len(groups) > 1)]:
        timed = sum(bool(scores.speedup(member, PEERS)) for member in group)
        if on_gpu and len(members) > 1 and timed:
            means = [_ratio(scores.mean_speedup(group, peers)) for peers in baselines]
            rows.append([f"{name}: geometric mean of {timed}", *[""] * 4, *means, *[""] * (len(columns) + 1)])
    verdicts = ["our\nverdict", "KernelBench's\nverdict", "without\nTF32", "on\ncompile"]
    headers = [
        "exported file",
        *verdicts,
        "over\neager",
        "over the\nbest peer",
        *columns.values(),
        "replayed",
    ]
    title = "Forward in training mode, with gradients on: " + "speedups, and " * on_gpu + "time in µs"
    console.print(_table(headers, rows, title))
    thresholds = (
        (0, 1, 1.5, 2) if on_gpu and any(scores.wall_time(member, "eager") for member in members) else (0,)
    )
    for by_allclose, verdict in {False: "are correct", True: "KernelBench's allclose accepts too"}.items():
        shares = ", ".join(f"fast_{p} = {scores.fast_p(members, p, by_allclose):.0%}" for p in thresholds)
        console.print(Text(f"Exported files that {verdict}, and over p times as fast as eager: {shares}"))
    _print_remarks(console, members)


def _table(
    headers: Sequence[str], rows: Iterable[Sequence[Cell]], title: str = "", numbers: bool = True
) -> Table:
    """Columns that are empty throughout are left out."""
    rows = list(rows)
    kept = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    table = Table(
        title=Text(title, "table.title") if title else None,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for index in kept:
        table.add_column(headers[index], justify="right" if index and numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text.assemble(row[index]) for index in kept))
    return table


def _number(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)


def _verdict_cells(result: Result) -> list[Cell]:
    checks = result.get("checks")
    if not checks:
        return ["", "", "", _ALLCLOSE[result.get("allclose")]]
    shares = [check["share_of_limit"] for check in checks]
    return [
        _number(checks[0]["error"]["largest"], ".1e"),
        _number(checks[0]["reference_error"]["largest"], ".1e"),
        _number(None if None in shares else max(shares), ".3g"),
        _ALLCLOSE[result.get("allclose")],
    ]


def _print_verdicts(console: Console, members: Sequence[Result]) -> None:
    rows: list[list[Cell]] = []
    for member in members:
        rows.append(
            [member["name"], Text(member["status"], _STYLES[member["status"]]), *_verdict_cells(member)]
        )
        if tf32 := member.get("tf32"):
            rows.append(
                ["  eager with TF32", "wrong" if tf32["failures"] else "correct", *_verdict_cells(tf32)]
            )
    headers = [
        "case",
        "verdict",
        "output\nerror",
        "eager's\nerror",
        "worst error\n/ its limit",
        "KernelBench\nallclose",
    ]
    is_narrow_network = members[0]["kind"] == "network" and members[0].get("dtype") != "float32"
    oracle = "float32" if is_narrow_network and "gradient_limit" in members[0] else "float64"
    console.print(_table(headers, rows, f"Against {oracle}"))


def _time(times: dict[str, float] | None, unit: float = 1.0) -> str:
    if not times:
        return ""
    value = times["median"] / unit
    return f"{value:.{1 if value < 1000 else 0}f} ±{(times['q3'] - times['q1']) / 2 / times['median']:.0%}"


def _ratio(value: float | None) -> str:
    return f"{value:.2f}x" if value else ""


def _print_times(
    console: Console, members: Sequence[Result], mode: str, summary: dict[str, Any], on_gpu: bool
) -> None:
    timed = [(member["name"], member["timing"][mode]) for member in members if mode in member["timing"]]
    on_device = timed[0][1]["method"] != "wall"

    def print_rows(title: str, headers: list[str], cells: list[list[str]], ratios: dict[str, str]) -> None:
        rows = [
            [name, *row, *(_ratio(timing["ratios"].get(key)) for key in ratios)]
            for (name, timing), row in zip(timed, cells, strict=True)
        ]
        if len(timed) > 1 and ratios:
            means = [_ratio(summary.get(key, {}).get("geomean")) for key in ratios]
            rows.append(
                [f"geometric mean of {len(timed)} out of {len(members)}", *[""] * len(headers), *means]
            )
        console.print(
            _table(["case", *headers, *ratios.values()], rows, f"{mode_name(mode).capitalize()}: {title}")
        )

    def column(key: str, names: Sequence[str]) -> list[list[Any]]:
        return [[timing["contenders"].get(name, {}).get(key) for name in names] for _, timing in timed]

    times = [
        [_time(value) for value in row]
        for row in column("device_us" if on_device else "wall_us", _CONTENDERS)
    ]
    ratios = {"speedup": "speedup\n(best peer)", "over_floor": "ours\n/ floor"} if on_gpu else {}
    print_rows(f"{'device' if on_device else 'wall'} time in µs", list(_CONTENDERS), times, ratios)
    if "peak_bytes" not in timed[0][1]["contenders"]["ours"]:
        return
    names = ("eager", "compile", "ours")
    walls = [[_time(value) if on_device else "" for value in row] for row in column("wall_us", names)]
    peaks = [
        [f"{value / 2**20:.1f}" if value else "" for value in row] for row in column("peak_bytes", names)
    ]
    print_rows(
        "wall time and peak memory" if on_device else "peak memory",
        [f"{name}\n{label}" for label in ("µs", "MiB") for name in names],
        [wall + peak for wall, peak in zip(walls, peaks, strict=True)],
        ({"wall_over_eager": "wall\n/ eager"} if on_device else {})
        | {"memory_over_eager": "memory\n/ eager"},
    )


def _print_steps(console: Console, members: Sequence[Result], on_gpu: bool) -> None:
    headers = ["contender", "device\nms", "speedup\n(best peer)", "wall\nms", "speedup\n(best peer)"]
    for member in (member for member in members if TRAINING_STEP in member["timing"]):
        entries, rows = member["timing"][TRAINING_STEP]["contenders"], []
        for name in (name for name in _STEP_CONTENDERS if name in entries):
            entry, row = entries[name], [_STEP_CONTENDERS[name]]
            for key in ("device_us", "wall_us"):
                peers = [entries[peer][key]["median"] for peer in PEERS if key in entries.get(peer, {})]
                speedup = min(peers) / entry[key]["median"] if on_gpu and peers and key in entry else None
                row += [_time(entry.get(key), 1e3), _ratio(speedup)]
            peak, first = entry.get("peak_bytes"), entry.get("first_step_seconds")
            rows.append([*row, f"{peak / 2**30:.2f}" if peak else "", f"{first:.1f}" if first else ""])
        title = f"Training step: {member['name']}"
        console.print(_table([*headers, "peak\nGiB", "first step\ns"], rows, title))


def _print_growth(console: Console, members: Sequence[Result]) -> None:
    rows = []
    for small, large in zip(members[::2], members[1::2], strict=False):
        for mode in (mode for mode in small["timing"] if mode in large["timing"]):
            before, after = (member["timing"][mode]["contenders"]["ours"] for member in (small, large))
            memory = after.get("peak_bytes", 0) / before["peak_bytes"] if before.get("peak_bytes") else None
            time = results.median(after) / results.median(before)
            rows.append([small["name"], mode_name(mode), _ratio(time), _ratio(memory)])
    if rows:
        console.print(
            _table(["case", "mode", "time", "memory"], rows, "Growth of ours at ten times the batch")
        )


def _print_accuracy(console: Console, members: Sequence[Result]) -> None:
    rows: list[list[Cell]] = []
    for member in members:
        first: list[Cell] = [member["name"], Text(member["status"], _STYLES[member["status"]])]
        if "accuracy" not in member:
            rows.append([*first, "", "", "", ""])
        for name, errors in member.get("accuracy", {}).items():
            ulps = [_number(errors[key], ",.2f") for key in ("dweight_ulp", "dbias_ulp")]
            rows.append([*first, name, *ulps, _number(errors["forward_error"], ".1e")])
            first = ["", ""]
    headers = ["case", "verdict", "kernels", "dweight\nulp", "dbias\nulp", "forward on\nN(10000, 1)"]
    console.print(_table(headers, rows, "Largest error against float64"))
