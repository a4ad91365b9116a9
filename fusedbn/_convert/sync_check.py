"""Whether all that a subclass of BatchNorm computes over the batch can be synchronised."""

import ast
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from fusedbn._convert import analysis, stock_callables
from fusedbn._convert.analysis import Method
from fusedbn._convert.methods import find_function, rewritten
from fusedbn._convert.source import Unsupported, place_of
from fusedbn._torch import BatchNormBase

_REDUCTIONS = {"mean", "nanmean", "sum", "var", "std", "var_mean", "std_mean", "median", "amax", "amin"}
_REDUCTIONS |= {"cov", "batch_norm", "batch_renorm", "native_batch_norm", "batch_norm_stats"}


def check_synchronisable(kind: Any) -> None:
    """Every path of a training call has to reach PyTorch's normalisation, and take no statistics itself."""
    if find_function(kind, "forward") < 0:
        raise Unsupported("its forward is no plain method")
    paths = _Paths(kind)
    if not paths.normalises(kind.forward, kind):
        raise Unsupported(
            f"in training, {kind.forward.__qualname__}() may call neither super().forward nor F.batch_norm "
            f"({place_of(kind.forward)})"
        )
    if paths.local_statistics:
        raise Unsupported(paths.local_statistics[0])


class _Paths:
    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.outcomes: dict[FunctionType, bool] = {}
        self.local_statistics: list[str] = []

    def is_pooled_function(self, function: Any) -> bool:
        """A subclass of Batch Renormalization is synchronised only through the `forward` that it inherits."""
        return stock_callables.is_batch_norm_function(function) and issubclass(self.kind, BatchNormBase)

    def normalises(self, function: Any, owner: type | None) -> bool:
        if self.is_pooled_function(function):
            return True
        if not stock_callables.is_followed(function):
            return any(function is forward for forward in stock_callables.LAYER_FORWARDS)
        if function not in self.outcomes:
            self.outcomes[function] = False
            found = rewritten(owner, function)
            if found.method is None and function.__name__ == "forward":
                raise Unsupported(f"{function.__qualname__}() {found.obstacle}")
            if found.method is not None:
                self.find_reductions(found.method)
                self.outcomes[function] = self.block(found.method, found.method.definition.tree.body)
        return self.outcomes[function]

    def find_reductions(self, method: Method) -> None:
        for call in (node for node in method.nodes if isinstance(node, ast.Call)):
            function, owner = self.callee(method, call.func)
            name = getattr(call.func, "attr", getattr(function, "__name__", None))
            if stock_callables.is_followed(function) or self.is_pooled_function(function):
                self.normalises(function, owner)
            elif name in _REDUCTIONS and function is not sum and _may_span_the_batch(method, call):
                place = place_of(method.definition.function, call.lineno)
                cause = f"`{ast.unparse(call)}` takes statistics of this rank alone ({place})"
                self.local_statistics.append(cause)

    def callee(self, method: Method, node: ast.expr) -> tuple[Any, type | None]:
        """What `node` is likely to mean, and the class whose method that is."""
        if isinstance(node, ast.Attribute):
            after: Any = None
            if isinstance(node.value, ast.Call) and method.is_super(node.value):
                function = method.definition.function
                homes = (b for b in self.kind.__mro__ if any(v is function for v in vars(b).values()))
                after = next(homes, None)
            if after is not None or method.is_self(node.value):
                place = find_function(self.kind, node.attr, after)
                return (getattr(self.kind.__mro__[place], node.attr) if place >= 0 else None), self.kind
            if (base := method.constant(node.value)) in self.kind.__mro__:
                return getattr(base, node.attr, None), self.kind
        return method.constant(node), None

    def block(self, method: Method, statements: list[ast.stmt]) -> bool:
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            match statement:
                case ast.If():
                    branches = _in_training(method, statement.test, statement.body, statement.orelse)
                    return all(self.block(method, branch + rest) for branch in branches)
                case ast.With() | ast.For() | ast.While() | ast.Try():
                    return self.block(method, statement.body + rest)
                case ast.Raise():
                    return True
                case ast.FunctionDef():
                    continue
            if self.expression(method, statement):
                return True
            if isinstance(statement, ast.Return):
                break
        return False

    def expression(self, method: Method, node: ast.AST) -> bool:
        parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.IfExp():
                branches = _in_training(method, node.test, node.body, node.orelse)
                return all(self.expression(method, branch) for branch in branches)
            case ast.BoolOp():
                parts = node.values[:1]
            case ast.Call() if self.normalises(*self.callee(method, node.func)):
                return True
        return any(self.expression(method, part) for part in parts)


def _in_training(method: Method, test: ast.expr, chosen: Any, otherwise: Any) -> list[Any]:
    """The branches that a training call may take."""
    match test:
        case ast.UnaryOp(op=ast.Not()):
            return _in_training(method, test.operand, otherwise, chosen)
        case ast.Attribute(attr="training") if method.is_self(test.value):
            return [chosen]
    return [chosen, otherwise]


def _may_span_the_batch(method: Method, call: ast.Call) -> bool:
    """False for `x.mean((2, 3))` and the like, which keep the samples apart."""
    is_function = method.constant(call.func) is not None
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("dim", "axis")]
    dims = next(iter(named + call.args[is_function:]), None)
    if dims is None or not analysis.is_literal(dims):
        return True
    value = ast.literal_eval(dims)
    values = value if isinstance(value, list | tuple) else [value]
    return not values or not all(type(dim) is int and dim != 0 and dim > -4 for dim in values)
