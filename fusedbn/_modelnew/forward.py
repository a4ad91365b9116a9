"""The body of a written forward: for both modes, any size and any device, with branches where they differ."""

import contextlib
import difflib
import functools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedbn._modelnew.printer import Printer
from fusedbn._modelnew.program import fused_program
from fusedbn._modelnew.spelling import literal
from fusedbn._modelnew.tracer import CaptureError

_KNOWN_MODE = {f"fused.require({mode}, {literal(mode)})" for mode in ("self.training", "not self.training")}


class Forward(NamedTuple):
    statements: list[str]
    settings: dict[str, dict[str, Any]]  # for `Assumptions`
    imports: set[str]
    weights: set[tuple[int, ...]]  # the shapes of the fused products' weights


def write_forward(
    model: nn.Module, inputs: Sequence[Any], names: Sequence[str], unused: set[str], replayed: bool
) -> Forward:
    """`names` are forward's for `inputs`. The tensors need hold no values."""
    forward = Forward([], {}, set(), set())
    write = functools.partial(_for_one_device, forward, model, inputs, names, unused, replayed)
    statements, asks_for_device = write(on_gpu=False)
    if asks_for_device:
        tensor = next(name for name, value in zip(names, inputs, strict=False) if isinstance(value, Tensor))
        on_gpu = write(on_gpu=True)[0]
        statements = [f"on_gpu = {tensor}.is_cuda", *_merged("on_gpu", on_gpu, statements)]
    return forward._replace(statements=statements)


def _for_one_device(
    forward: Forward,
    model: nn.Module,
    inputs: Sequence[Any],
    names: Sequence[str],
    unused: set[str],
    replayed: bool,
    on_gpu: bool,
) -> tuple[list[str], bool]:
    """Adds to `forward` all but the statements. Also says whether the model looks at the device."""
    asked = []

    def statements(inputs: Sequence[Any], training: bool) -> list[str]:
        printer = Printer(fused_program(model.train(training), inputs, unused, on_gpu, replayed), names)
        asked.append(printer.tracer.asks_for_device)
        for path, settings in printer.tracer.settings.items():
            forward.settings.setdefault(path, {}).update(settings)
        forward.imports.update(printer.imports)
        forward.weights.update(printer.weights)
        return printer.statements

    training, evaluating = statements(inputs, True), statements(inputs, False)
    # A fusion may hold at these sizes alone, as when a window just covers a plane.
    for others in _other_sizes(inputs):
        with contextlib.suppress(CaptureError):  # The model itself refuses them.
            if (general := statements(others, True)) != training:
                given = zip(names, inputs, strict=False)
                shapes = {name: tuple(value.shape) for name, value in given if isinstance(value, Tensor)}
                evaluating = _for_any_size(evaluating, statements(others, False), shapes)
                training = _for_any_size(training, general, shapes)
            break
    return _for_both_modes(training, evaluating), any(asked)


def _other_sizes(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """A larger batch of images that are a little larger, twice as large, or as they are."""
    for resize in (lambda size: size + 1, lambda size: 2 * size, lambda size: size):
        yield [_resized(x, resize) if isinstance(x, Tensor) and x.dim() else x for x in inputs]


def _resized(tensor: Tensor, resize: Any) -> Tensor:
    shape = [tensor.size(0) + 1, *tensor.shape[1:2], *map(resize, tensor.shape[2:])]
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device="meta")


def _for_any_size(own: list[str], general: list[str], shapes: dict[str, Any]) -> list[str]:
    def checks(statements: list[str]) -> list[str]:
        return [line.partition(', "')[2] for line in statements if line.startswith("fused.require(")]

    if checks(own) != checks(general):  # The model itself depends on the size, and that is checked.
        return own
    condition = " and ".join(f"{name}.shape == {shape}" for name, shape in shapes.items())
    return [f"usual_size = {condition}", *_merged("usual_size", own, general)]


def _for_both_modes(training: list[str], evaluating: list[str]) -> list[str]:
    training, evaluating = ([s for s in both if s not in _KNOWN_MODE] for both in (training, evaluating))
    return _merged("self.training", training, evaluating)


def _merged(condition: str, first: list[str], second: list[str]) -> list[str]:
    """Statements that are `first` if the condition holds, and `second` if not."""

    def block(header: str, statements: list[str]) -> str:
        return "\n".join([header, *(textwrap.indent(statement, "    ") for statement in statements)])

    merged = []
    for kind, *ends in difflib.SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        ours, theirs = first[ends[0] : ends[1]], second[ends[2] : ends[3]]
        if kind == "equal":
            merged += ours
        elif ours:
            otherwise = [block("else:", theirs)] if theirs else []
            merged.append("\n".join([block(f"if {condition}:", ours), *otherwise]))
        else:
            merged.append(block(f"if not {condition}:", theirs))
    return merged
