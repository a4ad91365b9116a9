"""Runs a graph without Inductor. Dynamo makes its graphs for a compiler, and leaves some things to that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from fusedbn._graph.effects import is_counter
from fusedbn._graph.first_order import apply_first_order
from fusedbn._graph.nodes import graphs_in, group_of, higher_order_name, operation, sees_functions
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
    exchanges = any(group_of(node) for part in graphs_in(module) for node in part.graph.nodes)

    def forward(*inputs: Any) -> Any:
        if any_function_mode():
            with without_function_modes():
                return forward(*inputs)
        if strips:
            pairs = zip(inputs, traced_through, strict=True)
            inputs = tuple(input.as_subclass(Tensor) if strip else input for input, strip in pairs)
        return module.forward(*(_with_gradients_together(inputs) if exchanges else inputs))

    return forward


def _with_gradients_together(inputs: Sequence[Any]) -> list[Any]:
    """The parameters get their gradients when the whole graph's backward is done, as with a compiler.

    DDP makes a collective when a gradient is ready. That must come between the same two of the layers' on
    every rank, and a rank that fuses a convolution has that weight's gradient later than one that does not.
    """
    places = [i for i, input in enumerate(inputs) if isinstance(input, nn.Parameter) and input.requires_grad]
    aliases = _Together.apply(*(inputs[i] for i in places)) if places and torch.is_grad_enabled() else ()
    by_place = dict(zip(places, aliases, strict=False))
    return [by_place.get(i, input) for i, input in enumerate(inputs)]


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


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
    node.target = _named(functools.partial(_checkpoint, context_fn=contexts), CHECKPOINT)
    node.kwargs = keywords


def _checkpoint(region: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    """Dynamo makes a layer's counter an input of the region, and `checkpoint` refuses one that changes."""
    counters = {i: t for i, t in enumerate(inputs) if isinstance(t, Tensor) and is_counter(t)}

    def run(*others: Any) -> Any:
        return region(*(counters.get(i, other) for i, other in enumerate(others)))

    return checkpoint(run, *(None if i in counters else t for i, t in enumerate(inputs)), **keywords)


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A graph's code calls its functions by name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = name
    return call
