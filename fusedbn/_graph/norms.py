"""Where a site starts: PyTorch's BatchNorm with its layer's counter, or the operator of fusedbn's layers."""

import re
from types import FunctionType
from typing import Any

from torch import fx

from fusedbn._graph.effects import Memory, is_count
from fusedbn._graph.nodes import bind, example, group_of, nodes_in, number, operation, operator_name, tensor
from fusedbn._graph.operations import OWN_LAYER
from fusedbn._graph.site import Mismatch, Site, require_stock
from fusedbn._norm import layer_kernels
from fusedbn._ops.checks import check_operands
from fusedbn._ops.dispatch import kernels_serve
from fusedbn._ops.operands import Operands, Running, operands_from

NORM_KIND = "fusedbn_norm"  # in the `meta` of a BatchNorm that stands for other nodes: its kind
_BUFFERS = ("running_mean", "running_var")
_DEFAULTS = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
_BUILTIN = ("input", "weight", "bias", *_BUFFERS, "training", "momentum", "eps", "cudnn_enabled")


def is_batch_norm(node: fx.Node) -> bool:
    return operation(node) in ("batch_norm", OWN_LAYER)


def start(node: fx.Node, memory: Memory, needs_kernels: bool) -> Site:
    site = (_from_own_layer if operation(node) == OWN_LAYER else _from_stock)(node, memory)
    input = tensor(site.input)
    if input is None or any(tensor(operand) is None for operand in nodes_in(site.arguments())):
        raise Mismatch("it is given a tensor subclass, a transform's tensor, or a size that depends on data")
    if needs_kernels and not kernels_serve(input, layer_kernels):
        raise Mismatch(f"the kernels do not serve this {input.device.type} tensor")
    operands = Operands(input, example(site.weight), example(site.bias))
    try:
        check_operands(operands, Running(*map(example, site.running)), site.training, bool(site.limits))
    except (RuntimeError, ValueError) as error:  # PyTorch takes more, such as a weight of any shape
        raise Mismatch(f"the kernels refuse it: {error}") from error
    return site


def _setting(name: str, argument: Any) -> float:
    if (value := number(argument)) is None:
        raise Mismatch(f"its {name} is not a plain number")
    return value


def _from_stock(node: fx.Node, memory: Memory) -> Site:
    require_stock("batch_norm")
    is_functional = isinstance(node.target, FunctionType)
    given = bind(node, "input", *_BUFFERS, **_DEFAULTS) if is_functional else bind(node, *_BUILTIN)
    if given is None or not isinstance(given["training"], bool):
        raise Mismatch("its arguments are unusual")
    count = _count_before(node, given["input"]) if given["training"] and given["running_mean"] else None
    momentum, eps = _setting("momentum", given["momentum"]), _setting("eps", given["eps"])
    running = given["running_mean"], given["running_var"], count and count.args[0], momentum
    state = given["weight"], given["bias"], running, given["training"], eps
    return Site(memory, (count, node) if count else (node,), given["input"], *state)


def _count_before(node: fx.Node, input: fx.Node) -> fx.Node | None:
    """The kernel can advance any one counter on its device, so whose it is does not matter."""
    previous = node.prev
    while operation(previous) == "item" and example(previous.args[0]).is_floating_point():  # a symbolic eps
        previous = previous.prev
    return previous if is_count(previous) and example(previous).device == example(input).device else None


def _from_own_layer(node: fx.Node, memory: Memory) -> Site:
    tensors, kind, parameter, mean, variance, counter, momentum, training, eps, limits = node.args[:10]
    given: Any = operands_from(tensors, kind, _setting("activation", parameter))  # type: ignore[arg-type]
    # Renorm's plain operator is in a graph only with copies of the buffers, which another node moves.
    is_part = limits and training and operator_name(node.target) == OWN_LAYER
    if is_part or given.projection or given.pre_scale or given.pre_bias:
        raise Mismatch("it is a call of fusedbn's kernels already, and stays as it is")
    running = mean, variance, counter, None if momentum is None else _setting("momentum", momentum)
    state = given.weight, given.bias, running, bool(training), _setting("eps", eps)
    site = Site(memory, (node,), given.input, *state, residual=given.residual, activation=given.activation)
    return site.joined(limits=tuple(_setting("limit", limit) for limit in limits), group=group_of(node))  # type: ignore[union-attr]


def kind_of(node: fx.Node, site: Site) -> str:
    """As the report calls it."""
    kind = "Sync" * bool(site.group) + ("BatchRenorm" if site.limits else "BatchNorm")
    return node.meta.get(NORM_KIND, kind)


def layer_name(node: fx.Node) -> str:
    """The layer's name in the model, from the way in which Dynamo reached it, or else its tensors."""
    for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()):
        names = re.findall(r"\w+", re.sub(r"\b(L|G|getattr|_modules|__dict__)\b", "", path))
        if len(names) > 1 and "conversion" not in names:
            return ".".join(names[1:])
    for source in node.all_input_nodes:
        if found := re.search(r"_modules_(.+)_(?:parameters|buffers)_", source.name):
            return found[1].replace("_modules_", ".")
    return node.name
