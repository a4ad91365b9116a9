"""Spells a rewritten graph as the statements of a forward."""

import dataclasses
import inspect
import itertools
import keyword
import operator
import re
from collections.abc import Collection
from typing import Any

from torch import fx, nn

from fusedbn import _live_layers as layers
from fusedbn import fused
from fusedbn._fusions.call import fused_batch_norm
from fusedbn._graph.layout import contiguous_gradient, runs_channels_last
from fusedbn._graph.movable import DECIDING_SETTINGS
from fusedbn._graph.nodes import example, operation
from fusedbn._graph.site import Site
from fusedbn._modelnew.program import LiveFactor, is_scalar
from fusedbn._modelnew.spelling import function_name, literal, member
from fusedbn._modelnew.tracer import LayerCall, Place, Tracer, call_layer, form_of

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//", "mod": "%"}
_SIGNS |= {"pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SITE_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Site)}
_MODULE_NAMES = {"self", "torch", "F", "fused", "operator", "list", "len", "getattr", "float", "slice"}
_MODULE_NAMES |= {"all", "hasattr", "usual_size", "on_gpu", *keyword.kwlist}


class Printer:
    """`statements` holds the result, `imports` any further lines for the file's top.

    `weights` are the shapes of the fused products' weights.
    """

    def __init__(self, tracer: Tracer, arguments: Collection[str]) -> None:
        self.tracer = tracer
        self.statements: list[str] = []
        self.imports: set[str] = set()
        self.weights: set[tuple[int, ...]] = set()
        self._taken = {*_MODULE_NAMES, *arguments}
        self._names: dict[fx.Node, str] = {}
        self._free: list[str] = []
        self._parents = {"": "self"}
        nodes = list(tracer.graph.nodes)
        forms = {node: fx.map_arg(form_of(node), _unwrapped) for node in nodes}
        self._intact = {call.node for call in tracer.calls if call.node and forms.get(call.node) == call.form}
        self._absorbed = [call for call in tracer.calls if call.node not in self._intact]
        self._read_live: set[str] = set()
        self._inlined = {node for node in nodes if _is_inlined(node)}
        self._last_use = {source: self._statement_of(n) for n in nodes for source in n.all_input_nodes}
        for node in nodes:
            if node.op == "placeholder":
                self._name_argument(node)
            elif node not in self._inlined and node not in self._names:
                self._write(node)
        for call in self._absorbed:
            if call.settings and call.path not in self._read_live:
                tracer.settings.setdefault(call.path, {}).update(call.settings)
        for node in sorted(self._intact):
            if (name := DECIDING_SETTINGS.get(operation(node) or "")) and runs_channels_last(node):
                call = node.meta["layer"]
                tracer.settings.setdefault(call.path, {})[name] = call.settings[name]

    def _statement_of(self, node: fx.Node) -> fx.Node:
        return self._statement_of(next(iter(node.users))) if node in self._inlined else node

    def _name_argument(self, node: fx.Node) -> None:
        place = node.meta["place"]
        if place.path is None and not place.subscript and hasattr(example(node), "shape"):
            self._names[node] = place.name

    def _write(self, node: fx.Node) -> None:
        call = node.meta.get("layer")
        if node.op == "output":
            text = f"return {self._value(node.args[0])}"
        elif node.target is fused.require:
            condition = self._condition(*node.args)
            text = f"fused.require({condition}, {literal(condition)})"
        elif node.target is operator.setitem:
            text = f"{self._indexed(*node.args[:2])} = {self._value(node.args[2])}"
        elif call and call.node in self._intact and call.node is not node and not node.users:
            return  # The layer advances its own counter.
        else:
            text = self._expression(node)
        # Names are used again as soon as they can be, which frees the tensors that they held.
        ended = [source for source in self._names if self._last_use.get(source) is node]
        self._free[:0] = [name for source in ended if re.fullmatch(r"x\d*", name := self._names[source])]
        self.statements.append(f"{self._target(node)} = {text}" if node.users else text)

    def _target(self, node: fx.Node) -> str:
        """A tuple is unpacked, which also checks its length."""
        parts = example(node) if isinstance(example(node), tuple | list) and not is_scalar(node) else ()
        items = {user.args[1]: user for user in node.users if parts and user.target is operator.getitem}
        if len(items) != len(node.users):
            return self._new_name(node)
        self._names |= {item: "_" for item in items.values() if not item.users}
        used = {index: self._new_name(item) for index, item in items.items() if item.users}
        return ", ".join(used.get(index, "_") for index in range(len(parts))) + "," * (len(parts) == 1)

    def _new_name(self, node: fx.Node) -> str:
        reused = self._free.pop(0) if self._free and not is_scalar(node) else None
        self._names[node] = reused or self._unique("n" if is_scalar(node) else "x")
        return self._names[node]

    def _unique(self, stem: str) -> str:
        numbered = (f"{stem}{'_' * stem[-1].isdigit()}{number}" for number in itertools.count(1))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self._taken)
        self._taken.add(name)
        return name

    def _layer(self, path: str) -> str:
        """Each block on the way gets a variable, since a look-up in a module takes a microsecond or two."""
        if not path:
            return "self"
        parent_path, _, name = path.rpartition(".")
        parent = self.tracer.model.get_submodule(parent_path)
        is_list = _is_list(parent) and parent_path != ""
        if parent_path not in self._parents:
            text = f"list({self._layer(parent_path)})" if is_list else self._layer(parent_path)
            self._parents[parent_path] = self._unique(re.sub(r"\W|^(?=\d)", "_", parent_path))
            self.statements.append(f"{self._parents[parent_path]} = {text}")
        owner = self._parents[parent_path]
        return f"{owner}[{name}]" if is_list else member(owner, name)

    def _place(self, place: Place) -> str:
        if place.path is None:
            return place.name + place.subscript
        layer = self._layer(place.path)
        return member(layer, place.name) + place.subscript if place.name else layer

    def _value(self, value: Any) -> str:
        return literal(value, self._special)

    def _special(self, value: Any) -> str | None:
        value = value.source if isinstance(value, LiveFactor) else value
        if not isinstance(value, fx.Node):
            return None
        if value in self._names:
            return self._names[value]
        return self._place(value.meta["place"]) if value.op == "placeholder" else self._expression(value)

    def _operand(self, value: Any) -> str:
        text = self._value(value)
        is_compound = isinstance(value, fx.Node) and value in self._inlined and _sign(value)
        return f"({text})" if is_compound or text.startswith("-") else text

    def _condition(self, node: Any, value: Any) -> str:
        if isinstance(value, bool):
            return self._value(node) if value else f"not {self._operand(node)}"
        return f"{self._operand(node)} {'is' if value is None else '=='} {literal(value)}"

    def _expression(self, node: fx.Node) -> str:
        args, target = node.args, node.target
        if node in self._intact:
            layer = _with_gradient_of(args[1:], self._layer(node.meta["layer"].path))
            return f"{layer}({self._value(args[0])})"
        if target is call_layer:
            return self._call(self._layer(str(args[0])), args[1:], node.kwargs)
        if target is fused_batch_norm:
            return self._fused_call(node)
        if target is operator.getitem:
            return self._indexed(*args)
        if target is getattr:
            return member(self._operand(args[0]), str(args[1]))
        if sign := _sign(node):
            return f"{self._operand(args[0])} {sign} {self._operand(args[1])}"
        if isinstance(target, str):
            return self._call(f"{self._operand(args[0])}.{target}", args[1:], node.kwargs)
        arguments = _without_last_defaults(target, args), _without_defaults(target, node.kwargs)
        return self._call(self._function(target), *arguments)

    def _function(self, function: Any) -> str:
        home = getattr(function, "__module__", None) or ""
        if not home.startswith("fusedbn."):
            return function_name(function)
        if function.__name__ in fused.__all__:
            return f"fused.{function.__name__}"
        self.imports.add(f"from {home} import {function.__name__}")
        return function.__name__

    def _call(self, function: str, args: Any, kwargs: Any) -> str:
        keywords = [f"{name}={self._value(value)}" for name, value in kwargs.items()]
        return f"{function}({', '.join([*map(self._value, args), *keywords])})"

    def _indexed(self, source: Any, index: Any) -> str:
        def part(item: Any) -> str:
            if not isinstance(item, slice):
                return self._value(item)
            ends = ["" if end is None else self._value(end) for end in (item.start, item.stop, item.step)]
            return ":".join(ends if ends[2] else ends[:2])

        text = ", ".join(map(part, index)) if isinstance(index, tuple) and len(index) > 1 else part(index)
        return f"{self._operand(source)}[{text}]"

    def _fused_call(self, node: fx.Node) -> str:
        """Any argument is written as it is, but for those that a layer or a name can stand for."""
        given = _without_defaults(node.target, node.kwargs, _SITE_DEFAULTS)
        texts = [self._value(given.pop("input"))]
        texts.append(self._norm([node.kwargs[field] for field in layers.NORM_FIELDS]))
        for name, value in given.items():
            if name == "product":
                texts.append(f"{name}={self._product(value)}")
            elif name not in layers.NORM_FIELDS:
                value = layers.spelling_of(value) if name.endswith("activation") else value
                texts.append(f"{name}={self._value(value)}")
        return f"fused.batch_norm({', '.join(texts)})"

    def _norm(self, fields: list[Any]) -> str:
        weight, bias, (mean, variance, counter, momentum), training, eps = fields

        def matches(call: LayerCall) -> bool:
            layer: Any = call.layer
            buffers = layer.running_mean, layer.running_var, layer.num_batches_tracked
            own = layer.weight, layer.bias, *(buffers if layer.track_running_stats else [None] * 3)
            same_momentum = counter is None or momentum == call.settings["momentum"]
            same_settings = training and eps == layer.eps and same_momentum
            return same_settings and self._are_nodes_of(own, (weight, bias, mean, variance, counter))

        tensors = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
        settings = {"training": training, "momentum": momentum, "eps": eps, "num_batches_tracked": counter}
        return self._live_layer(layers.NORMS, matches) or self._value(tensors | settings)

    def _product(self, product: tuple[Any, ...]) -> str:
        def matches(call: LayerCall) -> bool:
            if not self._are_nodes_of([call.layer.weight, call.layer.bias], map(_unwrapped, product[:2])):
                return False
            own: Any = layers.product_of(call.layer, call.layer.weight)  # type: ignore[arg-type]
            return literal(own[2:]) == literal(product[2:])

        self.weights.add(tuple(example(product[0]).shape))
        layer = self._live_layer(layers.PRODUCTS, matches)
        return self._value(product) if layer is None else _with_gradient_of(product, layer)

    def _are_nodes_of(self, tensors: Any, nodes: Any) -> bool:
        return all(self.tracer.is_node_of(*pair) for pair in zip(tensors, nodes, strict=True))

    def _live_layer(self, kinds: tuple[type, ...], matches: Any) -> str | None:
        """The one layer that a fused call can read its arguments from."""
        paths = {call.path for call in self._absorbed if type(call.layer) in kinds and matches(call)}
        if len(paths) != 1:
            return None
        self._read_live |= paths
        return self._layer(*paths)


def _unwrapped(value: Any) -> Any:
    return value.args[0] if isinstance(value, fx.Node) and value.target is contiguous_gradient else value


def _with_gradient_of(arguments: Any, layer: str) -> str:
    """The layer stands for these arguments. If the weight's gradient is restored, it stands for that too."""
    is_wrapped = any(_unwrapped(argument) is not argument for argument in arguments)
    return f"fused.contiguous_gradient({layer})" if is_wrapped else layer


def _is_inlined(node: fx.Node) -> bool:
    """A size that the next statement alone uses is written inside it, as is `contiguous_gradient`."""
    if node.target is contiguous_gradient:
        return True
    if not is_scalar(node) or len(node.users) != 1:
        return False
    (user,), between = node.users, node.next
    while between is not user and is_scalar(between) and len(between.users) == 1:
        between = between.next
    return between is user and (not is_scalar(user) or _is_inlined(user))


def _sign(node: fx.Node) -> str | None:
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    name = node.target.__name__ if is_operator else node.target  # type: ignore[union-attr]
    return _SIGNS.get(name) if len(node.args) == 2 and not node.kwargs else None  # type: ignore[arg-type]


def _is_list(layer: nn.Module) -> bool:
    if getattr(type(layer), "__iter__", None) not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
        return False
    return [name for name, _ in layer.named_children()] == list(map(str, range(len(layer))))  # type: ignore[arg-type]


def _without_defaults(function: Any, kwargs: Any, defaults: dict[str, Any] | None = None) -> dict[str, Any]:
    defaults = dict(defaults or {})
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        defaults |= {p.name: p.default for p in parameters if p.default is not p.empty}
    alike = [name for name in kwargs if name in defaults and type(kwargs[name]) is type(defaults[name])]
    return {name: value for name, value in kwargs.items() if name not in alike or value != defaults[name]}


def _without_last_defaults(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    while 0 < len(args) <= len(names) and not _without_defaults(function, {names[len(args) - 1]: args[-1]}):
        args = args[:-1]
    return args
