"""Reading a node of Dynamo's graph: what it calls, with which arguments, and what it gives."""

import operator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from fusedbn._graph.operations import CHECKPOINT, FUSED, OPERATION, OWN_LAYER
from fusedbn._norm.one_node import ONE_NODE
from fusedbn._torch import FUNCTION_HOMES, is_fake

_AUGMENTED = {f"i{name}": f"{name}_" for name in dir(operator) if hasattr(operator, f"__i{name}__")}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}


def _shapes() -> Any:
    from torch.fx.experimental import symbolic_shapes  # slow to import, and this module comes with fusedbn

    return symbolic_shapes


def is_dynamic(value: Any) -> bool:
    return _shapes().has_free_symbols(value)


def operator_name(target: Any) -> str | None:
    """Such as "aten::mm", if `target` is an overload of a registered operator."""
    return target.name().partition(".")[0] if isinstance(target, type(torch.ops.aten.mm.default)) else None


def higher_order_name(target: Any) -> str | None:
    """Such as "cond", if a node with this target runs other graphs."""
    return target.__name__ if getattr(target, "namespace", None) == "higher_order" else None


def _spelling(node: fx.Node) -> str | None:
    target = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return None
    if OPERATION in node.meta:
        return node.meta[OPERATION]
    if (higher_order_name(target) or "").endswith("activation_checkpoint"):
        return CHECKPOINT
    if isinstance(target, BuiltinFunctionType) and target.__module__ in (*FUNCTION_HOMES, "builtins"):
        return _AUGMENTED.get(target.__name__, target.__name__)
    # A patch can copy a function's name and module, but not its globals.
    if isinstance(target, FunctionType) and target.__globals__.get("__name__") in FUNCTION_HOMES:
        return target.__name__
    return OWN_LAYER if operator_name(target) in (OWN_LAYER, ONE_NODE) else None


def operation(node: fx.Node) -> str | None:
    """One name for a function, its method, its operator and their in-place forms. None for foreign code."""
    name = _spelling(node)
    name = name if name is None or name.endswith("__") else name.removesuffix("_")
    return _SYNONYMS.get(name or "", name)


def group_of(node: fx.Node) -> tuple[str, int] | None:
    """For a synchronised norm, fused or not, its process group's name and size."""
    found: Any = node.args[10:12] if operator_name(node.target) == ONE_NODE else None
    if operation(node) == FUSED:
        found = node.kwargs["group"]
    return found if found and found[0] else None


def is_in_place(node: fx.Node) -> bool:
    """Whether the node's spelling says that it changes its first argument."""
    name = _spelling(node) or ""
    if isinstance(node.target, FunctionType):
        code = node.target.__code__
        given = dict(zip(code.co_varnames[: code.co_argcount], node.args, strict=False)) | node.kwargs
        if given.get("inplace", False) is not False:
            return True
    return name.endswith("_") or name == "setitem"


def describe(node: fx.Node) -> str:
    if node.op == "output":
        return "the end of the graph"
    return operation(node) or getattr(node.target, "__name__", node.name)


def bind(node: fx.Node, *required: str, **defaults: Any) -> dict[str, Any] | None:
    """The node's arguments by name. None if it lacks one or has others, such as `out`."""
    names = [*required, *defaults]
    given = dict(zip(names, node.args, strict=False))
    if len(node.args) > len(names) or not node.kwargs.keys() <= set(names) - given.keys():
        return None
    bound = defaults | given | node.kwargs
    return bound if len(bound) == len(names) else None


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module itself, and the regions that it runs."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def nodes_in(*arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, lambda node: found.append(node))
    return found


def example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def tensor(argument: Any) -> Tensor | None:
    """A node's fake tensor, if its value is a plain tensor whose size does not depend on data."""
    value = example(argument)
    is_plain = is_fake(value) and value.layout == torch.strided and not value.is_nested
    return value if is_plain and not _shapes().has_free_unbacked_symbols(value) else None


def sees_functions(input: Any) -> bool:
    """Whether a real input of the graph is of a tensor subclass with a `__torch_function__`."""
    if not isinstance(input, Tensor) or type(input) is Tensor or is_fake(input):
        return False
    return type(input).__torch_function__ is not torch.nn.Parameter.__torch_function__


def number(argument: Any) -> float | None:
    """A setting's value. If Dynamo made it symbolic, this adds a guard, as PyTorch's own operator would."""
    value = example(argument)
    if isinstance(value, torch.SymFloat | torch.SymInt):
        return None if _shapes().has_free_unbacked_symbols(value) else float(value)
    return float(value) if isinstance(value, int | float) else None


def usual_size(size: Any) -> int:
    """A size as it was when traced. Choices that are right either way use it, and so need no guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def same_shape(first: Tensor, second: Tensor) -> bool:
    pairs = zip(first.shape, second.shape, strict=False)
    return first.dim() == second.dim() and all(_shapes().guard_or_false(a == b) for a, b in pairs)


def difference(first: Tensor, second: Tensor) -> str | None:
    """What tells two tensors apart, their values aside."""
    if first.dtype != second.dtype or first.device != second.device:
        return "type"
    if not same_shape(first, second):
        return "shape"
    dimensions = zip(first.shape, first.stride(), second.stride(), strict=True)
    alike = all(usual_size(size) == 1 or _shapes().guard_or_false(a == b) for size, a, b in dimensions)
    return None if alike else "memory format"
