"""The command line of `python bench.py` and `fusedbn-bench`."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

import fusedbn
from fusedbn._bench.reporting import plot, report, results
from fusedbn._bench.reporting.results import Document
from fusedbn._bench.running import ranks, selection
from fusedbn._bench.running.jobs import Session
from fusedbn._bench.running.prepare import Say
from fusedbn._bench.running.problem_run import ProblemRun
from fusedbn._bench.running.runner import Options
from fusedbn._bench.suites.case import UsageError
from fusedbn._bench.suites.problems import Problem, find_problems
from fusedbn._bench.suites.tasks import TASKS
from fusedbn._bench.timing.contenders import COMPILE_MODES, PEERS
from fusedbn._modelnew.export.modules import ExportError
from fusedbn._modelnew.export.single_file import export_task

EXIT_CORRECT, EXIT_WRONG, EXIT_USAGE = 0, 1, 2
_PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        return _run(args)
    except UsageError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Checks fusedbn against float64, then times it against eager PyTorch and torch.compile.",
        epilog="Exit status: 0 if everything is correct, 1 if anything is wrong, 2 for bad usage.",
    )

    def several(group: argparse._ArgumentGroup, flag: str, help: str, metavar: str = "NAME") -> None:
        group.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=help)

    what = parser.add_argument_group("what to run")
    what.add_argument("--list", action="store_true", help="show the tasks, sizes, grids and networks")
    several(what, "--task", "tasks, or all")
    several(
        what, "--size", "a task's sizes: a name, an index, all, or lengths such as 3001x4099x5003", "SIZE"
    )
    what.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="the input's type"
    )
    what.add_argument("--layout", choices=["contiguous", "channels_last"], help="the input's memory layout")
    several(what, "--grid", "grids of layers, or all")
    several(what, "--network", "training steps: a listed network, all, a torchvision or timm name, or a file")
    what.add_argument("--accuracy", action="store_true", help="float32 errors beside PyTorch's")

    how = parser.add_argument_group("how")
    how.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    how.add_argument("--seed", type=int, default=0, help="default: 0")
    how.add_argument(
        "--peers",
        nargs="+",
        choices=[*PEERS, "none"],
        help="what to time against; none checks only (default: both on a GPU, eager on a CPU)",
    )
    how.add_argument("--compile-mode", choices=COMPILE_MODES, default="default", help="for a network")
    how.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="processes that compile the peers first"
    )
    how.add_argument("--forward-only", action="store_true", help="neither check nor time the backward")

    judge = parser.add_argument_group("judging your own model (it runs with your rights: this is no sandbox)")
    judge.add_argument("--candidate", type=Path, metavar="FILE", help="a file that defines ModelNew")
    judge.add_argument(
        "--reference",
        type=Path,
        metavar="PATH",
        help="a KernelBench problem. Without --candidate, its ModelNew is written; it may then be a folder",
    )
    judge.add_argument("--batch", type=int, metavar="N", help="shrink a problem's batch_size to N")
    judge.add_argument("--precision", choices=_PRECISIONS, help="KernelBench's name for a problem's --dtype")
    judge.add_argument(
        "--cuda-graph",
        action="store_true",
        help="let a problem's ModelNew replay a CUDA graph, and its peers too",
    )
    several(judge, "--only", "a folder's problems whose paths hold one of these", "TEXT")
    judge.add_argument(
        "--budget", type=float, metavar="SECONDS", help="after this long, time only what is ready, and end"
    )
    judge.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="per case (default: 600)"
    )

    files = parser.add_argument_group("files")
    files.add_argument("--json", type=Path, metavar="FILE", help="write the results, as they arrive")
    files.add_argument("--plot", type=Path, metavar="FILE", help="draw the times (.png, .svg or .pdf)")
    files.add_argument(
        "--from-json", type=Path, metavar="FILE", help="show stored results; --task and --grid pick"
    )
    files.add_argument(
        "--export", type=Path, metavar="PATH", help="write a task's or a problem's ModelNew as one file"
    )
    files.add_argument("--short", action="store_true", help="let a problem's exported file import fusedbn")
    files.add_argument("--force", action="store_true", help="let --export overwrite the file")
    return parser


def _run(args: argparse.Namespace) -> int:
    console = _console()
    if args.list:
        report.print_list(console)
        return EXIT_CORRECT
    if args.precision and (args.dtype or not args.reference):
        raise UsageError("--precision applies to --reference, in place of --dtype")
    args.dtype = _PRECISIONS.get(args.precision, args.dtype)
    _validate(args)
    if args.export and not _writes_models(args):
        return _export(args, console)
    if args.export and not args.json:
        return _export_problems(args, console)
    document = _stored(args) if args.from_json else _measure(args)
    if _is_first_rank():
        report.print_document(console, document)
        if args.plot and not plot.draw(document, args.plot):
            console.print(Text(f"Nothing was timed, so {args.plot} was not drawn.", "yellow"))
    statuses = {result["status"] for result in document["results"]}
    if statuses == {results.SKIPPED}:
        raise UsageError("nothing was ready within --budget" if args.budget else "no case fits in memory")
    return EXIT_WRONG if statuses & {results.WRONG, results.ERROR} else EXIT_CORRECT


def _writes_models(args: argparse.Namespace) -> bool:
    return bool(args.reference) and not args.candidate


def _problems(args: argparse.Namespace) -> list[Problem]:
    return find_problems(args.reference, args.only, args.batch, args.cuda_graph)


def _validate_problems(args: argparse.Namespace) -> None:
    if any(value is not None and not value > 0 for value in (args.batch, args.budget)):
        raise UsageError("--batch and --budget must be positive")
    if not _writes_models(args):
        if args.short or args.cuda_graph or args.only or args.budget or (args.batch and not args.reference):
            raise UsageError(
                "--batch applies to --reference; --short, --cuda-graph, --only and --budget apply to "
                "--reference alone"
            )
        return
    of_others = args.task, args.grid, args.network, args.accuracy, args.size, args.layout, args.from_json
    if any(of_others) or args.compile_mode != "default":
        raise UsageError(
            "--reference without --candidate goes with none of --task, --grid, --network, --accuracy, "
            "--size, --layout, --compile-mode and --from-json"
        )
    if args.short and (not args.export or args.json):
        raise UsageError("--short applies to --export, without --json")
    if args.export and args.plot and not args.json:
        raise UsageError("--export runs nothing unless --json is given, so there is nothing to plot")


def _validate(args: argparse.Namespace) -> None:
    _validate_problems(args)
    if args.jobs < 1 or not args.timeout > 0 or not 0 <= args.seed < 2**63:
        raise UsageError("--jobs and --timeout must be positive, and --seed from 0 to 2**63 - 1")
    if args.peers and "none" in args.peers and len(args.peers) > 1:
        raise UsageError("--peers none goes with no other peer")
    if args.force and not args.export:
        raise UsageError("--force applies to --export")
    if args.from_json and (args.json or args.candidate or args.export):
        raise UsageError("--from-json runs nothing, so it goes with none of --json, --candidate and --export")
    taken = {"--candidate": args.candidate, "--reference": args.reference, "--from-json": args.from_json}
    for flag, path in {"--json": args.json, "--plot": args.plot, "--export": args.export}.items():
        if path is None or (flag == "--export" and _writes_models(args) and args.reference.is_dir()):
            continue
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise UsageError(
                f"cannot write {path}: it must be a file in a folder that exists and is writable"
            )
        for other_flag, other in taken.items():
            if other and _is_same_file(path, other):
                raise UsageError(f"{flag} would overwrite {other}, the file of {other_flag}")
        taken[flag] = path
    if args.plot:
        plot.require_plotting(args.plot)


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _export(args: argparse.Namespace, console: Console) -> int:
    names = selection.choose("task", args.task, TASKS)
    of_a_run = args.grid, args.network, args.accuracy, args.candidate, args.reference, args.json, args.plot
    if len(names) != 1 or any(of_a_run):
        raise UsageError("--export needs exactly one --task, and runs nothing")
    for folder in ("models", "reference"):
        if _is_same_file(args.export, Path(fusedbn.__file__).parent / folder / f"{names[0]}.py"):
            raise UsageError(f"--export would overwrite {args.export}, which the task is made from")
    if args.export.exists() and not args.force:
        raise UsageError(f"{args.export} exists; add --force to overwrite it")
    try:
        text = export_task(names[0])
    except ExportError as error:
        raise UsageError(str(error)) from error
    results.write_whole(text, args.export)
    console.print(Text(f"Wrote {args.export}"))
    return EXIT_CORRECT


def _destinations(args: argparse.Namespace, problems: Sequence[Problem]) -> dict[Problem, Path]:
    """Where --export puts each problem's ModelNew. A folder's problems keep their paths."""
    if not args.export:
        return {}
    paths = dict.fromkeys(problems, args.export)
    if args.reference.is_dir():
        if args.export.is_file():
            raise UsageError(
                f"{args.export} is a file, but the problems of a folder are exported to a folder"
            )
        paths = {
            problem: args.export / problem.path.relative_to(args.reference.absolute()) for problem in problems
        }
    for problem, path in paths.items():
        if _is_same_file(path, problem.path):
            raise UsageError(f"--export would overwrite {path}, the problem itself")
        if path.exists() and not args.force:
            raise UsageError(f"{path} exists; add --force to overwrite it")
    return paths


def _export_problems(args: argparse.Namespace, console: Console) -> int:
    status = EXIT_CORRECT
    for problem, path in _destinations(args, _problems(args)).items():
        try:
            results.write_into_folder(problem.written() if args.short else problem.exported(), path)
            console.print(Text(f"Wrote {path}"), soft_wrap=True)
        except UsageError as error:
            if not args.reference.is_dir():
                raise
            console.print(Text(str(error), "bold red"), soft_wrap=True)
            status = EXIT_WRONG
    return status


def _stored(args: argparse.Namespace) -> Document:
    document = results.load(args.from_json)
    names = [*(args.task or ()), *(args.grid or ()), *(args.network or ()), *["accuracy"] * args.accuracy]
    if wanted := selection.choose("group", names, results.groups(document)):
        document["results"] = [result for result in document["results"] if result["group"] in wanted]
    return document


def _measure(args: argparse.Namespace) -> Document:
    # A fallback must never be timed as a kernel.
    os.environ["FUSEDBN_STRICT"] = "1"
    device = selection.parse_device(args.device)
    if ranks.under_torchrun():
        device = ranks.device_of(device, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    problems = _problems(args) if _writes_models(args) else []
    jobs = [] if problems else selection.select(args, device)
    peers = args.peers or (PEERS if device.type == "cuda" else ["eager"])
    options = Options(
        args.seed, tuple(peer for peer in PEERS if peer in peers), args.timeout, args.compile_mode
    )
    document = results.new_document(device, args.seed)
    if device.type != "cuda" and _is_first_rank():
        print(report.WITHOUT_GPU, file=sys.stderr)
    if args.candidate:
        print(f"{args.candidate} runs with your rights: the subprocess is no sandbox.", file=sys.stderr)
    with _progress() as say:
        if problems:
            cases = [selection.case_of(problem, (), args, device) for problem in problems]
            run = ProblemRun(device, options, args.jobs, say, _destinations(args, problems))
            arriving = run.results(cases, args.budget)
        else:
            arriving = Session(device, options, args.jobs, say).run(jobs)
        for result in arriving:
            results.add(document, result)
            if args.json and _is_first_rank():
                results.save(document, args.json)
    return document


def _is_first_rank() -> bool:
    return not ranks.under_torchrun() or os.environ["RANK"] == "0"


def _console() -> Console:
    # A log file has no width to fit.
    return Console(width=None if sys.stdout.isatty() else 160, highlight=False)


@contextlib.contextmanager
def _progress() -> Iterator[Say]:
    """A spinner on a terminal, and a line for each step in a log."""
    console = Console(stderr=True, highlight=False, quiet=not _is_first_rank())
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    start = time.monotonic()
    # Redraws take the interpreter from the calls being timed, so they are rare.
    spinner = Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    task = spinner.add_task("starting")

    def say(text: str) -> None:
        spinner.update(task, description=text)
        if not console.is_terminal:
            console.print(Text(f"{time.monotonic() - start:5.0f} s  {text}"), soft_wrap=True)

    with spinner:
        yield say
