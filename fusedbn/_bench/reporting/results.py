"""The JSON document of a run. Everything that is printed or drawn is read from it."""

import datetime
import json
import math
import os
import platform
import statistics
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fusedbn
from fusedbn._bench.reporting import schema
from fusedbn._bench.suites.case import UsageError
from fusedbn._bench.timing.contenders import BACKENDS, EXPORTED, PEERS

FORMAT_VERSION = 1
CORRECT, WRONG, ERROR, SKIPPED = "correct", "wrong", "error", "skipped"

Result = dict[str, Any]
Document = dict[str, Any]


class Failure(Exception):
    """An error in the words of a verdict. Unlike most exceptions, it can pass between processes."""

    def __init__(self, sentence: str, trace: str = "") -> None:
        super().__init__(sentence, trace)

    def __str__(self) -> str:
        return self.args[0]

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, Failure):
            return error
        return Failure(f"raises {brief(error)}", "".join(traceback.format_exception(error)))


def new_document(device: torch.device, seed: int) -> Document:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "format_version": FORMAT_VERSION,
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "seed": seed,
        "hardware": {
            "device": device.type,
            "name": gpu.name if gpu else f"{platform.machine()} CPU",
            "capability": f"{gpu.major}.{gpu.minor}" if gpu else None,
            "memory_bytes": gpu.total_memory if gpu else None,
            "cpu_cores": os.cpu_count(),
        },
        "versions": {
            "fusedbn": fusedbn.__version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version() if gpu else None,
            "python": platform.python_version(),
        },
        "results": [],
        "summary": {},
    }


def new_result(identity: Result, status: str = CORRECT, failures: Sequence[str] = ()) -> Result:
    return {**identity, "status": status, "failures": list(failures), "notes": [], "timing": {}}


def record_error(result: Result, error: BaseException) -> None:
    result["status"], result["timing"] = ERROR, {}
    sentence, trace = Failure.of(error).args
    result["failures"].append(sentence)
    if trace:
        result["traceback"] = trace


def brief(error: BaseException) -> str:
    """The exception's first line, and a compiler's error lines if it quotes any."""
    first, *rest = str(error).strip().splitlines() or [""]
    quoted = [line.strip() for line in rest if "error:" in line.lower() or "error #" in line][:3]
    return "\n".join(line[:300] for line in [f"{type(error).__name__}: {first}", *quoted])


def median(entry: dict[str, Any]) -> float:
    """Device time where it was measured, and wall time otherwise."""
    return (entry.get("device_us") or entry["wall_us"])["median"]


def ratios(contenders: dict[str, Any]) -> dict[str, float]:
    if "ours" not in contenders:  # A problem has its exported file instead.
        times = {name: median(entry) for name, entry in contenders.items()}
        exported = times.pop(EXPORTED)
        return {f"{EXPORTED}_speedup": min(times.values()) / exported} if times else {}
    ours = median(contenders["ours"])
    found = {f"speedup_over_{name}": median(contenders[name]) / ours for name in PEERS if name in contenders}
    if found:
        found["speedup"] = min(found.values())
        best = found["speedup"] * ours
        found |= {
            f"{name}_speedup": best / median(contenders[name]) for name in BACKENDS if name in contenders
        }
    if "floor" in contenders:
        found["over_floor"] = ours / median(contenders["floor"])
    if eager := contenders.get("eager"):
        found["wall_over_eager"] = contenders["ours"]["wall_us"]["median"] / eager["wall_us"]["median"]
        if eager.get("peak_bytes"):
            found["memory_over_eager"] = contenders["ours"]["peak_bytes"] / eager["peak_bytes"]
    return found


def groups(document: Document) -> dict[str, list[Result]]:
    found: dict[str, list[Result]] = {}
    for result in document["results"]:
        found.setdefault(result["group"], []).append(result)
    return found


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    """For each mode and ratio: the geometric mean, and the range, over the cases that were timed."""
    values: dict[str, dict[str, list[float]]] = {}
    for result in results:
        for mode, timing in result["timing"].items():
            for name, value in timing["ratios"].items():
                values.setdefault(mode, {}).setdefault(name, []).append(value)
    return {
        mode: {
            name: {"geomean": statistics.geometric_mean(v), "min": min(v), "max": max(v), "cases": len(v)}
            for name, v in columns.items()
        }
        for mode, columns in values.items()
    }


def add(document: Document, result: Result) -> None:
    document["results"].append(_finite(result))
    document["summary"] = {name: summarise(members) for name, members in groups(document).items()}


def save(document: Document, path: Path) -> None:
    write_whole(json.dumps(document, indent=1, allow_nan=False) + "\n", path)


def write_whole(text: str, path: Path) -> None:
    """Replaces the file in one move, so that a run killed at any moment leaves the old text or the new."""
    is_replaceable = os.access(path.parent, os.W_OK) and (path.is_file() or not path.exists())
    if path.is_symlink() or not is_replaceable:
        path.write_text(text, "utf-8")
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, "utf-8")
    partial.replace(path)


def write_into_folder(text: str, path: Path) -> None:
    """Makes the folder too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(text, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def load(path: Path) -> Document:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a result file of this benchmark ({brief(error)})") from error
    fault = next(schema.faults(document, schema.VERSION), None)
    if not fault and (version := document["format_version"]) > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}; a newer fusedbn is needed to read it")
    if fault := fault or next(schema.faults(document, schema.DOCUMENT), None):
        raise UsageError(f"{path} is not a result file of this benchmark: {fault}")
    return document


def _finite(value: Any) -> Any:
    """JSON has no infinity: an error that is not finite is stored as null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
