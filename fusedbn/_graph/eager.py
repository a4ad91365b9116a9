"""Runs a graph without Inductor. Dynamo makes its graphs for a compiler, and leaves some things to that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from fusedbn._graph.first_order import apply_first_order
from fusedbn._graph.nodes import graphs_in, higher_order_name, operation, sees_functions
from fusedbn._graph.operations import CHECKPOINT
from fusedbn._torch import any_function_mode, overrides_operators, without_function_modes


def run_as_it_is(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    for part in graphs_in(module):
        for node in part.graph.nodes:
            _mend(node, part)
        part.recompile()
    # The graph already holds what a subclass's or a mode's __torch_function__ does. Older releases of
    # PyTorch would do it a second time.
    traced_through = [sees_functions(input) and not overrides_operators(type(input)) for input in inputs]
    strips = any(traced_through)

    def forward(*inputs: Any) -> Any:
        if any_function_mode():
            with without_function_modes():
                return forward(*inputs)
        if strips:
            pairs = zip(inputs, traced_through, strict=True)
            inputs = tuple(input.as_subclass(Tensor) if strip else input for input, strip in pairs)
        return module.forward(*inputs)

    return forward


def _mend(node: fx.Node, owner: fx.GraphModule) -> None:
    """Replaces an operator that runs another graph, where it is right only for a compiler."""
    target: Any = node.target
    name = higher_order_name(target)
    if operation(node) == CHECKPOINT:
        _as_real_checkpoint(node, getattr(owner, str(node.all_input_nodes[0].target)))
    elif name == "autograd_function_apply":
        node.target = _named(functools.partial(apply_first_order, target), name)
    elif name == "invoke_subgraph":  # Older releases run it on fake tensors only.
        node.target = _named(lambda region, _identifier, *inputs: region(*inputs), name)


def _as_real_checkpoint(node: fx.Node, region: fx.GraphModule) -> None:
    """Dynamo's operator draws new random numbers when it recomputes, or else keeps all its tensors."""
    contexts = next((value for key, value in region.meta.items() if "context_fn" in key), noop_context_fn)
    keywords = {**node.kwargs, "use_reentrant": False}
    if node.kwargs.get("use_reentrant") is not False:  # That kind recomputes the region to its end.
        keywords["early_stop"] = False
    node.target = _named(functools.partial(checkpoint, context_fn=contexts), CHECKPOINT)
    node.kwargs = keywords


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A graph's code calls its functions by name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = name
    return call
