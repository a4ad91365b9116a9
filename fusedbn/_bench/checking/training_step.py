"""Judges a network's training step, in the form and at the size that is timed, by the stock model's error."""

import contextlib
import copy
import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusedbn._bench.checking.compare import Comparison, Norms, allow_for_cancellation
from fusedbn._bench.checking.diagnose import TRAINING
from fusedbn._bench.checking.random_state import random_parameter
from fusedbn._bench.checking.stepping import assign, cudnn_without, without_tf32
from fusedbn._bench.suites.case import is_float
from fusedbn._bench.suites.networks import Network
from fusedbn._bench.suites.user_files import seed_everything
from fusedbn._bench.timing.steps import Form, gradients_for

OUTPUT, GRADIENT, BUFFERS = "output", "gradient of", "buffers of"
# Where rounding flips a ReLU, a whole element of the gradient changes. With the usual parameters, a deep
# network's 16-bit gradients are so far from exact that any would pass. A shift of 3 leaves few values near
# the kink, and so a sharp limit. A shift of 1 puts enough values on both sides to show a wrong activation.
SHIFTS = {"nearly linear": 3.0, TRAINING: 1.0}
_DRAWS = 3
# Of a layer's gradient. One tie in a small tensor can do as much, where the stock model happens to have none.
_TIES = 0.02
_GATE_MARGIN = 0.1  # of a layer's mean magnitude: far more than rounding to 16 bits moves a value

Quantities = dict[str, Tensor]


class Draw(NamedTuple):
    """A step's operands, and its results by the oracle and by the stock model."""

    state: dict[str, Tensor]
    inputs: list[Any]
    grads: list[Tensor]
    exact: Quantities
    expected: Quantities


def random_state(model: nn.Module, shift: float) -> dict[str, Tensor]:
    """Parameters and buffers with which each norm's result is about `shift` standard deviations above 0."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.dim() > 1 and name in state:
            state[name] = random_parameter(parameter)
    for layer in [name.removesuffix("running_var") for name in state if name.endswith("running_var")]:
        state[layer + "running_var"].uniform_(0.5, 2)
        if (mean := state.get(layer + "running_mean")) is not None:
            mean.uniform_(-0.2, 0.2)
        if (weight := state.get(layer + "weight")) is not None:
            weight.uniform_(0.2, 0.4)
            if (bias := state.get(layer + "bias")) is not None:
                bias.uniform_(0.9 * shift, 1.1 * shift).mul_(weight)
            weight.copysign_(torch.randn_like(weight))
    return state


def draw_steps(network: Network, stock: nn.Module, reference: Form, seed: int, shift: float) -> list[Draw]:
    """float32 is as good an oracle for 16 bits as float64 is, and at the timed size it fits in a GPU."""
    wide = torch.float32 if network.recipe.dtype.itemsize == 2 else torch.float64
    oracle = Form("eager", network.in_type(wide), copy.deepcopy(stock).to(wide))
    seed_everything(seed)
    states = [random_state(stock, shift) for _ in range(_DRAWS)]
    seed_everything(seed + 1 + (dist.get_rank() if dist.is_available() and dist.is_initialized() else 0))
    draws = []
    for state in states:
        inputs, grads = network.inputs(), list[Tensor]()
        wide_inputs = [value.to(wide) if is_float(value) else value for value in inputs]
        exact = None
        # cuDNN's search for the fastest kernels takes far longer than the oracle's steps.
        with without_tf32(), cudnn_without("benchmark"):
            _move_gates_off_zero(oracle, state, wide_inputs)
            with contextlib.suppress(torch.OutOfMemoryError):
                exact = observe(oracle, state, wide_inputs, grads)
            if exact is None:
                with torch.autograd.graph.save_on_cpu():
                    exact = observe(oracle, state, wide_inputs, grads)
        draws.append(Draw(state, inputs, grads, exact, observe(reference, state, inputs, grads)))
    return draws


@torch.no_grad()
def _move_gates_off_zero(oracle: Form, state: dict[str, Tensor], inputs: Sequence[Any]) -> None:
    """Raises the biases in `state` of a squeeze-excite's units that come near zero.

    Rounding would decide their ReLU for many samples at once, and with it much of that layer's gradient.
    """

    def move(bias: Tensor, _: nn.Module, __: Any, y: Tensor) -> Tensor | None:
        if y.dim() < 2 or y[0].numel() != len(bias):
            return None
        (low, high), size = y.flatten(1).aminmax(dim=0), y.abs().mean()
        # A convolution over one position follows a pooling. A Linear that does varies little over the batch.
        margin, is_gate = _GATE_MARGIN * size, (high - low < size) | (y.dim() > 2)
        lift = torch.where(is_gate & (low < margin) & (high > -margin), margin - low, 0)
        bias.add_(lift)
        return y + lift.view_as(y[0])

    assign(oracle.model, state)
    with contextlib.ExitStack() as hooks:
        for name, layer in oracle.model.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and f"{name}.bias" in state:
                hooks.enter_context(
                    layer.register_forward_hook(functools.partial(move, state[f"{name}.bias"]))
                )
        oracle.model(*_copies(inputs))


def _copies(inputs: Sequence[Any]) -> list[Any]:
    return [value.clone() if isinstance(value, Tensor) else value for value in inputs]


def observe(
    form: Form, state: Mapping[str, Tensor], inputs: Sequence[Any], grads: list[Tensor]
) -> Quantities:
    """One forward and backward. If `grads` is empty, it is filled."""
    assign(form.model, state)
    form.model.zero_grad()
    outputs = form.forward(_copies(inputs))
    found = {f"{OUTPUT} {index}": output.detach().clone() for index, output in enumerate(outputs)}
    grads[:] = grads or gradients_for(outputs)
    # With the output's strides, as in the timing.
    torch.autograd.backward(
        outputs, [torch.empty_like(y).copy_(dy) for y, dy in zip(outputs, grads, strict=True)]
    )
    # A layer's tensors are judged together: alone, a bias ahead of a norm has a gradient that is all noise.
    parts: dict[str, list[Tensor]] = {}
    for name, parameter in form.model.named_parameters():
        if parameter.requires_grad:
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parts.setdefault(f"{GRADIENT} {name.rpartition('.')[0] or 'the model'}", []).append(grad)
    for name, buffer in form.model.named_buffers():
        if name in state:
            owner = name.rpartition(".")[0] or "the model"
            parts.setdefault(f"{BUFFERS} {owner}" if is_float(buffer) else "counters", []).append(buffer)
    found |= {name: torch.cat([part.flatten() for part in tensors]) for name, tensors in parts.items()}
    form.model.zero_grad()
    return found


def compare(form: Form, draws: Sequence[Draw], stage: str) -> list[Comparison]:
    computed_in = form.network.recipe.dtype
    if computed_in == torch.float32 and form.network.device.type == "cuda":
        computed_in = torch.float16  # whose precision is TF32's
    comparisons = {name: Comparison(stage, name, computed_in) for name in draws[0].exact}
    for draw in draws:
        found = observe(form, draw.state, draw.inputs, draw.grads)
        for name, comparison in comparisons.items():
            comparison.add(found[name], draw.expected[name], draw.exact[name])
    gradients = _of_kind(GRADIENT, list(comparisons.values()))
    for gradient in gradients:
        gradient.ties = Norms(gradient.size.largest, _TIES * gradient.size.rms)
    allow_for_cancellation(gradients)
    return list(comparisons.values())


def worst_of_each_kind(comparisons: Sequence[Comparison]) -> list[Comparison]:
    kinds = (_of_kind(kind, comparisons) for kind in (OUTPUT, GRADIENT, BUFFERS))
    return [max(kind, key=lambda comparison: comparison.share_of_limit) for kind in kinds if kind]


def usual_gradient_limit(comparisons: Sequence[Comparison]) -> float:
    """How sharp the check was: the median of the layers' limits, as a share of their gradients."""
    return statistics.median(c.relative(c.limit).rms for c in _of_kind(GRADIENT, comparisons))


def _of_kind(kind: str, comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [comparison for comparison in comparisons if comparison.quantity.startswith(kind)]
