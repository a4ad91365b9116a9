"""A `cat` along the channels that is never stored: a 1x1 convolution reads its parts in place.

A norm may stand between them, as in a dense block, where many norms read one part. The part's moments are
then taken once. In backward each norm sends the part what its second step needs, and one pass adds them up.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusedbn._fusions import stored1x1
from fusedbn._fusions.conv1x1 import has_tensor_cores_for
from fusedbn._fusions.deferred import Deferred, defer
from fusedbn._fusions.product import (
    Convolution,
    Geometry,
    Produced,
    convolution_after,
    convolution_at,
    is_worth_the_host,
)
from fusedbn._graph.effects import Memory, storages
from fusedbn._graph.layout import runs_channels_last
from fusedbn._graph.nodes import bind, example, nodes_in, operation, tensor
from fusedbn._graph.operations import CONSUMER, FUSED
from fusedbn._graph.site import FusedCall, Mismatch
from fusedbn._norm import Normalized, Operands, Source, check_source, moments, normalized, why_stored
from fusedbn._norm.consumer import Steps, Tensors
from fusedbn._norm.value import as_it_is
from fusedbn._ops.checks import check_batch_size, check_operands, needs_gradient
from fusedbn._ops.dispatch import lazy_extension
from fusedbn._ops.fakes import new_rows
from fusedbn._ops.operands import Coefficients, replaced
from fusedbn.extensions.loader import OPS

_MAX_PARTS = 64  # and readers of a part: the limits of arguments.h in csrc/fusions/stored1x1/ and cat/
_MAILBOX = 3  # tensors for each reader


def is_faster(rows: int, inputs: int, normalizes: bool) -> bool:
    """The kernels' times in `python tools/sweep_stored1x1.py routes`, less the passes that a `cat` takes."""
    return rows >= (3 if normalizes else 25) * inputs


class Part(NamedTuple):
    value: Tensor
    mailboxes: list[Tensors]  # one for each norm that is yet to read it
    moments: dict[tuple[int, ...], Any]  # of each `cat` that ends with it, by the parts before it
    second_name: Tensor  # of the value. The pass for the second steps adds the gradient under that name.


def part(value: Tensor, readers: int) -> Part:
    """For a tensor that is in the `cat`s of this many norms. It must not be changed before backward."""
    if not (_kernels_read(value) and needs_gradient(value)):
        return Part(value, [], {}, value)
    second_name, *boxes = _Mailboxes.apply(value, min(readers, _MAX_PARTS))
    return Part(value, _by_reader(boxes), {}, second_name)


def _by_reader(tensors: Tensors) -> list[Tensors]:
    return [tensors[start : start + _MAILBOX] for start in range(0, len(tensors), _MAILBOX)]


def _second_name_of(held: Part) -> Tensor:
    return held.second_name


def joined(parts: Sequence[Part | Tensor]) -> Deferred:
    """Stands for `torch.cat(parts, 1)`, as the input of one `batch_norm`.

    That call must have a convolution as its product, or else defer its result for one.
    """
    given = [it if isinstance(it, Part) else Part(it, [], {}, it) for it in parts]
    values = [it.value for it in given]
    kinds = [(it.dtype, it.device, it.shape[:1], it.shape[2:]) for it in values]
    if not 0 < len(given) <= _MAX_PARTS or not all(map(_kernels_read, values)) or kinds[1:] != kinds[:-1]:
        return Deferred("convolution", [], torch.cat(values, 1))
    shape = values[0].size(0), sum(value.size(1) for value in values), *values[0].shape[2:]
    return Deferred("convolution", [], values[0].new_empty(()).expand(shape), parts=given)


def _kernels_read(value: Tensor) -> bool:
    has_rows = value.dim() in (4, 5) and value.stride(1) == 1 and value.size(1) % 8 == 0
    return (
        has_rows
        and has_tensor_cores_for(value, value.dtype)
        and stored1x1.stored1x1_kernels()
        and cat_kernels()
    )


def normalize_parts(parts: Sequence[Part], operands: Operands, source: Source) -> Deferred:
    """`operands.input` has only the shape and the type of their `cat`."""
    whole = operands.input
    check_source(source)
    check_operands(operands, source.running, source.training, source.is_renorm())
    if source.training and source.exchange is None:
        check_batch_size(whole)
    if source.training:
        with torch.set_grad_enabled(False):
            source = replaced(source, moments=_moments_of(parts))
    value = normalized(replaced(operands, input=_alike(whole)), source)
    return Deferred("convolution", [], whole, parts=parts, of_parts=value)


def _alike(whole: Tensor) -> Tensor:
    """The steps for each channel read nothing of the input but its type and its channels."""
    return whole.new_empty(2, whole.size(1))


def _moments_of(parts: Sequence[Part]) -> Tensor:
    *earlier, last = parts
    if (key := tuple(map(id, earlier))) not in last.moments:
        if earlier:
            halves = _moments_of(earlier), _moments_of([last])
            rows = torch.cat([half[:-1].view(3, -1) for half in halves], 1)
            found = torch.cat([rows.flatten(), halves[1][-1:]])
        else:
            found = moments(last.value)
        last.moments[key] = found, earlier  # While those live, no other part has their ids.
    return last.moments[key][0]


def load(held: Deferred, convolution: Convolution, operands: Operands, source: Source) -> Produced | None:
    (weight, geometry, _, dtype), value, values = convolution, held.of_parts, [it.value for it in held.parts]
    if not held.parts or not takes(held.value, weight, geometry, dtype, value is not None):
        return None
    trained = [value is not None and needs_gradient(it) for it in values]
    # A part may stand in a `cat` twice.
    wanted = [id(it) for it, trains in zip(held.parts, trained, strict=True) if trains]
    if any(len(it.mailboxes) < wanted.count(id(it)) for it in held.parts):
        return None
    boxes = [
        it.mailboxes.pop() if trains else [None] * _MAILBOX
        for it, trains in zip(held.parts, trained, strict=True)
    ]
    kind, others = functools.partial(_OfParts, len(values), any(trained)), [it for box in boxes for it in box]
    value = value or as_it_is(_alike(held.value))
    return stored1x1.produced(kind, value, weight, operands, source, None, *values, *others)[0]


def takes(input: Tensor, weight: Tensor, geometry: Geometry, dtype: torch.dtype, normalizes: bool) -> bool:
    most = stored1x1.MOST_OUTPUTS_AFTER_A_NORM if normalizes else stored1x1.MOST_OUTPUTS_IN_BACKWARD
    return weight.size(0) <= most and stored1x1.takes(input, weight, geometry, dtype)


class _OfParts(stored1x1.Stored1x1):
    """After the gate's place, it is given the parts and then their mailboxes."""

    def __init__(self, count: int, sends: bool, wide: bool, measures: bool) -> None:
        super().__init__(wide, measures)
        self.count, self.sends = count, sends

    def forward(self, value: Normalized, for_backward: bool, *others: Any) -> tuple[Tensors, Tensors]:
        weight, parts = others[1], others[3 : 3 + self.count]
        return OPS._stored1x1.default(*value.arguments(), parts, None, weight, self.measures), [
            weight,
            *parts,
        ]

    def backward(self, steps: Steps, saved: Tensors, *grads: Any) -> Tensors:
        (weight, *parts), value = saved, steps.value
        own = weight, self.wide, grads[0]
        if value.coefficients is None:
            dweight, *gradients = OPS._stored1x1_plain_backward.default(
                value.operands.input, parts, None, False, *own
            )
            return dweight, None, None, *gradients
        if not self.sends:
            return steps.run(OPS._stored1x1_backward.default, parts, *own)[:1]
        dweight, *filtered, totals = steps.run_first(OPS._stored1x1_backward.default, parts, *own)
        widths, sums = [it.size(1) for it in parts], totals[:-1].view(2, -1)
        if value.source.exchange is not None:  # The kernel divides by this rank's rows.
            sums = sums * (parts[0].numel() // widths[0] / totals[-1])
        sums_by_part = sums.split(widths, 1) if value.source.training else [None] * self.count
        boxes = zip(filtered, value.coefficients.split(widths, 1), sums_by_part, strict=True)
        sent = [it for box in boxes for it in box]
        return dweight, None, None, *[None] * self.count, *sent

    def backward_by_aten(self, steps: Steps, saved: Tensors, grads: Tensors) -> Tensors:
        (weight, *parts), value = saved, steps.value
        value = replaced(value, operands=replaced(value.operands, input=torch.cat(parts, 1)))
        stored = Steps(value, [True, *steps.wanted[1:]], steps.gradients)
        dweight = super().backward_by_aten(stored, [weight, None], grads)[1]
        gradient: Any = steps.gradients[0]
        steps.gradients[0] = None
        return None, dweight, None, *gradient.split([it.size(1) for it in parts], 1)


class _Mailboxes(torch.autograd.Function):
    """After the second name, three outputs for each reader.

    Their "gradients" are that before the activation, the norm's coefficients, and in training its sums.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, readers: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(value)
        shapes = value.shape, (len(Coefficients._fields), value.size(1)), (2, value.size(1))
        kinds = [*zip(shapes, (value.dtype, torch.float32, torch.float64), strict=True)] * readers
        boxes = [value.new_empty_strided(shape, [0] * len(shape), dtype=dtype) for shape, dtype in kinds]
        return value.detach(), *boxes

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        plain, sent = grads[0], [box for box in _by_reader(grads[1:]) if box[0] is not None]
        if not sent:
            return plain, None
        lists = [[box[place] for box in sent] for place in range(_MAILBOX)]
        return OPS._second_steps.default(*ctx.saved_tensors, *lists, plain), None


def match(call: FusedCall) -> None:
    node, normalizes = call["input"], call["product"] is None
    if operation(node) != "cat" or not call.needs_kernels or call["recomputed"] or len(node.users) > 1:
        return
    given, whole, user = bind(node, "tensors", dim=0), example(node), call.node
    if given is None or given["dim"] not in (1, 1 - whole.dim()) or not runs_channels_last(node):
        return
    if normalizes:
        found = (
            None
            if call.consumer or call["before"] or why_stored(call.operands)
            else convolution_after(call, user)
        )
        if found is None or operation(found[0]) != FUSED:
            return
        user, weight, geometry = found
    elif (convolution := convolution_at(user)) is not None and call.outcome.stores_product:
        weight, geometry = example(convolution[1][0]), Geometry(*convolution[1][2])
    else:
        return
    parts = given["tensors"]
    rows, inputs, _ = stored1x1.sizes_of(whole, weight)
    suits = (
        isinstance(parts, (list, tuple))
        and all(_may_be_part(tensor(it), whole) for it in parts)
        and nodes_in(call.node.kwargs).count(node) == 1
        and takes(whole, weight, geometry, call.others[user].output.dtype, normalizes)
        and is_faster(rows, inputs, normalizes)
        and is_worth_the_host(rows * inputs, call["traced"])
    )
    if not suits or not (stored1x1.stored1x1_kernels() and cat_kernels()):
        return
    if not all(map(call.memory.is_only_read, parts)):
        raise Mismatch("a part of the cat before it is changed, or leaves the graph")
    call.require_free_path([node, user] if normalizes else [node])
    call.memory.replace([node], CONSUMER, joined, [_read_by(call, it, node, normalizes) for it in parts])
    call.outcome = dataclasses.replace(call.outcome, before=("cat (never stored)", *call.outcome.before))
    if normalizes:
        call.extend(defer, "the 1x1 convolution after it", defer_for="convolution")
    stored1x1.mark_as_ours(call.others[user])


def _may_be_part(value: Tensor | None, whole: Tensor) -> bool:
    return (
        value is not None
        and (value.dim(), value.dtype) == (whole.dim(), whole.dtype)
        and value.size(1) % 8 == 0
    )


def _read_by(call: FusedCall, value: fx.Node, cat: fx.Node, normalizes: bool) -> fx.Node:
    """What stands for a part. Backward keeps it, so one that outside code could change is copied."""
    with cat.graph.inserting_before(cat):
        if storages(value) & call.memory.outside:
            copied = example(value).clone()
            value = cat.graph.call_method("clone", (value,))
            value.meta["example_value"] = copied
            call.memory.note(value)
        if not normalizes:
            return value
        shared = _part_before(cat, value) or call.memory.add(value, part, value, 0)
    shared.update_arg(1, shared.args[1] + 1)  # type: ignore[operator]
    return shared


def respell(node: fx.Node, memory: Memory) -> None:
    """A `cat` that is stored, such as a dense block's last, takes its parts under their second names.

    Its gradient must come from our kernels, so that its slices lie as the second steps read them.
    """
    if operation(node) != "cat" or any(operation(user) != FUSED for user in node.users):
        return
    for value in node.all_input_nodes:
        if (held := _part_before(node, value)) is not None:
            with node.graph.inserting_before(node):
                node.replace_input_with(value, memory.add(value, _second_name_of, held))


def _part_before(node: fx.Node, value: fx.Node) -> fx.Node | None:
    return next((user for user in value.users if user.target is part and user < node), None)


cat_kernels = lazy_extension("cat", {"_second_steps": lambda input, *_: new_rows(input, input.shape)})
