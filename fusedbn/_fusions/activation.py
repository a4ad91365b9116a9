"""An activation: by its name, or written out as a product. A ReLU may follow it."""

from typing import Any

from torch import fx, nn

from fusedbn._graph.nodes import bind, is_in_place, number, operation, tensor
from fusedbn._graph.site import Mismatch, Site, follower, require_alike, require_stock
from fusedbn._ops import activations
from fusedbn._ops.activations import NO_ACTIVATION, RELU, SATURATING, Activation, parse_activation, rectified

_MODULES = {name: kind for kind, name in activations.ACTIVATION_MODULES.items()}
# The settings that functions take between the input and `inplace`. `clamp` is absent: its gradient at a
# limit is 1, where ReLU's is 0.
_SETTINGS: dict[str, dict[str, Any]] = {name: {} for name in (*_MODULES, *SATURATING)} | {
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
}
_FACTORS = {("sigmoid",): "silu", ("softplus", "tanh"): "mish"}


def activation_after(source: fx.Node) -> tuple[list[fx.Node], Activation] | None:
    return _written_out(source) or _named(follower(source))


def after(site: Site) -> Site | None:
    if (found := activation_after(site.last)) is None:
        return None
    nodes, step = found
    whole = step if site.activation == NO_ACTIVATION else rectified(site.activation) if step == RELU else None
    if whole is None:
        return None
    _require_plain(nodes, step, site.last)
    return site.joined(*nodes, activation=whole)


def before(site: Site) -> Site | None:
    """As in convolution, ReLU, BatchNorm. The kernels take one activation, on either side."""
    last = site.leader()
    if last is None or site.residual or {site.activation, site.first_activation} != {NO_ACTIVATION}:
        return None
    for source in last.all_input_nodes:
        found = _written_out(source) or _named(last)
        if not (found and found[0][-1] is last and activations.put_first(found[1])) or tensor(source) is None:
            continue
        nodes, activation = found
        _require_plain(nodes, activation, source)
        # Backward will read it, where PyTorch's ReLU keeps its result instead.
        if not site.memory.ends_at(source, last):
            raise Mismatch("what is activated before it has other uses")
        return site.joined(*nodes, input=source, first_activation=activation)
    return None


def _require_plain(nodes: list[fx.Node], activation: Activation, source: fx.Node) -> None:
    require_stock(activations.name_of(activation))
    for node in nodes:
        require_alike(node, source)


def _named(node: fx.Node) -> tuple[list[fx.Node], Activation] | None:
    name = operation(node) or ""
    given = bind(node, "input", **_SETTINGS[name], inplace=False) if name in _SETTINGS else None
    if given is None:
        return None
    settings = [given[key] if isinstance(given[key], str) else number(given[key]) for key in _SETTINGS[name]]
    if name in SATURATING:
        return [node], SATURATING[name]
    if name == "hardtanh":
        return ([node], parse_activation("relu6")) if settings == [0, 6] else None
    # In place, PyTorch takes the gradient from the result, which is another matter if signs are lost.
    if None in settings or (is_in_place(node) and any(value < 0 for value in settings)):  # type: ignore[operator]
        return None
    module: nn.Module = _MODULES[name](*settings)
    return [node], parse_activation(module)


def _written_out(source: fx.Node) -> tuple[list[fx.Node], Activation] | None:
    """`x * sigmoid(x)` and `x * tanh(softplus(x))`."""
    if len(source.users) != 2:
        return None
    link, product = sorted(source.users)
    factor: list[fx.Node] = []
    while link is not product:
        is_plain = len(link.users) == len(link.args) == 1 and not link.kwargs and not is_in_place(link)
        if not is_plain or len(factor) == 2:
            return None
        factor.append(link)
        (link,) = link.users
    name = _FACTORS.get(tuple(map(operation, factor)))  # type: ignore[arg-type]
    is_product = operation(product) == "mul" and len(product.args) == 2 and not product.kwargs
    return ([*factor, product], parse_activation(name)) if name and is_product else None
