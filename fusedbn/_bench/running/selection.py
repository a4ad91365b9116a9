"""Turns the command line into the list of jobs, and refuses what cannot be run."""

import argparse
import dataclasses
import re
from collections.abc import Iterable, Sequence

import torch

from fusedbn._bench.running import ranks
from fusedbn._bench.running.memory import lack_of_memory
from fusedbn._bench.suites.accuracy import Accuracy, accuracy_cases
from fusedbn._bench.suites.case import Case, Shape, Task, UsageError, format_shape
from fusedbn._bench.suites.grids import GRIDS
from fusedbn._bench.suites.networks import NETWORKS, Network, recipe_for, settings_on_cpu
from fusedbn._bench.suites.problems import Problem
from fusedbn._bench.suites.tasks import TASKS, ProblemFile

Job = Case | Network | Accuracy


def select(args: argparse.Namespace, device: torch.device) -> list[Job]:
    tasks = [TASKS[name] for name in choose("task", args.task, TASKS)]
    if (args.size or args.layout) and not tasks and not args.network:
        raise UsageError("--size and --layout apply to --task and --network")
    if (args.forward_only or (args.dtype and not args.network)) and not tasks and not args.reference:
        raise UsageError(
            "--dtype and --forward-only apply to --task and --reference, and --dtype to --network"
        )
    if args.compile_mode != "default" and (tasks or args.grid or not args.network):
        raise UsageError("--compile-mode applies to --network alone")
    if args.candidate and (
        len(tasks) + bool(args.reference) != 1 or args.grid or args.network or args.accuracy
    ):
        raise UsageError("--candidate needs exactly one --task, or else --reference")
    for path in (args.candidate, args.reference):
        if path and not path.is_file():
            raise UsageError(f"no such file: {path}")
    cases = [
        case_of(task, shape, args, device) for task in tasks for shape in _shapes(task, args.size, device)
    ]
    if args.reference:
        cases.append(case_of(Problem(args.reference.absolute(), args.batch), (), args, device))
    if "all" not in (args.size or ()):
        for case in cases:
            if reason := too_large(case, device):
                raise UsageError(f"{case.group} {case.describe()['name']} {reason}")
    jobs: list[Job] = [*cases]
    for name in choose("grid", args.grid, GRIDS):
        jobs += GRIDS[name].cases(name, device)
    jobs += accuracy_cases(device) if args.accuracy else []
    jobs += _networks(args, device, is_alone=not tasks and not args.reference)
    if not jobs:
        raise UsageError("nothing to run: give --task, --grid, --network or --accuracy (--list shows them)")
    spans_ranks = (
        isinstance(job, Network) or (isinstance(job, Case) and job.task.distributed) for job in jobs
    )
    if ranks.under_torchrun() and not all(spans_ranks):
        raise UsageError("under torchrun, only --network and --task sync_batch_norm can run")
    return jobs


def _networks(args: argparse.Namespace, device: torch.device, is_alone: bool) -> list[Network]:
    """Beside a task or a problem, --size, --dtype and --layout are meant for that."""
    installed = [name for name, recipe in NETWORKS.items() if recipe.is_installed]
    names = [name for given in args.network or () for name in (installed if given == "all" else [given])]
    if args.network and not names:
        raise UsageError("--network all needs a package: pip install torchvision")
    networks = []
    for name in dict.fromkeys(names):
        recipe = recipe_for(name)
        settings = {} if device.type == "cuda" else settings_on_cpu(recipe)
        if is_alone and args.dtype == "float64":
            raise UsageError("a network is timed in float16, bfloat16 or float32")
        if is_alone and args.dtype:
            settings["dtype"] = getattr(torch, args.dtype)
        if is_alone and args.layout:
            settings["channels_last"] = args.layout == "channels_last"
        if is_alone and args.size:
            settings["shape"] = _lengths(args.size[0])
            if not recipe.shape:
                raise UsageError(f"--size does not apply to {name}, which makes its own inputs")
            if len(args.size) > 1 or len(settings["shape"]) != 4:
                raise UsageError(f"a network takes one --size, such as {format_shape(recipe.shape)}")
        if ranks.under_torchrun():
            settings["synchronised"] = True
        networks.append(Network(name, dataclasses.replace(recipe, **settings), device))
    return networks


def choose(what: str, names: Sequence[str] | None, known: Iterable[str]) -> list[str]:
    known = list(known)
    for name in names or ():
        if name != "all" and name not in known:
            raise UsageError(f"unknown {what} {name!r}; the known ones are {', '.join(known)} and all")
    return known if "all" in (names or ()) else list(dict.fromkeys(names or ()))


def parse_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if not match:
        raise UsageError(f"unknown device {name!r}; use cpu, cuda or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise UsageError(f"device {name} is not there: PyTorch sees {torch.cuda.device_count()} CUDA GPUs")
    return torch.device("cuda", index)


def too_large(job: Job, device: torch.device) -> str | None:
    """Says why the job cannot fit, without allocating anything."""
    if is_problem_file(job):
        return None  # its size is known only in the process that runs it
    sharing = ranks.ranks_per_device(device) if isinstance(job, Case) and job.task.distributed else 1
    return lack_of_memory(job.bytes_needed() * sharing, device)


def is_problem_file(job: Job) -> bool:
    return isinstance(job, Case) and isinstance(job.task, ProblemFile)


def case_of(task: Task, shape: Shape, args: argparse.Namespace, device: torch.device) -> Case:
    is_image = len(shape) >= 4
    if args.layout == "channels_last" and not is_image:
        raise UsageError(f"{task.name} {format_shape(shape)} has no channels-last layout")
    return Case(
        task,
        task.name,
        shape,
        getattr(torch, args.dtype) if args.dtype else task.dtype,
        device,
        channels_last=args.layout == "channels_last" if args.layout else task.channels_last,
        gradients=not args.forward_only,
        compile_peer=not task.distributed,
        origin=args.candidate.name if args.candidate else "",
        candidate=args.candidate and args.candidate.absolute(),
    )


def _shapes(task: Task, sizes: Sequence[str] | None, device: torch.device) -> list[Shape]:
    named = {**task.sizes, "tiny": task.tiny} | {str(i): shape for i, shape in enumerate(task.sizes.values())}
    shapes: list[Shape] = []
    for size in sizes or ["0" if device.type == "cuda" else "tiny"]:
        if size == "all":
            shapes += task.sizes.values()
        else:
            shapes.append(named[size] if size in named else _free_shape(task, size))
    return list(dict.fromkeys(shapes))


def _lengths(size: str) -> Shape:
    """None unless all are positive numbers."""
    lengths = re.split("[x,]", size.lower())
    return tuple(map(int, lengths)) if all(n.isdecimal() and int(n) > 0 for n in lengths) else ()


def _free_shape(task: Task, size: str) -> Shape:
    shape = _lengths(size)
    if len(shape) not in task.dimensions:
        raise UsageError(
            f"{task.name} has no size {size!r}; use {', '.join(task.sizes)}, tiny, all, an index below "
            f"{len(task.sizes)}, or positive lengths such as {format_shape(task.tiny)}"
        )
    if task.values_per_channel(shape) < 2:
        raise UsageError(f"size {size} has one value per channel, and training needs more")
    return shape
