"""Rewrites a method so that a `deferral.Run` sees its calls and additions.

    out = self.bn(out)          out = run.call(self.bn, out)
    out += identity             out = run.add(out, identity, True, ...)
    self.seen = out      ->     run.flush(...); self.seen = run.value(out)
    return self.relu(out)       return run.call(self.relu, out)

Control flow and attribute reads stay where they are, so nothing about the model is frozen. Two rules hold:

1. A variable that may hold a `Waiting` is passed on as it is only by its last read. Every other read goes
   through `run.value`.
2. Code that is not understood is preceded by `run.flush`.
"""

import ast
import copy
import os
from types import FunctionType
from typing import Any

from fusedbn._convert import analysis, stock_callables
from fusedbn._convert.analysis import Method
from fusedbn._convert.frozen import FrozenNorm, find_frozen_norm
from fusedbn._convert.source import build_function

_RUN = "_fusedbn_run"


def rewrite(method: Method) -> FunctionType:
    """`method` with a run as one more keyword argument. Its first input and its result may be deferred."""
    tree = copy.deepcopy(method.definition.tree)
    arguments = tree.args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.kwonlyargs.append(ast.arg(_RUN))
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)

    rewriter = _Rewriter(method)
    frozen = find_frozen_norm(method)
    body = rewriter.frozen_block(tree.body, frozen) if frozen else rewriter.block(tree.body, set())
    cause = rewriter.quote(method.definition.tree)
    if method.input_name is None and arguments.vararg:
        body.insert(0, _assign(arguments.vararg.arg, _run("values", _load(arguments.vararg.arg), cause)))
    elif method.input_name is not None and method.input_name not in rewriter.holders:
        body.insert(0, _assign(method.input_name, _run("value", _load(method.input_name), cause)))
    return build_function(method.definition, arguments, body)


class _Rewriter:
    def __init__(self, method: Method) -> None:
        self.method = method
        assigned = {analysis.assigned_variable(node) for node in method.nodes if self.may_defer(node)}
        self.holders = {name for name in method.private_variables() if name in {*assigned, method.input_name}}
        # Of the statement at hand.
        self.last_reads: set[str] = set()
        self.cause = ast.Constant("")

    def quote(self, node: ast.stmt) -> ast.Constant:
        """A statement's start and its place, for `explain`."""
        line = ast.unparse(node).partition("\n")[0]
        file = os.path.basename(self.method.definition.function.__code__.co_filename)
        return ast.Constant(f"`{line if len(line) <= 60 else line[:57] + '...'}` ({file}:{node.lineno})")

    def because(self, remark: str) -> ast.Constant:
        return ast.Constant(f"{self.cause.value!s}, {remark}")

    def frozen_block(self, statements: list[ast.stmt], frozen: FrozenNorm) -> list[ast.stmt]:
        """The layer's own arithmetic stays, for the calls that the kernels cannot serve."""
        head, tail = statements[: frozen.length], statements[frozen.length :]
        input, *state = frozen.operands
        value = _run("value", input, ast.Constant("another BatchNorm"))
        arguments = _load(str(self.method.self_name)), value, *state
        result = _run("frozen_norm", *arguments)
        name = analysis.assigned_variable(head[-1])
        if name is None:
            fused: ast.stmt = ast.Return(result)
        else:
            fused = _assign(name, result if name in self.holders else _run("finish", result))
        own = self.block(head, analysis.live_before(tail, set(), self.holders))
        choice = ast.If(_run("is_frozen_norm", *arguments), [fused], own)
        return [ast.copy_location(choice, head[-1]), *self.block(tail, set())]

    def may_defer(self, assignment: ast.AST) -> bool:
        match getattr(assignment, "value", None):
            case ast.Name() | ast.BinOp(op=ast.Add()) | ast.IfExp():
                return True
            case ast.Call() as call if self.may_be_known(call):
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
        self.last_reads, self.cause = set(), self.quote(node)
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                return [node]
            case ast.Expr(value=ast.Call() as call) if self.is_question(call):
                return [ast.Expr(self.quiet(call))]
            case ast.Assert():
                return [ast.Assert(self.test(node.test), node.msg and self.quiet(node.msg))]
            case ast.If():
                test = self.test(node.test)
                return [ast.If(test, self.block(node.body, live), self.block(node.orelse, live))]
            case ast.For():
                return self.loop(node, live)
            case ast.Return(value=ast.expr() as value):
                self.last_reads = read_once
                return [ast.Return(self.deferred(value))]
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) if (
                variable in self.holders
            ):
                self.last_reads = read_once - (live - {variable})
                return [_assign(variable, self.deferred(value))]
            case ast.AugAssign(value=value) if variable in self.holders:
                self.last_reads = read_once - (live - {variable})
                operands = self.deferred(_load(variable)), self.deferred(value)
                return [_assign(variable, self.addition(*operands, in_place=True))]
            case ast.Assign(targets=[ast.Name()]):
                return [ast.Assign(node.targets, self.quiet(node.value))]
        flush = ast.Expr(_run("flush", self.cause))
        rewritten = _Opaque(self).visit(node)
        return [flush, *(rewritten if isinstance(rewritten, list) else [rewritten])]

    def loop(self, node: ast.For, live: set[str]) -> list[ast.stmt]:
        # Fetching the next item runs code too, unless it comes from one of torch's containers.
        items = f"_fusedbn_items_{node.lineno}"
        own_items = self.method.inherits_from_sequential("__iter__")
        if own_items and self.method.is_self(node.iter) and isinstance(node.target, ast.Name):
            start, iterable, between = [], node.iter, []
        else:
            start, iterable = [_assign(items, self.quiet(node.iter))], _load(items)
            unpacks = not isinstance(node.target, ast.Name)
            between = [_run("flush", self.cause) if unpacks else _run("inert", _load(items), self.cause)]
        target = _Opaque(self).visit(node.target)
        body = self.block(node.body, analysis.live_in_loop(node, live, self.holders))
        checks: list[ast.stmt] = [ast.Expr(check) for check in between]
        return [*start, *checks, ast.For(target, iterable, body + checks, self.block(node.orelse, live))]

    def deferred(self, node: ast.expr) -> ast.expr:
        """An expression that may give a `Waiting`."""
        match node:
            case ast.Name(id=name) if name in self.last_reads:
                return node
            case ast.Name(id=name) if name in self.holders:
                return _run("value", node, self.because(f"and `{name}` is read again"))
            case ast.IfExp():
                return ast.IfExp(self.test(node.test), self.deferred(node.body), self.deferred(node.orelse))
        return self.fusible(node) or self.quiet(node)

    def addition(self, left: ast.expr, right: ast.expr, *, in_place: bool) -> ast.Call:
        cause = self.because("an addition that cannot be fused")
        return _run("add", left, right, ast.Constant(in_place), cause)

    def fusible(self, node: ast.expr) -> ast.expr | None:
        """The rewritten `node` if it is an addition, or a call that may be a layer or an activation."""
        match node:
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                new = self.addition(self.deferred(left), self.deferred(right), in_place=False)
            case ast.Call(func=ast.Attribute(value=value, attr="relu"), args=[], keywords=[]):
                new = _run("relu", self.deferred(value))
            case ast.Call(func=callee) if self.may_be_known(node):
                first, *rest = node.args
                new = _run("call", self.callee(callee), self.deferred(first), *map(self.quiet, rest))
                new.keywords = [ast.keyword(k.arg, self.quiet(k.value)) for k in node.keywords]
                is_function = stock_callables.is_batch_norm_function(self.method.constant(callee))
                if is_function and self.method.self_name:
                    new.func = _run("batch_norm").func
                    new.args.insert(0, _load(self.method.self_name))
            case _:
                return None
        return ast.copy_location(new, node)

    def may_be_known(self, call: ast.Call) -> bool:
        callee = call.func
        if not analysis.is_plain_call(call) or self.is_question(call):
            return False
        if isinstance(callee, ast.Name) and callee.id in self.method.locals:
            return True
        if isinstance(callee, ast.Attribute) and self.method.is_super(callee.value):
            return not callee.attr.startswith("__")
        root = callee
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        function = self.method.constant(callee)
        return (
            self.method.is_self(root)
            or stock_callables.is_batch_norm_function(function)
            or any(function is other for other in stock_callables.ACTIVATION_FUNCTIONS)
            or (stock_callables.is_followed(function) and isinstance(call.args[0], ast.Name | ast.Call))
        )

    def is_question(self, call: ast.Call) -> bool:
        plain = not call.keywords and (not call.args or analysis.is_plain_call(call))
        return plain and stock_callables.is_question(self.method.constant(call.func))

    def callee(self, node: ast.expr) -> ast.expr:
        """`node` as something whose type torch.compile knows, which it does not of every bound method."""
        match node:
            case ast.Attribute(value=ast.Call() as call, attr=name) if self.method.is_super(call):
                own = [_load("__class__"), _load(str(self.method.self_name))]
                return _run("inherited", *([*map(self.quiet, call.args)] or own), ast.Constant(name))
            case ast.Attribute(value=base, attr=name) if not name.startswith("__"):
                if not self.method.is_self(base) and self.method.constant(node) is None:
                    return _run("member", self.inert(base), ast.Constant(name))
        return self.quiet(node)

    def quiet(self, node: ast.expr) -> ast.expr:
        """An expression that gives an ordinary value, and flushes only if it has to."""
        new = self.understood(node)
        if new is None and (fusible := self.fusible(node)):
            new = _run("finish", fusible, self.cause)
        if new is None:
            new = ast.BoolOp(ast.Or(), [_run("flush", self.cause), _Opaque(self).visit(node)])
        return ast.copy_location(new, node)

    def understood(self, node: ast.expr) -> ast.expr | None:
        """The rewritten `node` if it only looks something up."""
        method = self.method
        match node:
            case _ if analysis.is_literal(node):
                return node
            case ast.Name(id=name):
                return _run("value", node, self.cause) if name in self.holders else node
            case ast.Attribute() if method.constant(node) is not None:
                return node
            case ast.Attribute(value=base, attr=name) if method.is_self(base):
                return node if method.is_stored_attribute(name) else None
            case ast.Attribute(value=ast.Name() as base, attr="ndim" | "shape" as name):
                return ast.Attribute(_run("shaped", base, self.cause), name, ast.Load())
            case ast.Attribute(value=base, attr=name):
                return ast.Attribute(self.inert(base), name, ast.Load())
            case ast.Subscript(value=base, slice=key) if type(key) is ast.Name or analysis.is_literal(key):
                own_items = method.is_self(base) and method.inherits_from_sequential("__getitem__")
                return ast.Subscript(base if own_items else self.inert(base), self.inert(key), ast.Load())
            case ast.Compare():
                return self.test(node)
            case ast.JoinedStr(values=parts) if not any(getattr(part, "format_spec", None) for part in parts):
                return ast.JoinedStr([self.understood(part) or part for part in parts])
            case ast.FormattedValue():
                return ast.FormattedValue(self.inert(node.value), node.conversion, None)
            case ast.Call() if method.is_attribute_probe(node):
                return node
            case ast.Call() if self.is_question(node):
                return ast.Call(_run("question", node.func, self.cause), [*map(self.inert, node.args)], [])
            case ast.Call(func=ast.Attribute(value=ast.Name() as base, attr="dim" | "size" as name)):
                if all(map(analysis.is_literal, node.args)) and not (node.keywords or method.is_self(base)):
                    shaped = _run("shaped", base, self.cause)
                    return ast.Call(ast.Attribute(shaped, name, ast.Load()), node.args, [])
        return None

    def inert(self, node: ast.expr) -> ast.expr:
        return node if analysis.is_literal(node) else _run("inert", self.quiet(node), self.cause)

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
        return _run("condition", self.quiet(node), self.cause)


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
            # An exception may leave a layer waiting, and these are where the code goes on after one.
            case ast.ExceptHandler() | ast.Try():
                self.generic_visit(node)
                after = node.body if isinstance(node, ast.ExceptHandler) else node.finalbody
                after[:0] = [ast.Expr(_run("flush"))] if after else []
                return node
            case ast.With():
                return [self.generic_visit(node), ast.Expr(_run("flush"))]
            case ast.Call() | ast.BinOp() if fusible := self.rewriter.fusible(node):
                return _run("finish", fusible, self.rewriter.cause)
        return node if isinstance(node, (*analysis.SCOPES, ast.pattern)) else self.generic_visit(node)


def _run(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(_load(_RUN), name, ast.Load()), list(arguments), [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)
