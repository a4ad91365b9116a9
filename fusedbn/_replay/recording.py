"""One CUDA graph of a forward. What that saves stays in the graph's memory, where backward reads it."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedbn._replay.state import State
from fusedbn._replay.undo import Undo
from fusedbn._torch import version_of


def capture(run: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    """Runs no kernel. Gives the results, and a function that computes their values."""
    graph = torch.cuda.CUDAGraph()
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # It could destroy another graph, which would break this one.
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(
            torch.cuda.graph(graph, stream=_stream_for(device), capture_error_mode="thread_local")
        )
        # PyTorch then refuses to wait for the GPU. CUDA's own refusal would leave the process unusable.
        stack.callback(_set_sync_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_mode("error")
        return run(), graph.replay


@functools.cache
def _stream_for(device: torch.device) -> torch.cuda.Stream:
    """CUDA records on any stream but the default one. The graph is replayed on the caller's."""
    return torch.cuda.Stream(device)


def _set_sync_mode(mode: int | str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the feature is a prototype
        torch.cuda.set_sync_debug_mode(mode)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def outputs_in(result: Any) -> Sequence[Any]:
    return result if type(result) in (tuple, list) else [result]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recording:
    """Its constructor raises where a replay would not do what the forward does."""

    def __init__(self, forward: Callable[..., Any], state: State, inputs: Sequence[Any]) -> None:
        saved: set[int] = set()

        def pack(tensor: Tensor) -> tuple[Tensor, int]:
            saved.add(_address(tensor))
            return tensor.detach(), version_of(tensor)

        inputs = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs
        ]
        copies, drawn = tensors_in(inputs), torch.get_rng_state()
        self.undo = Undo(state.statistics, copies[0].device)

        def run() -> Any:
            self.undo.record()
            return forward(*inputs)

        with state.standing_in() as stand_ins, torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            leaves = [*copies, *stand_ins]
            versions = list(map(version_of, leaves))
            result, self._launch = capture(run, copies[0].device)
        if not torch.equal(drawn, torch.get_rng_state()):
            torch.set_rng_state(drawn)
            raise RuntimeError("it draws random numbers on the CPU")
        self._outputs, self._packing = (
            outputs_in(result),
            None if isinstance(result, Tensor) else type(result),
        )
        # These are places among the inputs and then the model's tensors.
        self._changed = [place for place, leaf in enumerate(leaves) if version_of(leaf) != versions[place]]
        self._saved = [place for place, leaf in enumerate(leaves) if _address(leaf) in saved]
        self._trained = [place for place, leaf in enumerate(leaves) if leaf.requires_grad]
        if any(place < len(copies) for place in self._changed):
            raise RuntimeError("it changes an input in place")
        if len({*map(_address, self._outputs)} - {*map(_address, leaves)}) < len(self._outputs):
            raise RuntimeError("an output shares its memory with another, an input or a parameter")
        self._leaves = [leaves[place] for place in self._trained]
        self._slots, self._tensors = [copy.data for copy in copies], state.tensors
        self.has_backward = any(output.requires_grad for output in self._outputs)
        changed = {id(state.tensors[place - len(copies)]) for place in self._changed}
        self.may_start_unchecked = (
            self.undo.is_possible
            and changed <= {*map(id, state.statistics)}
            and not state.hides_changes
            and all(copy.is_floating_point() for copy in copies)  # An index may suit only the changed model.
        )

    def start(self, inputs: Sequence[Any]) -> None:
        self.undo.prepare()
        for slot, input in zip(self._slots, tensors_in(inputs), strict=True):
            slot.copy_(input.detach())
        self._launch()

    def results(self, inputs: Sequence[Any], lease: object) -> Any:
        """Gives tensors of their own. `lease` lives for as long as a backward can read the graph's memory."""
        given = tensors_in(inputs) + self._tensors
        if self._changed:
            torch.autograd.graph.increment_version([given[place] for place in self._changed])
        if self.has_backward:
            holder: Any = torch.empty(0, device="cpu")
            holder.lease = lease
            saved = holder, *[given[place] for place in self._saved]
            link = _Link(self._outputs, self._leaves, saved)
            outputs = _Linked.apply(link, *[given[place] for place in self._trained])
        else:
            outputs = [output.clone() for output in self._outputs]
        return outputs[0] if self._packing is None else self._packing(outputs)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """With hooks, autograd leaves this check to them."""
    tensor, version = packed
    if version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that is needed for gradient computation has been "
            "modified by an inplace operation"
        )
    return tensor


class _Link(NamedTuple):
    """An autograd graph from `leaves` to `outputs`, which holds for as long as `saved` are unchanged."""

    outputs: Sequence[Tensor | None]
    leaves: Sequence[Tensor]
    saved: Sequence[Tensor]


class _Linked(torch.autograd.Function):
    """Copies of the link's outputs, as a function of the tensors that its leaves stand for."""

    @staticmethod
    def forward(ctx: Any, link: _Link, *given: Tensor) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*link.saved)
        ctx.outputs, ctx.leaves, ctx.given = link.outputs, link.leaves, given
        copies = [None if output is None else output.clone() for output in link.outputs]
        pairs = zip(copies, link.outputs, strict=True)
        ctx.mark_non_differentiable(
            *[c for c, output in pairs if not (output is None or output.requires_grad)]
        )
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # It raises if they were changed, or freed by an earlier backward.
        outputs = [output for output, grad in zip(ctx.outputs, grads, strict=True) if grad is not None]
        given = tensors_in(grads)
        if not torch.is_grad_enabled():
            return None, *torch.autograd.grad(
                outputs, ctx.leaves, given, retain_graph=True, allow_unused=True
            )
        # For a second derivative, the gradients are linked in the same way.
        leaves = [grad.detach().requires_grad_() for grad in given]
        found = torch.autograd.grad(outputs, ctx.leaves, leaves, create_graph=True, allow_unused=True)
        return None, *_Linked.apply(_Link(found, [*ctx.leaves, *leaves], saved), *ctx.given, *given)
