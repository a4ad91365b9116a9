"""KernelBench problems, with the ModelNew that is written for each."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedbn._bench.suites.case import UsageError
from fusedbn._bench.suites.tasks import ProblemFile
from fusedbn._bench.suites.user_files import Batch, load_file, read_file
from fusedbn._modelnew.export.modules import ExportError
from fusedbn._modelnew.export.reach import Weights
from fusedbn._modelnew.export.single_file import export_written
from fusedbn._torch import BatchNormBase

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")


class Footprint(NamedTuple):
    """What a forward holds, in elements. All zero where that cannot be told without running it."""

    norms: int = 0
    batch: int = 0
    parameters: int = 0
    largest: int = 0  # of its inputs and results
    total: int = 0


class Problem(ProblemFile):
    def __init__(self, path: Path, batch: int | None = None, cuda_graph: bool = False) -> None:
        super().__init__(path)
        self.batch = None if batch is None else Batch(batch)
        self.cuda_graph = cuda_graph

    def load(self) -> Any:
        return load_file(self.path, *_REQUIRED, batch=self.batch)

    def written(self) -> str:
        """The text of a ModelNew that imports fusedbn."""
        return self._write()[0]

    def _write(self) -> tuple[str, Weights]:
        # These take seconds to import, which no other command needs.
        from fusedbn._modelnew.model_file import write_model
        from fusedbn._modelnew.tracer import CaptureError

        try:
            return write_model(self.load(), read_file(self.path), self.cuda_graph)
        except CaptureError as error:
            raise UsageError(f"cannot write a ModelNew: {error}") from error
        except Exception as error:
            raise UsageError(f"{self.path} gives no ModelNew: {type(error).__name__}: {error}") from error

    def exported(self) -> str:
        """The same as one file that does not import fusedbn."""
        (text, weights), tree = self._write(), ast.parse(read_file(self.path))
        own = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        stores = [target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets]
        own += [node.id for target in stores for node in ast.walk(target) if isinstance(node, ast.Name)]
        try:
            return export_written(text, weights, own)
        except ExportError as error:
            raise UsageError(f"{self.path}: {error}") from error

    def footprint(self) -> Footprint:
        try:
            with torch.device("meta"):
                problem = self.load()
                model, inputs = problem.Model(*problem.get_init_inputs()), problem.get_inputs()
                with _Sizes(inputs) as sizes:
                    model(*inputs)
        except Exception:  # It needs values, or is faulty, which its run will report.
            return Footprint()
        norms = sum(isinstance(layer, BatchNormBase) for layer in model.modules())
        parameters = sum(parameter.numel() for parameter in model.parameters())
        batch = problem.batch_size if type(getattr(problem, "batch_size", None)) is int else 0
        return Footprint(norms, batch, parameters, max(sizes.found, default=0), sum(sizes.found))


class _Sizes(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.found = [value.numel() for value in inputs if isinstance(value, Tensor)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not any(result is argument for argument in args):
            self.found.append(result.numel())
        return result


def find_problems(
    path: Path, only: Sequence[str] | None, batch: int | None, cuda_graph: bool = False
) -> list[Problem]:
    """A file, or those of a folder's problems that have a BatchNorm. None is run."""
    if not path.is_dir():
        if not path.is_file():
            raise UsageError(f"no such file: {path}")
        if only:
            raise UsageError("--only picks among the problems of a folder")
        return [Problem(path.absolute(), batch, cuda_graph)]
    files = [
        file for file in sorted(path.rglob("*.py")) if file.is_file() and _has_batch_norm(read_file(file))
    ]
    if not files:
        raise UsageError(f"{path} holds no problem with a BatchNorm")
    names = {file: f"/{file.relative_to(path).as_posix()}" for file in files}
    for part in only or ():
        if not any(part in name for name in names.values()):
            raise UsageError(f"--only {part} matches none of the {len(files)} problems in {path}")
    return [
        Problem(file.absolute(), batch, cuda_graph)
        for file in files
        if any(part in names[file] for part in only or [""])
    ]


def _has_batch_norm(text: str) -> bool:
    is_problem = all(
        re.search(rf"^((class|def) {name}\b|{name} *=)", text, re.MULTILINE) for name in _REQUIRED
    )
    return is_problem and re.search(r"BatchNorm\w*\b(?! \w)|\bbatch_norm\(", text) is not None
