"""Recognises a frozen BatchNorm, which spells out its arithmetic, as those of torchvision and DETR do."""

import ast
import copy
from typing import Any, NamedTuple

from fusedbn._convert import analysis
from fusedbn._convert.analysis import Method

# Capitals stand for the input, the mean, the variance, the weight, the bias and eps.
_WIDE = ".reshape(1, -1, 1, 1)"
_SCALE, _WIDE_SCALE = "(W * (V + E).rsqrt())", f"(W{_WIDE} * (V{_WIDE} + E).rsqrt())"
_WIDE_FIRST = f"X * {_WIDE_SCALE} + (B{_WIDE} - M{_WIDE} * {_WIDE_SCALE})"
_WIDE_LAST = f"X * {_SCALE}{_WIDE} + (B - M * {_SCALE}){_WIDE}"
_FORMS = [ast.parse(text, mode="eval").body for text in (_WIDE_FIRST, _WIDE_LAST)]


class FrozenNorm(NamedTuple):
    length: int  # Of the method's first statements, which compute it.
    operands: list[ast.expr]  # The input, the arguments of F.batch_norm from running_mean to bias, and eps.


def find_frozen_norm(method: Method) -> FrozenNorm | None:
    """The normalisation with which the method starts, if those statements do nothing else."""
    body = method.definition.tree.body
    values = _Values()
    for length, statement in enumerate(body, start=1):
        match statement:
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Assign(targets=[ast.Name()], value=value) | ast.Return(value=ast.expr() as value):
                value = values.visit(copy.deepcopy(value))
            case _:
                return None
        name = analysis.assigned_variable(statement)
        for form in _FORMS:
            found: dict[str, ast.expr] = {}
            if _matches(form, value, found):
                read_later = set().union(*map(analysis.reads, body[length:]))
                leaks = values.unread or (values.known.keys() - {name}) & read_later
                operands = [found[letter] for letter in "XMVWBE"]
                return FrozenNorm(length, operands) if not leaks and _are_stored(method, operands) else None
        if name is None or name in values.unread:
            return None
        values.known[name] = value
        values.unread.add(name)
    return None


class _Values(ast.NodeTransformer):
    """Replaces each variable by the expression that gave it its value."""

    def __init__(self) -> None:
        self.known: dict[str, ast.expr] = {}
        self.unread: set[str] = set()

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self.unread.discard(node.id)
        return self.known.get(node.id, node)


def _matches(form: Any, node: Any, found: dict[str, ast.expr]) -> bool:
    if isinstance(form, ast.Name):
        return ast.dump(found.setdefault(form.id, node)) == ast.dump(node)
    if type(form) is not type(node):
        return False
    if isinstance(form, ast.AST):
        return all(_matches(part, getattr(node, name), found) for name, part in ast.iter_fields(form))
    if isinstance(form, list):
        return len(form) == len(node) and all(_matches(a, b, found) for a, b in zip(form, node, strict=True))
    return form == node or (form, node) == ("reshape", "view")


def _are_stored(method: Method, operands: list[ast.expr]) -> bool:
    """Whether the operands can be read once more, and in any order."""
    input, *rest = operands
    reads = [node for node in rest if not isinstance(node, ast.Constant)]
    return getattr(input, "id", None) == method.input_name is not None and all(
        isinstance(n, ast.Attribute) and method.is_self(n.value) and method.is_stored_attribute(n.attr)
        for n in reads
    )
