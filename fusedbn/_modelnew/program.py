"""One run of a forward, as a graph that the backend has rewritten."""

import contextlib
import inspect
import logging
import random
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from fusedbn._graph.backend import ALL_FUSIONS
from fusedbn._graph.nodes import example, operation, usual_size
from fusedbn._graph.norms import is_batch_norm
from fusedbn._graph.rewrite import Settings, rewrite
from fusedbn._modelnew.cats import extend_earlier_cats
from fusedbn._modelnew.spelling import Unwritable, is_literal
from fusedbn._modelnew.tracer import CaptureError, Place, Tracer, users_line
from fusedbn._torch import needs_values
from fusedbn.fused import require

# For the mean BatchNorm. With fewer, the GPU waits for the host, which channels-last costs a tenth more.
FEWEST_ELEMENTS_TO_MOVE = 2**22


class LiveFactor(float):
    """A setting as the fusions want it, a plain number, that still knows its node."""

    source: fx.Node


def fused_program(
    model: nn.Module, inputs: Sequence[Any], unused: set[str], on_gpu: bool, replayed: bool
) -> Tracer:
    """`unused` names the arguments of forward whose values do not matter. `replayed`: by a CUDA graph."""
    with torch.no_grad():
        plain = _trace(model, inputs, unused, False, on_gpu)
    # A symbol can be told from a number, by `is` or `isinstance`. Then the forward has gone another way.
    for symbolic in (True, False):
        with contextlib.suppress(CaptureError), torch.enable_grad():
            tracer = _trace(model, inputs, unused, symbolic, on_gpu)
            if tracer.log == plain.log:
                _fuse(tracer, replayed)
                return tracer
    raise CaptureError(f"{definition_of(model)}: it does not do the same in each call, or under no_grad")


def definition_of(model: nn.Module) -> str:
    code = inspect.unwrap(type(model).forward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}: forward"


def _random_state() -> Any:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and repr(numpy.random.get_state()[2:])


def _trace(model: nn.Module, inputs: Sequence[Any], unused: set[str], symbolic: bool, on_gpu: bool) -> Tracer:
    tracer, drawn = Tracer(model, symbolic, on_gpu), _random_state()
    try:
        bound = inspect.signature(model.forward).bind(*inputs)
        bound.apply_defaults()
        for name in (name for name in bound.arguments if name not in unused):
            bound.arguments[name] = tracer.given(Place(None, name), bound.arguments[name])
        with _without_logging(), tracer.watching():
            result = tracer.argument(model.forward(*bound.args, **bound.kwargs))
    except Exception as error:
        line = users_line(traceback.extract_tb(error.__traceback__)[1:])
        place = definition_of(model) if line == "forward" else line
        raise CaptureError(f"{place}: {_cause(error)}") from error
    if drawn != _random_state():
        raise CaptureError(f"{definition_of(model)}: it draws random numbers outside PyTorch")
    if not is_literal(result):
        raise CaptureError(f"{definition_of(model)}: it returns something other than tensors and numbers")
    tracer.graph.output(result)
    return tracer


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    """Fake tensors log each error that they raise, and some runs are meant to find one."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _cause(error: Exception) -> str:
    if needs_values(error):
        return "its result, or the size of that, depends on a tensor's values"
    if "immutable_" in str(error):
        return "it changes a list or a dictionary of the model"
    first = (str(error).splitlines() or [""])[0]
    return first if isinstance(error, CaptureError | Unwritable) else f"{type(error).__name__}: {first}"


def _fuse(tracer: Tracer, replayed: bool) -> None:
    graph = tracer.graph
    _drop_unused_scalars(graph)
    factors = list(_give_numbers(tracer))
    readers = {node: list(node.users) for node in graph.nodes if _is_number(node)}
    extend_earlier_cats(graph)
    may_move = replayed or not _waits_for_the_host(graph)
    settings = Settings(ALL_FUSIONS, False, False, may_change_layout=may_move, needs_kernels=False)
    rewrite(fx.GraphModule(nn.Module(), graph), (), settings)
    kept: set[int] = set()
    for node in graph.nodes:
        fx.node.map_aggregate((node.args, node.kwargs), lambda value: kept.add(id(value)))
    for factor in factors:
        if id(factor) not in kept:  # A fusion has made something else of it.
            tracer.pin(factor.source)
    remaining = set(graph.nodes)
    for node, users in readers.items():
        if node in remaining and not remaining.issuperset(users):  # A fusion may have read its value.
            with graph.inserting_before(_after_inputs(node)):
                tracer.pin(node)


def _waits_for_the_host(graph: fx.Graph) -> bool:
    sizes = [usual_size(example(node).numel()) for node in graph.nodes if is_batch_norm(node)]
    return sum(sizes) < FEWEST_ELEMENTS_TO_MOVE * len(sizes)


def _is_number(node: fx.Node) -> bool:
    return is_scalar(node) or (node.op == "placeholder" and is_literal(example(node)))


def _drop_unused_scalars(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and is_scalar(node):
            graph.erase_node(node)


def is_scalar(node: fx.Node) -> bool:
    """Whether it only reads or computes something other than tensors."""
    value = example(node)
    is_call = node.op.startswith("call_") and node.target is not require
    return is_call and value is not None and is_literal(value)


def _give_numbers(tracer: Tracer) -> Iterator[LiveFactor]:
    """Puts the values of the model's settings where a fusion would look for them."""
    for node in list(tracer.graph.nodes):
        is_arithmetic = operation(node) in ("add", "sub", "mul", "div") and not is_scalar(node)
        if not is_arithmetic and not is_batch_norm(node):
            continue
        for source in node.all_input_nodes:
            value = example(source)
            if is_arithmetic and type(value) is float and "place" in source.meta:
                number: Any = LiveFactor(value)
                number.source = source
                if source.meta["place"].path is None:  # An argument may be anything in the next call.
                    continue
                yield number
            elif not is_arithmetic and is_literal(value):
                # Not next to it, where the layer's counter has to be.
                with tracer.graph.inserting_before(_after_inputs(source)):
                    number = tracer.pin(source)
            else:
                continue
            _replace_input(node, source, number)


def _after_inputs(node: fx.Node) -> fx.Node:
    node = node.next
    while node.op == "placeholder":
        node = node.next
    return node


def _replace_input(node: fx.Node, source: fx.Node, value: Any) -> None:
    arguments: Any = fx.map_arg((node.args, node.kwargs), lambda n: value if n is source else n)
    node.args, node.kwargs = arguments
