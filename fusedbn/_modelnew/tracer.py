"""Runs a forward on fake tensors, and records it as a graph of the kind that the fusions know.

Dynamo's own graph will not do: it holds the values of a model's settings and sizes, and not where they came
from. Here each node knows its layer, and each setting its attribute.
"""

import contextlib
import itertools
import operator
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fusedbn._graph.nodes import example, is_in_place
from fusedbn._live_layers import NORMS
from fusedbn._modelnew.spelling import hide_nodes, is_literal, literal
from fusedbn._modelnew.symbols import Symbol, symbol_class
from fusedbn._torch import HOOK_TABLES, new_fake_mode, require_module_tables, traceable_assert
from fusedbn.fused import require

_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READS_VALUES |= {f"__{name}__" for name in ("bool", "int", "float", "index", "array", "repr", "format")}
_FUNCTIONS = {"__len__": len, "__getitem__": operator.getitem, "__setitem__": operator.setitem}
# PyTorch wraps these, and the wrappers have other names than their own.
_OPERATORS = {Tensor.__pow__: "pow", Tensor.__ipow__: "pow_", Tensor.__rtruediv__: "__rtruediv__"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"))


class CaptureError(Exception):
    """A forward cannot be written out. The message names the line and the cause."""


class Place(NamedTuple):
    """An attribute of the layer at `path`, perhaps indexed. With no path, an argument of forward."""

    path: str | None
    name: str
    subscript: str = ""


class LayerCall(NamedTuple):
    """A call of one of PyTorch's layers, whose work the fusions can see."""

    path: str
    layer: nn.Module
    settings: dict[str, Any]
    node: fx.Node | None  # None: it does nothing
    form: Any  # what `form_of` gave when it was traced


def form_of(node: fx.Node) -> Any:
    return node.target, node.args[1:], dict(node.kwargs)


def call_layer(path: str, *args: Any, **kwargs: Any) -> Any:
    """The target of a node that calls a layer whose work is hidden."""
    raise NotImplementedError("this graph is only ever printed")


def users_line(frames: list[traceback.FrameSummary]) -> str:
    """The innermost line that is neither PyTorch's nor fusedbn's."""
    own = [f for f in frames if not f.filename.startswith(_LIBRARIES) or "/reference/" in f.filename]
    return f"{own[-1].filename}:{own[-1].lineno}: `{own[-1].line}`" if own else "forward"


def _ambient() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


class Tracer(TorchFunctionMode):
    """Without `symbolic`, the forward sees true numbers, and all that it reads is pinned."""

    def __init__(self, model: nn.Module, symbolic: bool, on_gpu: bool = False) -> None:
        super().__init__()
        require_module_tables()
        self.model, self.symbolic = model, symbolic
        self.on_gpu, self.asks_for_device = on_gpu, False  # what forward is told, and whether it asks
        self.graph = fx.Graph()
        self.calls: list[LayerCall] = []
        self.settings: dict[str, dict[str, Any]] = {}  # the attributes that are pinned, by their layer's path
        self.log: list[str] = []  # every operation with its arguments' values, to compare two runs by
        self.paths = {id(layer): path for path, layer in model.named_modules()}
        self._fake_mode = new_fake_mode()
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # holds each tensor, so that its id stays its own
        self._places = dict(self._state())
        self._placeholders: dict[Place, fx.Node] = {}
        self._pinned: set[fx.Node] = set()
        self._records = True
        self._inside_layer = False
        self._ranks_vary = False
        self._ambient = _ambient()

    def _state(self) -> Iterator[tuple[int, Place]]:
        for path, layer in reversed(list(self.model.named_modules())):
            own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
            for name, value in [*vars(layer).items(), *own]:
                if isinstance(value, Tensor):
                    yield id(value), Place(path, name)
                elif isinstance(value, list | tuple):
                    yield from ((id(item), Place(path, name, f"[{i}]")) for i, item in enumerate(value))

    def add(self, target: Any, args: tuple[Any, ...], value: Any, kwargs: Any = None) -> fx.Node:
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta["example_value"] = value
        return node

    def placeholder(self, place: Place, value: Any) -> fx.Node:
        if place not in self._placeholders:
            with self.graph.inserting_before(None):
                node = self._placeholders[place] = self.graph.placeholder(f"given_{len(self._placeholders)}")
            node.meta.update(place=place, example_value=value)
        return self._placeholders[place]

    def fake(self, tensor: Tensor) -> Tensor:
        """On the CPU wherever the tensor is, so that every machine writes the same file."""
        with _with_attributes(self, _records=False), self._fake_mode:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            return fake.requires_grad_(tensor.requires_grad)

    def given(self, place: Place, value: Any) -> Any:
        """What the forward gets for one of its arguments."""
        if isinstance(value, Tensor):
            node = self.placeholder(place, self.fake(value))
            self.pin(self.add("dim", (node,), value.dim()))
            return self._result(node, example(node))
        node = self.placeholder(place, value)
        if isinstance(value, list | tuple):
            self.pin(self.add(len, (node,), len(value)))
            places = [place._replace(subscript=f"{place.subscript}[{i}]") for i in range(len(value))]
            return type(value)(list(map(self.given, places, value)))
        return self._scalar(node)

    def pin(self, node: fx.Node) -> Any:
        value, place = example(node), node.meta.get("place")
        if self._inside_layer or node in self._pinned:
            return value
        literal(value)
        self._pinned.add(node)
        if place and place.path is not None and place.name != "training":
            self.settings.setdefault(place.path, {})[place.name] = value
        else:
            self.add(require, (node, value), None)
        return value

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        args: Any = self.argument(operands)
        return self._scalar(self.add(function, args, function(*map(example, args))))

    def _scalar(self, node: fx.Node) -> Any:
        kind = symbol_class(example(node)) if self.symbolic and not self._inside_layer else None
        return kind(self, node) if kind else self.pin(node)

    def argument(self, value: Any) -> Any:
        return map_aggregate(value, self._node_of)

    def is_node_of(self, tensor: Tensor | None, node: Any) -> bool:
        return node is None if tensor is None else self._nodes.get(id(tensor), (None, self))[1] is node

    def _node_of(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            return value.source
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            if id(value) not in self._places:
                raise CaptureError("it uses a tensor that is neither an argument nor an attribute of a layer")
            self._nodes[id(value)] = value, self.placeholder(self._places[id(value)], self.fake(value))
        return self._nodes[id(value)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._records:
            return function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name in _READS_VALUES:
            raise CaptureError("it reads a tensor's values in Python")
        if not self._inside_layer and (_ambient() != self._ambient or name == "_set_grad_enabled"):
            raise CaptureError("it switches autograd or autocast, as a custom autograd function also does")
        nodes, keywords = self.argument((tuple(args), kwargs or {}))
        values, named = fx.map_arg((nodes, keywords), example)
        with self._fake_mode:
            result = function(*values, **named)
        target = function
        if name == "__get__":
            name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
            target, nodes = getattr, (*nodes, name)
        elif getattr(Tensor, name, None) is function:
            target = _FUNCTIONS.get(name, name)
        elif function in _OPERATORS:
            target = _OPERATORS[function]
        elif function is traceable_assert and args[0] is True:
            return None
        if result is not None and not _holds_tensor(result):
            return result if self._inside_layer else self._query(name, target, nodes, keywords, result)
        self._ranks_vary |= name.rstrip("_") == "squeeze"
        if not self._inside_layer:
            literal((None if isinstance(target, str) else target, nodes, keywords), hide_nodes)
        self.log.append(f"{name}{literal((values, named), _describe)}")
        node = self.add(target, nodes, result, keywords)
        if args and id(args[0]) in self._places and is_in_place(node) and result is not None:
            return args[0]  # `self.buffer += 1` assigns it
        return self._result(node, result)

    def _query(self, name: str, target: Any, nodes: Any, keywords: Any, result: Any) -> Any:
        if isinstance(result, torch.Size):
            sizes = [self._scalar(self.add("size", (nodes[0], i), size)) for i, size in enumerate(result)]
            self._query("dim", "dim", nodes[:1], {}, len(sizes))
            return torch.Size(sizes)
        if name in ("dim", "ndim") and not self._ranks_vary:  # The arguments' ranks are pinned.
            return result
        if name in ("is_cuda", "is_cpu"):
            result = self.device_type() == name.removeprefix("is_")
        node = self.add(target, nodes, result, keywords)
        if name == "device":  # Even among true numbers, since the true one is always the CPU.
            return symbol_class(result)(self, node)  # type: ignore[misc]
        return self._scalar(node) if name in ("size", "numel", "dtype") else self.pin(node)

    def device_type(self) -> str:
        self.asks_for_device = True
        return "cuda" if self.on_gpu else "cpu"

    def _result(self, node: fx.Node, value: Any) -> Any:
        if isinstance(value, tuple | list):
            items = [self._result(self.add(operator.getitem, (node, i), v), v) for i, v in enumerate(value)]
            return type(value)(items)
        if not isinstance(value, Tensor):
            return value
        # One object for each node: an operation may give its argument itself, as dropout does in eval mode.
        # The forward can learn nothing from this one but through the tracer.
        handle = Tensor()
        self._nodes[id(handle)] = handle, node
        return handle

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Sees the operations, the calls of layers and the uses of their attributes. So does torch.fx."""
        call, assign, lookup = nn.Module.__call__, nn.Module.__setattr__, nn.Module.__getattr__

        def is_watched(layer: nn.Module, name: str = "") -> bool:
            return id(layer) in self.paths and not self._inside_layer and not _is_bookkeeping(name)

        def on_call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_watched(layer) and _is_leaf(layer):
                return self._call_leaf(layer, lambda *a, **k: call(layer, *a, **k), args, kwargs)
            return call(layer, *args, **kwargs)

        def on_read(layer: nn.Module, name: str) -> Any:
            value = object.__getattribute__(layer, name)
            return self._attribute(layer, name, value) if is_watched(layer, name) else value

        def on_lookup(layer: nn.Module, name: str) -> Any:
            try:
                value = lookup(layer, name)
            except AttributeError:
                if is_watched(layer, name):
                    owner = self.placeholder(Place(self.paths[id(layer)], ""), layer)
                    self.pin(self.add(hasattr, (owner, name), False))
                raise
            return self._attribute(layer, name, None) if value is None and is_watched(layer, name) else value

        def on_assign(layer: nn.Module, name: str, value: Any) -> None:
            if not is_watched(layer):
                assign(layer, name, value)
            elif value is not getattr(layer, name, on_assign):
                raise CaptureError(f"it assigns the attribute {name}")

        def on_autocast(*device: str) -> bool:
            if sys._getframe(1).f_code.co_filename.startswith(_LIBRARIES):
                return is_autocast_enabled(*device)
            return self.pin(self.add(is_autocast_enabled, device, is_autocast_enabled(*device)))

        is_autocast_enabled = torch.is_autocast_enabled
        methods = {"call": on_call, "getattribute": on_read, "getattr": on_lookup, "setattr": on_assign}
        in_modules = _with_attributes(
            nn.Module, **{f"__{name}__": method for name, method in methods.items()}
        )
        with in_modules, _with_attributes(torch, is_autocast_enabled=on_autocast), self:
            yield

    def _attribute(self, layer: nn.Module, name: str, value: Any) -> Any:
        if isinstance(value, Tensor) or not is_literal(value):
            return value
        if isinstance(getattr(type(layer), name, None), property):  # What it reads has been seen.
            return value
        return _frozen(self._scalar(self.placeholder(Place(self.paths[id(layer)], name), value)))

    def _call_leaf(self, layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if _ambient() != self._ambient:
            raise CaptureError("it switches autograd or autocast")
        nodes, keywords = self.argument((args, kwargs))
        plain = map_aggregate((args, kwargs), lambda v: example(v.source) if isinstance(v, Symbol) else v)
        path, last = self.paths[id(layer)], self.graph.create_node("call_function", print)
        with self._within(layer):
            result = call(*plain[0], **plain[1])
            names = [name for name in getattr(layer, "__constants__", ()) if name != "inplace"]
            names += ["training"] * (type(layer) in NORMS and bool(layer.track_running_stats))
            settings = {name: getattr(layer, name) for name in names}
        work = list(itertools.takewhile(lambda node: node is not last, reversed(self.graph.nodes)))
        self.graph.erase_node(last)
        output = self.argument(result)
        is_simple = len(args) == 1 and not kwargs and not any(vars(layer)[table] for table in HOOK_TABLES)
        if is_simple and type(layer) is nn.Identity:
            self.calls.append(LayerCall(path, layer, settings, None, None))
            return result
        ends = work and (work[0], work[0].args[:1])
        if is_simple and (len(work) == 1 or type(layer) in NORMS) and (output, nodes) == ends:
            self.calls.append(LayerCall(path, layer, settings, output, form_of(output)))
            for node in work:
                node.meta["layer"] = self.calls[-1]
            return result
        value = fx.map_arg(output, example)
        for node in work:
            self.graph.erase_node(node)
        return self._result(self.add(call_layer, (path, *nodes), value, keywords), value)

    @contextlib.contextmanager
    def _within(self, layer: nn.Module) -> Iterator[None]:
        with _with_attributes(self, _inside_layer=True), contextlib.ExitStack() as stack:
            # The written call reads the layer itself, and is right in either mode. Training lets the most be
            # fused, and the cumulative average would read the counter's value.
            for norm in (part for part in layer.modules() if type(part) in NORMS):
                momentum = 0.1 if norm.momentum is None else norm.momentum
                stack.enter_context(_with_attributes(norm, training=True, momentum=momentum))
            yield


@contextlib.contextmanager
def _with_attributes(owner: Any, **values: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


def _is_leaf(layer: nn.Module) -> bool:
    """PyTorch's own layers are called as they are."""
    return type(layer).__module__.startswith("torch.nn.") and not isinstance(layer, _CONTAINERS)


_BOOKKEEPING = set(dir(nn.Module())) - {"training"}


def _is_bookkeeping(name: str) -> bool:
    return name in _BOOKKEEPING or name.startswith("__")


def _frozen(value: Any) -> Any:
    """A change to a list or a dictionary would be lost, so forward gets one that refuses it."""
    return map_aggregate(value, lambda item: item) if isinstance(value, list | dict) else value


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(_holds_tensor, value)))


def _describe(value: Any) -> str | None:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return None if isinstance(value, tuple | list | dict) or is_literal(value) else type(value).__name__
