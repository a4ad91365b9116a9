"""The fusions that a long file holds. A call is right without any producer, and only slower."""

import ast
import math
from collections.abc import Callable, Collection
from typing import Any

from fusedbn._fusions import catalogue, depthwise
from fusedbn._fusions.conv1x1 import MAX_INPUTS
from fusedbn._fusions.stem import MOST_CHANNELS

Weights = Collection[tuple[int, ...]]  # the shapes of the fused products' weights

_NEVER = "def never(*arguments):\n    return False\n\n\n"
# For the modules that are called by name, and not through the catalogue: what stands in for each.
_STAND_INS = {
    "fusedbn._ops.linear": "from torch.nn.functional import linear, linear as linear_product",
    "fusedbn._fusions.conv1x1": f"{_NEVER}MAX_INPUTS = 0\nserves = takes_as_it_is = with_projection = never",
    "fusedbn._fusions.conv1d": f"{_NEVER}takes_1x1 = takes_depthwise = never",
    "fusedbn._fusions.cat": "normalize_parts = None",
}


def for_any_model() -> dict[str, str]:
    """Texts that take the place of the library's modules."""
    return _catalogue(catalogue.PRODUCERS, catalogue.LOADERS, catalogue.CONSUMERS)


def for_written(text: str, weights: Weights) -> dict[str, str]:
    """The same for a written file. That defers only for a depthwise convolution, and stores every `cat`."""
    keywords = {node.arg for node in ast.walk(ast.parse(text)) if isinstance(node, ast.keyword)}
    reached = {name for shape in weights for name in _modules_for(shape)}
    producers = [produce for produce in catalogue.PRODUCERS if produce.__module__ in reached]
    consumers = {keyword: run for keyword, run in catalogue.CONSUMERS.items() if keyword in keywords}
    absent = {name: stand_in for name, stand_in in _STAND_INS.items() if name not in reached}
    loaders = [depthwise.load] if depthwise.__name__ in reached and "defer_for" in keywords else []
    return absent | _catalogue(producers, loaders, consumers)


def _modules_for(shape: tuple[int, ...]) -> list[str]:
    outputs, inputs, *window = shape
    is_1x1, is_depthwise = math.prod(window) == 1 and inputs % 8 == outputs % 8 == 0, inputs == 1
    is_stem = len(window) == 2 and inputs <= MOST_CHANNELS
    is_1d = len(window) == 1 and (window == [1] or is_depthwise)
    takes = {
        "_ops.linear": not window,
        "_fusions.conv1x1": (is_1x1 and (window or inputs <= MAX_INPUTS)) or is_stem or is_1d,
        "_fusions.stored1x1": is_1x1 and len(window) > 1,
        "_fusions.stem": is_stem,
        "_fusions.depthwise": is_1d or (is_depthwise and len(window) == 2),
        "_fusions.conv1d": is_1d,
    }
    return [f"fusedbn.{name}" for name in takes if takes[name]]


def _catalogue(producers: list[Any], loaders: list[Any], consumers: dict[str, Any]) -> dict[str, str]:
    """With its tables written out, so that the file takes no fusion's matching along."""

    def name(function: Callable[..., Any]) -> str:
        return f"{function.__module__}.{function.__name__}"

    lines = [
        "import fusedbn\n",
        f"PRODUCERS = [{', '.join(map(name, producers))}]",
        f"LOADERS = [{', '.join(map(name, loaders))}]",
        f"CONSUMERS = {{{', '.join(f'{keyword!r}: {name(run)}' for keyword, run in consumers.items())}}}\n",
    ]
    return {catalogue.__name__: "\n".join(lines)}
