"""Every fusion, with every source of statistics and every type: against float64, and under `opcheck`."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fusedbn._fusions import cat, conv1x1, depthwise, product, shortcut, stem, stored1x1, widening
from fusedbn._fusions.catalogue import CONSUMERS, LOADERS, PRODUCERS
from fusedbn._fusions.deferred import input_of
from fusedbn._fusions.gate import gated
from fusedbn._fusions.producers import convolved, convolved_after
from fusedbn._fusions.product import Geometry
from fusedbn._norm import portable
from fusedbn._norm.layer import normalize
from fusedbn._norm.source import Exchange, Source
from fusedbn._norm.value import moments
from fusedbn._ops.activations import add_and_activate
from fusedbn._ops.operands import Operands, Running
from tests.fusions.test_kernels import BOUNDS, EPS, TYPES, Run

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]

SOURCES = ["batch", "running", "synchronised", "renorm", "renorm's running", "producer's moments"]
SHAPE = (3, 32, 6, 5)
LIMITS = (1.5, 0.5)  # Some channels reach each of them.


class Fusion(NamedTuple):
    """`stock` and `finish` take the run, and the stored result or the consumer's."""

    operator: str  # that shows that its kernels served
    keywords: dict | None = None  # for its consumer
    stock: Callable = lambda run, y: [y]
    finish: Callable = lambda run, output: [output]
    activation: str | None = "elu"
    adds: bool = False
    convolution: tuple | None = None  # the producer, the weight's shape and the padding
    loader: object = None
    plane: tuple = SHAPE[2:]


def gate_of(run, channels):
    return run.leaf((SHAPE[0], channels, 1, 1))


def added_to_a_norm(run, value):
    operands, source = run.layer(run.leaf(SHAPE))
    if run.exact:
        return [stock_norm(operands.input, operands, source) + value]
    residual, theirs = value.as_residual()
    return [normalize(operands._replace(residual=residual, residual_coefficients=theirs), source)]


def narrowed(run, y):
    weight = run.leaf((16, SHAPE[1], 1, 1))
    if run.exact or isinstance(y, torch.Tensor):
        return [F.conv2d(y, weight)]
    after = Operands(input_of(y)), Source(Running(None, None, None, 0.0), True, EPS)
    operands, _ = convolved_after(y, *after, weight, Geometry(1, 0, 1, 1))
    return [operands.input if operands.projection is None else F.conv2d(operands.input, operands.projection)]


def widened(run, y):
    weight = run.leaf((40, SHAPE[1], 1, 1))
    operands, source = run.layer(input_of(y), channels=40)
    if run.exact:
        return [stock_norm(F.conv2d(y, weight), operands, source)]
    return [normalize(*convolved_after(y, operands, source, weight, Geometry(1, 0, 1, 1)))]


def into_1d(operator, shape, padding):
    def finish(run, y):
        convolve = (
            product.convolve if run.exact else lambda *given: depthwise.convolved_alone(*given[:3], given[3:])
        )
        return [convolve(y, run.leaf(shape), None, 1, padding, 1, SHAPE[1] // shape[1])]

    return Fusion(operator, {"defer_for": "convolution"}, finish, finish, loader=depthwise, plane=(29,))


FUSIONS = {
    "store": Fusion("", adds=True),
    "store with a mask": Fusion("", adds=True, activation="relu"),
    "two gradients": Fusion("", {"twice": True}, lambda run, y: [y, y], lambda run, pair: list(pair)),
    "max-pool": Fusion("_max_pool", {"max_pool": (3, 2, 1)}, lambda run, y: [F.max_pool2d(y, 3, 2, 1)]),
    "average pool": Fusion("_average_pool", {"average_pool": (2, 2)}, lambda run, y: [F.avg_pool2d(y, 2)]),
    "centred": Fusion("_gate", {"centers": True}, lambda run, y: [y - y.mean((2, 3), keepdim=True)]),
    "mean": Fusion(
        "_plane_mean", {"defer_for": "mean"}, lambda run, y: [y.mean((2, 3))], lambda run, y: [y.mean]
    ),
    "squeeze-excite": Fusion(
        "_gate_backward",
        {"defer_for": "mean"},
        lambda run, y: [y * gate_of(run, SHAPE[1]), y.mean((2, 3))],
        lambda run, y: [gated(y, gate_of(run, SHAPE[1])), y.mean],
    ),
    "drop-path": Fusion(
        "_gate_sums",
        {"defer_for": "gate"},
        lambda run, y: [y * gate_of(run, 1) + run.leaf(SHAPE)],
        lambda run, y: [gated(y, gate_of(run, 1), run.leaf(SHAPE))],
    ),
    "second norm": Fusion(
        "_store_backward", {"defer_for": "residual"}, added_to_a_norm, added_to_a_norm, None
    ),
    "for Inductor": Fusion("_measure _finish _finish_running", {"for_inductor": True}),
    "1x1 convolution": Fusion("", adds=True, convolution=(conv1x1, (SHAPE[1], 16, 1, 1), 0)),
    "depthwise convolution": Fusion("_depthwise", convolution=(depthwise, (SHAPE[1], 1, 3, 3), 1)),
    "into a depthwise convolution": Fusion(
        "_depthwise",
        {"defer_for": "convolution"},
        lambda run, y: [F.conv2d(y, run.leaf((SHAPE[1], 1, 5, 5)), None, 2, 2, 1, SHAPE[1])],
        lambda run, y: [
            depthwise.convolved_alone(y, run.leaf((SHAPE[1], 1, 5, 5)), None, (2, 2, 1, SHAPE[1]))
        ],
        loader=depthwise,
    ),
    "1-D depthwise": Fusion("_depthwise1d", convolution=(depthwise, (SHAPE[1], 1, 9), 4), plane=(29,)),
    "into a 1-D depthwise": into_1d("_depthwise1d", (SHAPE[1], 1, 9), 4),
    "1-D 1x1": Fusion("_planar1x1", convolution=(depthwise, (SHAPE[1], 16, 1), 0), plane=(29,)),
    "into a 1-D 1x1": into_1d("_planar1x1", (16, SHAPE[1], 1), 0),
    "into a stored 1x1": Fusion(
        "_stored1x1", {"defer_for": "convolution"}, narrowed, narrowed, loader=stored1x1
    ),
    "squeeze-excite into a stored 1x1": Fusion(
        "_stored1x1",
        {"defer_for": "mean"},
        lambda run, y: [*narrowed(run, y * gate_of(run, SHAPE[1])), y.mean((2, 3))],
        lambda run, y: [*narrowed(run, gated(y, gate_of(run, SHAPE[1]), for_convolution=True)), y.mean],
        loader=stored1x1,
    ),
    "stored 1x1": Fusion("_stored1x1", convolution=(stored1x1, (SHAPE[1], 264, 1, 1), 0)),
    "beside a shortcut": Fusion(
        "_stored1x1_plain_backward",
        {"with_shortcut": True},
        lambda run, y: [*narrowed(run, y), y],
        lambda run, y: [*narrowed(run, y), shortcut.second_name(y)],
        "relu",
        adds=True,
        loader=shortcut,
    ),
    "into a widening convolution": Fusion(
        "_conv1x1_store", {"defer_for": "convolution"}, widened, widened, loader=widening
    ),
    "parts of a cat": Fusion("_second_steps", {"defer_for": "convolution"}, narrowed, narrowed, loader=cat),
    "stem": Fusion("", convolution=(stem, (SHAPE[1], 3, 3, 3), 1)),
}


def test_the_table_has_every_fusion_of_the_catalogue():
    assert {name for fusion in FUSIONS.values() for name in fusion.keywords or ()} == CONSUMERS.keys()
    assert {fusion.convolution[0].produce for fusion in FUSIONS.values() if fusion.convolution} == {
        *PRODUCERS
    }
    assert {fusion.loader.load for fusion in FUSIONS.values() if fusion.loader} == {*LOADERS}


class WithAnotherRank(Exchange):
    """That rank has a batch of its own, and a gradient of zero."""

    def __init__(self, batch):
        self.batch = batch

    def gather(self, own):
        return torch.stack([portable.packed(portable.moments_of(self.batch.double())), own])

    def add_up(self, totals):
        totals[-1] += self.batch[:, 0].numel()


def stock_norm(x, operands, source):
    (mean, spread, counter, momentum), weight, bias = source.running, operands.weight, operands.bias
    if source.training:
        counter.add_(1)
    if not source.limits:
        whole = x if source.exchange is None else torch.cat([x, source.exchange.batch])
        return F.batch_norm(whole, mean, spread, weight, bias, source.training, momentum, EPS)[: len(x)]
    if not source.training:
        return F.batch_norm(x, mean, spread.square() - EPS, weight, bias, eps=EPS)
    variance, center = torch.var_mean(x.detach().to(mean.dtype), (0, *range(2, x.dim())), correction=0)
    std, (rmax, dmax) = (variance + EPS).sqrt(), source.limits
    r, d = (std / spread).clamp(1 / rmax, rmax), ((center - mean) / spread).clamp(-dmax, dmax)
    mean.lerp_(center, momentum), spread.lerp_(std, momentum)
    return F.batch_norm(x, None, None, weight * r, weight * d + bias, True, eps=EPS)


def outputs_of(run, fusion, kind):
    _, shape, padding = fusion.convolution or (None, None, None)
    groups = SHAPE[1] if shape and shape[1] == 1 else 1
    x = run.leaf((SHAPE[0], shape[1] * groups if shape else SHAPE[1], *fusion.plane), shift=1.0)
    residual = run.leaf(SHAPE) if fusion.adds else None
    operands, source = run.layer(x, fusion.activation, SHAPE[1], "running" not in kind, residual=residual)
    if "renorm" in kind:
        source = source._replace(limits=LIMITS)
    if kind == "synchronised":
        source = source._replace(exchange=WithAnotherRank(run.draw((2, SHAPE[1], *fusion.plane), shift=-1.0)))
    weight = run.leaf(shape) if shape else None
    if run.exact:
        z = stock_norm(
            product.convolve(x, weight, None, 1, padding, 1, groups) if shape else x, operands, source
        )
        return fusion.stock(run, add_and_activate(z, residual, operands.activation))
    if shape:
        operands, source = convolved(operands, source, weight, Geometry(1, padding, 1, groups))
    if fusion.loader is cat and (held := cat.joined([cat.part(it, 1) for it in x.split([8, 24], 1)])).parts:
        return fusion.finish(
            run, cat.normalize_parts(held.parts, operands._replace(input=held.value), source)
        )
    if kind == "producer's moments" and operands.projection is None:
        source = source._replace(moments=moments(operands.input))
    consumer = CONSUMERS[next(iter(fusion.keywords))] if fusion.keywords else normalize
    return fusion.finish(run, consumer(operands, source, **fusion.keywords or {}))


class Calls(TorchDispatchMode):
    """Of fusedbn's operators. To copy their arguments reads stand-ins too, which initcheck would report."""

    def __init__(self, kept=lambda tensor: None):
        super().__init__()
        self.found, self.kept = [], kept

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "fusedbn":
            self.found.append((operator, tree_map_only(torch.Tensor, self.kept, arguments)))
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("name", FUSIONS)
def test_a_combination(name, kind, dtype, kernels, monkeypatch):
    monkeypatch.setattr(stem, "FEWEST_ROWS", 0)
    monkeypatch.setattr(product, "FEWEST_ELEMENTS_UNTRACED", 0)
    for rule in ("depthwise.is_faster", "stored1x1.is_faster", "stored1x1.measuring_pays"):
        monkeypatch.setattr(f"fusedbn._fusions.{rule}", lambda *_: True)
    for rule in ("depthwise_is_faster", "one_by_one_is_faster"):
        monkeypatch.setattr(f"fusedbn._fusions.conv1d.{rule}", lambda *_: True)
    fusion, results, calls = FUSIONS[name], [], Calls(lambda tensor: tensor.detach().clone())
    for exact in (False, True):
        run = Run(kernels, dtype, exact)
        run.frozen = (0,) if name == "stem" else ()  # as an image is
        with calls, torch.set_grad_enabled(name != "for Inductor"):
            outputs = outputs_of(run, fusion, kind)
            gradients = run.gradients(outputs) if torch.is_grad_enabled() else ()
        results.append([*outputs, *gradients, *run.buffers])

    # A stored convolution, and a gradient that is summed from two, are each rounded once more.
    bound = BOUNDS[dtype] * (2 if fusion.convolution or fusion.loader or kind == "producer's moments" else 1)
    assert results[0][0].dtype == dtype
    for place, (actual, expected) in enumerate(zip(*results, strict=True)):
        error = (actual.double() - expected).norm() / expected.double().norm().clamp(min=1)
        assert actual.shape == expected.shape and error <= bound, (place, error)

    used = {operator.name().partition("::")[2] for operator, _ in calls.found}
    is_served = dtype.itemsize <= (
        2 if "1x1" in fusion.operator or fusion.loader is cat else 4 if "depthwise" in fusion.operator else 8
    )
    assert not fusion.operator or not is_served or used & set(fusion.operator.split())
    is_never_stored = name in ("1x1 convolution", "stem") and dtype.itemsize == 2
    assert not is_never_stored or used & {"_conv1x1_backward", "_conv1x1_store_backward"}
    for operator, arguments in calls.found:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
