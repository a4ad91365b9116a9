"""Rewrites a method so that a `deferral.Run` sees its calls and additions.

    out = self.bn(out)          out = run.call(self.bn, out)
    out += identity             out = run.add(out, identity, True)
    self.seen = out      ->     run.flush(...); self.seen = run.value(out)
    return self.relu(out)       return run.call(self.relu, out)

Control flow and attribute reads stay where they are, so nothing about the model is frozen. Two rules hold:

1. A variable that may hold a `Deferred` is passed on as it is only by its last read. Every other read goes
   through `run.value`.
2. Code that is not understood is preceded by `run.flush`.
"""

import ast
import copy
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import nn

from fusedbn._convert import analysis, stock_callables
from fusedbn._convert.analysis import Method
from fusedbn._convert.source import build_function

_RUN = "_fusedbn_run"


def rewrite(method: Method, run_type: type, *, joins_caller: bool) -> FunctionType:
    """`method` with its own run or, with `joins_caller`, as `(self, run, ...)` that may defer its result."""
    definition = method.definition
    tree = copy.deepcopy(definition.tree)
    arguments = tree.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None

    body = _Rewriter(method, joins_caller).block(tree.body, set())
    body.append(ast.Expr(_run("flush", ast.Constant("the end of the method"))))
    helpers: Mapping[str, Any] = {
        "_fusedbn_run_type": run_type,
        "_fusedbn_stock": method.owner,
        "_fusedbn_original": definition.function,
        "_fusedbn_relu": stock_callables.relu_method,
    }
    if method.is_outermost():
        body.insert(0, _unless_patched(method.name, tree))
    if joins_caller:
        self_argument = (arguments.posonlyargs or arguments.args).pop(0)
        arguments.posonlyargs[:0] = [self_argument, ast.arg(_RUN)]
    else:
        body.insert(0, _statement(f"{_RUN} = _fusedbn_run_type()", tree))
    return build_function(definition, arguments, body, helpers)


def _unless_patched(name: str, tree: ast.FunctionDef) -> ast.stmt:
    """Hands over to the stock class if its method gets replaced, by a patch or a notebook's reload."""
    signature = tree.args
    arguments = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
    arguments += [f"*{signature.vararg.arg}"] if signature.vararg else []
    arguments += [f"{argument.arg}={argument.arg}" for argument in signature.kwonlyargs]
    arguments += [f"**{signature.kwarg.arg}"] if signature.kwarg else []
    return _statement(
        f"if _fusedbn_stock.{name} is not _fusedbn_original:\n"
        f"    {_RUN}.flush('a method that was replaced')\n"
        f"    return _fusedbn_stock.{name}({', '.join(arguments)})",
        tree,
    )


class _Rewriter:
    def __init__(self, method: Method, joins_caller: bool) -> None:
        self.method = method
        self.joins_caller = joins_caller
        assigned = {analysis.assigned_variable(node) for node in method.nodes if self.may_defer(node)}
        self.holders = {name for name in method.private_variables() if name in assigned}
        self.last_reads: set[str] = set()  # Of the statement at hand.

    def may_defer(self, assignment: ast.AST) -> bool:
        match getattr(assignment, "value", None):
            case ast.Name() | ast.BinOp(op=ast.Add()):
                return True
            case ast.Call(func=callee) if self.may_be_known(callee):
                return True
        return isinstance(assignment, ast.AugAssign)

    def block(self, statements: list[ast.stmt], live: set[str]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        for statement in reversed(statements):
            before = analysis.live_before([statement], live, self.holders)
            rewritten[:0] = [ast.copy_location(new, statement) for new in self.statement(statement, live)]
            live = before
        return rewritten

    def statement(self, node: ast.stmt, live: set[str]) -> list[ast.stmt]:
        variable = analysis.assigned_variable(node)
        read_once = {name for name, count in analysis.reads(node).items() if count == 1}
        self.last_reads = set()
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                return [node]
            case ast.If():
                test = self.test(node.test)
                return [ast.If(test, self.block(node.body, live), self.block(node.orelse, live))]
            case ast.For():
                return self.loop(node, live)
            case ast.Return(value=ast.expr() as value):
                self.last_reads = read_once
                result = self.deferred(value)
                return [ast.Return(result if self.joins_caller else _run("finish", result))]
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) if (
                variable in self.holders
            ):
                self.last_reads = read_once - (live - {variable})
                return [_assign(variable, self.deferred(value))]
            case ast.AugAssign(value=value) if variable in self.holders:
                self.last_reads = read_once - (live - {variable})
                operands = self.deferred(_load(variable)), self.deferred(value)
                return [_assign(variable, _run("add", *operands, ast.Constant(True)))]
            case ast.Assign(targets=[ast.Name()]):
                return [ast.Assign(node.targets, self.quiet(node.value))]
        flush = ast.Expr(_run("flush", _quote(node)))
        rewritten = _Opaque(self).visit(node)
        return [flush, *(rewritten if isinstance(rewritten, list) else [rewritten])]

    def loop(self, node: ast.For, live: set[str]) -> list[ast.stmt]:
        # Fetching the next item runs code too, unless it comes from one of torch's containers.
        items = f"_fusedbn_items_{node.lineno}"
        own_items = getattr(self.method.owner, "__iter__", None) is nn.Sequential.__iter__
        if own_items and self.method.is_self(node.iter) and isinstance(node.target, ast.Name):
            start, iterable, between = [], node.iter, []
        else:
            start, iterable = [_assign(items, self.quiet(node.iter))], _load(items)
            unpacks = not isinstance(node.target, ast.Name)
            between = [_run("flush", _quote(node)) if unpacks else _run("inert", _load(items))]
        target = _Opaque(self).visit(node.target)
        body = self.block(node.body, analysis.live_in_loop(node, live, self.holders))
        checks: list[ast.stmt] = [ast.Expr(check) for check in between]
        return [*start, *checks, ast.For(target, iterable, body + checks, self.block(node.orelse, live))]

    def deferred(self, node: ast.expr) -> ast.expr:
        """An expression that may give a `Deferred`."""
        if isinstance(node, ast.Name) and node.id in self.last_reads:
            return node
        return self.fusible(node) or self.quiet(node)

    def fusible(self, node: ast.expr) -> ast.expr | None:
        """The rewritten `node` if it is an addition, or a call that may be a layer or an activation."""
        match node:
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                new = _run("add", self.deferred(left), self.deferred(right), ast.Constant(False))
            case ast.Call(func=ast.Attribute(value=value, attr="relu"), args=[], keywords=[]):
                new = _run("call", _load("_fusedbn_relu"), self.deferred(value))
            case ast.Call(func=callee) if analysis.is_plain_call(node) and self.may_be_known(callee):
                first, *rest = node.args
                new = _run("call", self.callee(callee), self.deferred(first), *map(self.quiet, rest))
                new.keywords = [ast.keyword(k.arg, self.quiet(k.value)) for k in node.keywords]
                if self.method.constant(callee) is stock_callables.BATCH_NORM_FUNCTION:
                    new.func = _run("batch_norm").func
                    new.args.insert(0, _load(str(self.method.self_name)))
            case _:
                return None
        return ast.copy_location(new, node)

    def may_be_known(self, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Name) and callee.id in self.method.locals:
            return True
        if isinstance(callee, ast.Attribute) and analysis.is_super(callee.value):
            return callee.attr == "forward"
        root = callee
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if self.method.is_self(root):
            return True
        function = self.method.constant(callee)
        return any(
            function is other
            for other in (stock_callables.BATCH_NORM_FUNCTION, *stock_callables.ACTIVATION_FUNCTIONS)
        )

    def callee(self, node: ast.expr) -> ast.expr:
        """`node` as something whose type torch.compile knows, which it does not of every bound method."""
        match node:
            case ast.Attribute(value=ast.Call() as call) if analysis.is_super(call):
                parent = call.args[0] if call.args else _load("__class__")
                return _run("inherited", parent, _load(str(self.method.self_name)))
            case ast.Attribute(value=base, attr=name) if not name.startswith("__"):
                if not self.method.is_self(base) and self.method.constant(node) is None:
                    return _run("member", self.inert(base), ast.Constant(name))
        return self.quiet(node)

    def quiet(self, node: ast.expr) -> ast.expr:
        """An expression that gives an ordinary value, and flushes only if it has to."""
        method = self.method
        match node:
            case ast.Name(id=name):
                return _run("value", node) if name in self.holders else node
            case ast.Constant():
                return node
            case ast.Attribute() if method.constant(node) is not None:
                return node
            case ast.Attribute(value=base, attr=name) if method.is_self(base):
                if method.is_stored_attribute(name):
                    return node
            case ast.Attribute(value=base, attr=name):
                return ast.copy_location(ast.Attribute(self.inert(base), name, ast.Load()), node)
            case ast.Subscript(value=base, slice=ast.Name() | ast.Constant() as index):
                return ast.copy_location(ast.Subscript(self.inert(base), self.inert(index), ast.Load()), node)
            case ast.Call() if method.is_attribute_probe(node):
                return node
        if fusible := self.fusible(node):
            return _run("finish", fusible)
        flush = _run("flush", _quote(node))
        return ast.BoolOp(ast.Or(), [flush, _Opaque(self).visit(node)])

    def inert(self, node: ast.expr) -> ast.expr:
        return node if isinstance(node, ast.Constant) else _run("inert", self.quiet(node))

    def test(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.BoolOp():
                return ast.BoolOp(node.op, [self.test(value) for value in node.values])
            case ast.UnaryOp(op=ast.Not()):
                return ast.UnaryOp(node.op, self.test(node.operand))
            case ast.Compare():
                by_identity = all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)
                operand = self.quiet if by_identity else self.inert
                return ast.Compare(operand(node.left), node.ops, [operand(side) for side in node.comparators])
        return self.inert(node)


class _Opaque(ast.NodeTransformer):
    """Code that is not understood. It starts after a flush, and whatever it defers is finished at once."""

    def __init__(self, rewriter: _Rewriter) -> None:
        self.rewriter = rewriter

    def visit(self, node: ast.AST) -> Any:
        holders = self.rewriter.holders
        match node:
            case ast.Name(id=name, ctx=ast.Load()) if name in holders:
                return _run("value", node)
            case ast.AugAssign(target=ast.Name(id=name)) if name in holders:
                return [_assign(name, _run("value", _load(name))), self.generic_visit(node)]
            case ast.Call() | ast.BinOp() if fusible := self.rewriter.fusible(node):
                return _run("finish", fusible)
        return node if isinstance(node, (*analysis.SCOPES, ast.pattern)) else self.generic_visit(node)


def _run(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(_load(_RUN), name, ast.Load()), list(arguments), [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _quote(node: ast.AST) -> ast.Constant:
    line = ast.unparse(node).partition("\n")[0]
    return ast.Constant(f"`{line[:57]}...`" if len(line) > 60 else f"`{line}`")


def _statement(text: str, location: ast.AST) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, location)
    return statement
