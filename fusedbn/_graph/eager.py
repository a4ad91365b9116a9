"""Runs a graph without Inductor. Dynamo's graphs are made for AOTAutograd, and some things need mending."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from fusedbn._graph.nodes import CHECKPOINT, operation, sees_functions
from fusedbn._graph.stretches import replay_stretches
from fusedbn._torch import overrides_operators


def run_as_it_is(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _keep_checkpointing(module)
    replay_stretches(module)
    # The graph already holds what their __torch_function__ does. Torch 2.11 would do it a second time.
    traced_through = [sees_functions(input) and not overrides_operators(type(input)) for input in inputs]
    if not any(traced_through):
        return module.forward

    def forward(*inputs: Any) -> Any:
        pairs = zip(inputs, traced_through, strict=True)
        return module.forward(*(input.as_subclass(Tensor) if strip else input for input, strip in pairs))

    return forward


def _keep_checkpointing(module: fx.GraphModule) -> None:
    """Run as it is, a region of torch 2.11 would keep all its tensors, unless it has a selective policy."""
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in (node for node in part.graph.nodes if operation(node) == CHECKPOINT):
            if not any("context_fn" in key for key in getattr(part, node.args[0].target).meta):
                node.target, node.kwargs = checkpoint, node.kwargs | {"use_reentrant": False}
                part.recompile()
