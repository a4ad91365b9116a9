"""`preview`: the backend's own rewrite, on a graph that is never run."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

from fusedbn._convert.obstacles import is_norm, rebuilds_its_network
from fusedbn._convert.sandbox import sandbox
from fusedbn._convert.swap import check_model
from fusedbn._graph.backend import ALL_FUSIONS
from fusedbn._graph.nodes import example, graphs_in, tensor, usual_size
from fusedbn._graph.norms import is_batch_norm, layer_name
from fusedbn._graph.rewrite import Settings, rewrite
from fusedbn._ops.stand_ins import standing_in
from fusedbn._report import Outcome, Preview

_UNSEEN = "it is not called, or runs outside torch.compile's graphs"


def preview(model: nn.Module, /, *example_inputs: Any, **example_keywords: Any) -> Preview:
    """What `torch.compile(model, backend="fusedbn")` would fuse on a GPU, and why not the rest.

    It needs no GPU and no compiler, computes nothing, and leaves the model as it is. The answer depends on
    the inputs' sizes and memory format, the model's mode, grad mode and autocast, so give those of your
    training. For a model on the CPU, `torch.autocast("cpu", torch.bfloat16)` stands for the GPU's autocast.
    """
    check_model(model)
    if not example_inputs and not example_keywords:
        raise TypeError("preview needs example inputs, as in preview(model, x)")
    if rebuilds_its_network(model):
        raise ValueError(
            "calling a YOLO predicts; preview its network, as in preview(model.model.train(), x)"
        )
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, tensors)):
        raise ValueError("the model has lazy parameters: run it once first")
    if any(value.is_meta for value in tensors):
        raise ValueError("the model is on the meta device, which has no autocast: put it on the CPU")
    on_cpu, inputs = not any(value.is_cuda for value in tensors), (example_inputs, example_keywords)
    found = None
    with contextlib.suppress(Exception):  # Unless it is a break in the graph, it comes again.
        found = _rewritten(model, inputs, on_cpu, fullgraph=True)
    try:
        graphs, unseen = found or _rewritten(model, inputs, on_cpu, fullgraph=False)
    finally:
        if found is None:
            torch.compiler.reset()  # After a break, the graphs are kept with the model's own functions.
    sites = [site for graph in graphs for site in graph]
    sites += [Outcome(name, reason=_UNSEEN) for name in unseen]
    is_narrow = torch.is_autocast_enabled("cuda") or (on_cpu and torch.is_autocast_enabled("cpu"))
    is_narrow = is_narrow or any(value.is_floating_point() and value.element_size() == 2 for value in tensors)
    return Preview(tuple(sites), graphs=len(graphs), in_16_bits=is_narrow, training=model.training)


def _rewritten(
    model: nn.Module, inputs: Any, on_cpu: bool, fullgraph: bool
) -> tuple[list[list[Outcome]], list[str]]:
    """Each graph's outcomes, and the layers whose tensors are in no graph."""
    graphs: list[list[Outcome]] = []
    given: set[int] = set()

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        given.update(map(id, examples))
        sizes, results = _sizes_by_layer(module), module.graph.output_node().args[0]
        values = [example(result) for result in results]  # type: ignore[union-attr]
        outcomes = rewrite(module, examples, Settings(ALL_FUSIONS, inductor=True, traced=True))
        graphs.append(
            [dataclasses.replace(o, bytes=sizes[o.name].pop(0) if sizes[o.name] else 0) for o in outcomes]
        )
        return lambda *_: [_zeros_like(value) for value in values]

    # Dynamo keeps its graphs with a function's code, so they go with this copy.
    call = FunctionType(_call.__code__.replace(), dict(globals()))
    with contextlib.ExitStack() as stack:
        has_gradients = torch.is_grad_enabled()
        inputs = stack.enter_context(sandbox(model, inputs))
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        stack.enter_context(torch.compiler.set_stance("default"))
        stack.enter_context(standing_in(on_cpu))
        if on_cpu and torch.is_autocast_enabled("cuda"):
            stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
        torch.compile(call, backend=backend, dynamic=False, fullgraph=fullgraph)(model, *inputs)
        norms = {name: layer for name, layer in model.named_modules() if is_norm(layer)}
        held = {name: {*map(id, [*norm.parameters(), *norm.buffers()])} for name, norm in norms.items()}
    return graphs, [name for name, tensors in held.items() if tensors and not tensors & given]


def _call(model: nn.Module, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return model(*inputs, **keywords)


def _sizes_by_layer(module: fx.GraphModule) -> dict[str, list[int]]:
    """The bytes of each call's result. A layer that spells out its arithmetic has its largest tensor's."""
    calls, largest = defaultdict(list), defaultdict[str, int](int)
    for node in (node for part in graphs_in(module) for node in part.graph.nodes):
        if node.op.startswith("call_") and (value := tensor(node)) is not None:
            name, size = layer_name(node), usual_size(value.numel()) * value.element_size()
            largest[name] = max(largest[name], size)
            if is_batch_norm(node):
                calls[name].append(size)
    return defaultdict(list, {name: [size] for name, size in largest.items()} | calls)


def _zeros_like(value: Any) -> Any:
    """For the code after a break in the graph. It is no leaf, so that it may be changed in place."""
    if not isinstance(value, Tensor):
        return value
    sizes, strides = ([*map(usual_size, numbers)] for numbers in (value.shape, value.stride()))
    zeros = torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device).zero_()
    return zeros.requires_grad_().clone() if value.requires_grad else zeros
