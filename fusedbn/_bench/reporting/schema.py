"""What a result file must hold for it to be printed and drawn. Other keys are left alone."""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Leaf(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


TEXT = Leaf("text", lambda value: isinstance(value, str))
NUMBER = Leaf("a number", _is_number)
POSITIVE = Leaf("a positive number", lambda value: _is_number(value) and value > 0)
MAYBE_INFINITE = Leaf("a number or null", lambda value: value is None or _is_number(value))
FLAG = Leaf("true, false or null", lambda value: value is None or isinstance(value, bool))
STATUS = Leaf(
    "correct, wrong, error or skipped", lambda value: value in ("correct", "wrong", "error", "skipped")
)

# A list holds the form of its items. In a dictionary, "key?" may be absent, and "*" is every other key.
# A function chooses the form for a value.
VERSION = {"format_version": POSITIVE}
_TIMES = {"median": POSITIVE, "q1": NUMBER, "q3": NUMBER}
_CONTENDER = {"wall_us": _TIMES, "device_us?": _TIMES, "peak_bytes?": NUMBER, "first_step_seconds?": NUMBER}
_ERROR = {"largest": MAYBE_INFINITE}
_VERDICT = {
    "failures": [TEXT],
    "allclose?": FLAG,
    "checks?": [{"error": _ERROR, "reference_error": _ERROR, "share_of_limit": MAYBE_INFINITE}],
}
_TIMING = {"method": TEXT, "contenders": {"ours": _CONTENDER, "*": _CONTENDER}, "ratios": {"*": POSITIVE}}
_RESULT = {
    **dict.fromkeys(("kind", "group", "name"), TEXT),
    **_VERDICT,
    "status": STATUS,
    "notes": [TEXT],
    "timing": {"*": _TIMING},
    "tf32?": _VERDICT,
    "allclose_of?": {"*": FLAG},
    "accuracy?": {"*": dict.fromkeys(("dweight_ulp", "dbias_ulp", "forward_error"), MAYBE_INFINITE)},
}
_PROBLEM = _RESULT | {"timing": {"*": _TIMING | {"contenders": {"*": _CONTENDER}}}}
DOCUMENT = {
    "seed": NUMBER,
    "hardware": {"device": TEXT, "name": TEXT},
    "versions": {"fusedbn": TEXT, "torch": TEXT},
    "results": [
        lambda result: _PROBLEM if isinstance(result, dict) and result.get("kind") == "problem" else _RESULT
    ],
}


def faults(value: Any, form: Any, place: str = "") -> Iterator[str]:
    """A sentence for each place where the value does not have the form."""
    form = form(value) if callable(form) else form
    if isinstance(form, list) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from faults(item, form[0], f"{place}[{index}]")
    elif isinstance(form, dict) and isinstance(value, dict):
        prefix = f"{place}." if place else ""
        yield from (f"{prefix}{key} is missing" for key in form if key[-1] not in "?*" and key not in value)
        for key, item in value.items():
            if inner := form.get(key) or form.get(f"{key}?") or form.get("*"):
                yield from faults(item, inner, prefix + key)
    elif not (isinstance(form, Leaf) and form.accepts(value)):
        wanted = (
            form.description
            if isinstance(form, Leaf)
            else "a list"
            if isinstance(form, list)
            else "an object"
        )
        yield f"{place or 'its content'} must be {wanted}, but is {json.dumps(value)[:60]}"
