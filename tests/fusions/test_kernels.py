"""The operators that store no normalised tensor, or add two gradients, against float64 PyTorch."""

import pytest
import torch
from torch.nn import functional as F

from fusedbn import fused
from fusedbn._fusions import gate as gates
from fusedbn._fusions.average_pool import average_pooled
from fusedbn._fusions.conv1x1 import conv1x1_kernels, with_projection
from fusedbn._fusions.deferred import defer
from fusedbn._fusions.max_pool import Pooling, max_pooled
from fusedbn._fusions.plane_mean import centered
from fusedbn._norm.layer import normalize
from fusedbn._norm.source import Source
from fusedbn._ops.activations import SATURATING, add_and_activate, parse_activation
from fusedbn._ops.operands import Operands, Running
from fusedbn.functional import batch_norm_max_pool2d
from tests import backends

pytestmark = pytest.mark.kernel

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
# Of the norm of each result. In 16 bits that is one rounding of the output, or two of a gradient.
BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10}
EPS = 1e-5


class Run:
    """One side of a comparison. Both draw the same tensors, and the oracle widens them."""

    def __init__(self, device, dtype, exact, channels_last=True):
        self.device, self.dtype, self.exact, self.channels_last = device, dtype, exact, channels_last
        self.generator = torch.Generator().manual_seed(0)
        self.leaves, self.buffers = [], []
        self.frozen, self.drawn = (), 0  # which of the leaves need no gradient

    def draw(self, shape, dtype=None, shift=0.0):
        value = (torch.randn(shape, generator=self.generator) + shift).to(dtype or self.dtype)
        if self.channels_last and len(shape) > 3:
            value = value.movedim(1, -1).contiguous().movedim(-1, 1)
        return value.to(self.device, torch.float64 if self.exact else value.dtype)

    def leaf(self, *arguments, **settings):
        leaf = self.draw(*arguments, **settings).requires_grad_(self.drawn not in self.frozen)
        self.leaves += [leaf] * leaf.requires_grad
        self.drawn += 1
        return leaf

    def layer(self, input, activation=None, channels=None, training=True, **others):
        """With a weight of zero, and negative ones."""
        real, channels = torch.promote_types(self.dtype, torch.float32), channels or input.size(1)
        weight, bias = self.leaf((channels,), real), self.leaf((channels,), real)
        weight.data[1], bias.data[1] = 0, 0.5
        counter = torch.tensor(3, device=self.device)
        running = Running(self.draw((channels,), real), self.draw((channels,), real).exp(), counter, 0.3)
        self.buffers += running[:3]
        kind = SATURATING[activation] if activation in SATURATING else parse_activation(activation)
        return Operands(input, weight, bias, activation=kind, **others), Source(
            running if training else running._replace(counter=None), training, EPS
        )

    def gradients(self, outputs, create_graph=False):
        grads = [self.draw(output.shape) for output in outputs]
        return torch.autograd.grad(outputs, self.leaves, grads, create_graph=create_graph)


def stock(operands, source):
    x, (running, training, *_) = operands.input, source
    if operands.projection is not None:
        x = F.conv2d(x, operands.projection)
    if operands.pre_scale is not None:
        x = (x + operands.pre_bias[:, None, None]) * operands.pre_scale[:, None, None]
    if training:
        running.counter.add_(1)
    z = F.batch_norm(x, *running[:2], operands.weight, operands.bias, training, running.momentum, EPS)
    return add_and_activate(z, operands.residual, operands.activation)


def compare(function, device, dtype, order=1, **settings):
    """`function(run)` gives outputs. With `order` 2, the gradients are differentiated again."""
    results = []
    for exact in (False, True):
        run = Run(device, dtype, exact, **settings)
        outputs = function(run)
        gradients = run.gradients(outputs, create_graph=order == 2)
        if order == 2:
            loss = sum((gradient * run.draw(gradient.shape)).sum() for gradient in gradients)
            gradients += torch.autograd.grad(
                loss + outputs[0].square().sum(), run.leaves, materialize_grads=True
            )
        results.append([*outputs, *gradients, *run.buffers])
    assert results[0][0].dtype == dtype
    for place, (actual, expected) in enumerate(zip(*results, strict=True)):
        error = (actual.double() - expected).norm() / expected.double().norm().clamp(min=1)
        assert actual.shape == expected.shape and error <= BOUNDS[dtype], (place, error)


def pooled(shape, pooling, activation="relu", twice=False, scaled=False):
    def function(run):
        x = run.leaf(shape, shift=2.0)
        x.data.mul_(2).round_()  # many ties
        real = torch.promote_types(run.dtype, torch.float32)
        before = {name: run.leaf(shape[1:2], real) for name in ("pre_scale", "pre_bias") if scaled}
        layer = run.layer(x, activation, **before)
        if run.exact:
            return [F.max_pool2d(stock(*layer), *pooling)] * (1 + twice)
        output = max_pooled(*layer, pooling, twice)
        outputs = list(output) if twice else [output]
        assert outputs[0].grad_fn.name() == "_ConsumeBackward"
        return outputs

    return function


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("twice", [False, True])
def test_a_stem(dtype, twice, kernels):
    compare(pooled((3, 24, 13, 10), Pooling(3, 2, 1), twice=twice), kernels, dtype)


@pytest.mark.parametrize(
    "pooling",
    [
        Pooling(2),
        Pooling(3, 2, ceil_mode=True),
        Pooling(2, 2, 1, ceil_mode=True),
        Pooling(5, 1, 2),
        Pooling((2, 7), (3, 1), (0, 3)),
        Pooling(1, 4),
        Pooling(16, 3, 8),
    ],
    ids=str,
)
def test_windows(pooling, kernels):
    compare(pooled((2, 6, 9, 12), pooling, "leaky_relu"), kernels, torch.float64)


@pytest.mark.parametrize("activation", [None, "relu6", "elu", "tanh"])
def test_pooling_after_each_kind_of_activation_and_a_scale(activation, kernels):
    compare(pooled((2, 70, 5, 5), Pooling(3, 2, 1), activation, scaled=True), kernels, torch.float64)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel_size": 9}, "too small"),
        ({"kernel_size": 3, "padding": 2}, "pad"),
        ({"kernel_size": 2, "stride": 0}, "stride"),
    ],
)
@pytest.mark.launches_nothing
def test_bad_pooling_leaves_the_buffers(settings, message, kernels):
    run = Run(kernels, torch.float32, False)
    operands, (running, *_) = run.layer(run.leaf((2, 8, 4, 4)))
    before = running.mean.clone()
    with pytest.raises(RuntimeError, match=message):
        batch_norm_max_pool2d(operands.input, *running[:2], training=True, **settings)
    assert torch.equal(running.mean, before)


@pytest.mark.parametrize(
    ("channels", "channels_last", "activation", "training", "dilation"),
    [
        (8, False, "relu", True, 1),
        (7, True, "relu", True, 1),
        (8, True, "silu", True, 1),
        (8, False, "relu", False, 1),
        (8, True, "relu", True, 2),
    ],
)
def test_what_the_pooling_kernels_do_not_take(
    channels, channels_last, activation, training, dilation, device
):
    def function(run):
        operands, source = run.layer(run.leaf((2, channels, 7, 6)), activation, training=training)
        running = source.running
        if run.exact:
            return [F.max_pool2d(stock(operands, source), 3, 2, 1, dilation)]
        state = *running[:2], operands.weight, operands.bias, training, running.momentum
        pooling = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": dilation}
        return [
            batch_norm_max_pool2d(
                operands.input, *state, **pooling, activation=activation, num_batches_tracked=running.counter
            )
        ]

    compare(function, device, torch.float64, channels_last=channels_last)


def gated(shape, activation="silu", mean=True, gate="plane", adds=False):
    def function(run):
        layer = run.layer(run.leaf(shape, shift=2.0), activation)
        planes = [1] * (len(shape) - 2)
        factor = run.leaf((shape[0], shape[1] if gate == "plane" else 1, *planes)) if gate else None
        residual = run.leaf(shape) if adds else None
        if run.exact:
            y = stock(*layer)
            means = y.flatten(2).mean(2)
        else:
            deferred = defer(*layer, "mean" if mean else "gate")
            assert deferred.normalized is not None
            means = deferred.mean
        if factor is None:
            return [means]
        if mean and run.dtype == torch.float64:  # as in squeeze-excite; in fewer bits it would be rounded
            factor = factor * torch.sigmoid(means.view(*shape[:2], *planes))
        if not run.exact:
            return [gates.gated(deferred, factor, residual), *[means] * mean]
        return [y * factor + (residual if adds else 0), *[means] * mean]

    return function


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"adds": True, "activation": None},
        {"gate": None, "activation": "relu6"},
        {"mean": False, "gate": "sample", "adds": True, "activation": None},
    ],
    ids=["squeeze-excite", "with an add", "head", "drop-path"],
)
def test_means_and_gates(form, dtype, kernels):
    compare(gated((5, 24, 7, 5), **form), kernels, dtype)


@pytest.mark.parametrize(
    "shape",
    [(1, 64, 41, 30), (2, 66, 3, 3), (70, 2, 2, 1), (2, 6, 3, 4, 5)],
    ids=["parts", "stripes", "samples", "3-D"],
)
def test_tilings(shape, kernels):
    compare(gated(shape, "mish"), kernels, torch.float64)


@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (4, 4, 3, 1), (2,)])
def test_a_gate_of_another_shape(shape, kernels):
    def function(run):
        layer = run.layer(run.leaf((4, 4, 3, 2)), "silu")
        gate, residual = run.leaf(shape), run.leaf((3, 1))
        if run.exact:
            return [stock(*layer) * gate + residual]
        return [gates.gated(defer(*layer, "gate"), gate, residual)]

    compare(function, kernels, torch.float64)


def test_a_deferred_result_refuses_another_use(device):
    run, norm = Run(device, torch.float64, False), torch.nn.BatchNorm2d(4).to(device).double()
    x, gate = run.leaf((3, 4, 5, 2)), run.leaf((3, 1, 1, 1))
    for_gate, for_residual = (fused.batch_norm(x, norm, defer_for=use) for use in ("gate", "residual"))
    with pytest.raises(ValueError, match="deferred for 'gate', not for 'residual'"):
        fused.batch_norm(x, norm, residual=for_gate)
    with pytest.raises(ValueError, match="deferred for 'residual', not for 'gate'"):
        fused.gated(for_residual, gate)
    with pytest.raises(ValueError, match="deferred for 'gate', not for 'mean'"):
        fused.plane_mean(for_gate, 2, False)
    fused.gated(for_gate, gate)
    with pytest.raises(ValueError, match="only one gate"):
        fused.gated(for_gate, gate)
    assert norm.num_batches_tracked == 2


def averaged(shape, window, activation="silu"):
    """Without a window, each plane's mean is subtracted."""

    def function(run):
        layer = run.layer(run.leaf(shape, shift=2.0), activation)
        if run.exact:
            y = stock(*layer)
            pool = F.avg_pool2d if len(shape) == 4 else F.avg_pool3d
            return [pool(y, window) if window else y - y.mean(list(range(2, len(shape))), keepdim=True)]
        output = average_pooled(*layer, window) if window else centered(*layer, True)
        assert output.grad_fn.name() == "_ConsumeBackward"
        return [output]

    return function


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("shape", "window"), [((3, 24, 9, 14), (2, 3)), ((2, 8, 4, 7, 5), (4, 2, 1)), ((3, 16, 5, 4), None)]
)
def test_averages(shape, window, dtype, kernels):
    compare(averaged(shape, window), kernels, dtype)


def used_twice(shape, activation, adds, outputs=None, training=True):
    def function(run):
        x = run.leaf(shape)
        residual = run.leaf((shape[0], outputs or shape[1], *shape[2:])) if adds else None
        weight = run.leaf((outputs, shape[1], 1, 1)) if outputs else None
        operands, source = run.layer(x, activation, outputs, training, residual=residual)
        if run.exact:
            return [stock(operands._replace(projection=weight), source)] * 2
        operands = with_projection(operands, weight, x.dtype) if outputs else operands
        return normalize(operands, source, twice=True)

    return function


@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_two_gradients(activation, adds, channels_last, kernels):
    for dtype, schedule, training in [
        (torch.float64, "grid", True),
        (torch.bfloat16, "split", True),
        (torch.float32, "block", False),
    ]:
        with backends.forced_plan(schedule=schedule, threads=32, team=2, slots=5):
            function = used_twice((9, 6 if channels_last else 3, 15, 9), activation, adds, training=training)
            compare(function, kernels, dtype, channels_last=channels_last)


@pytest.fixture
def conv1x1(kernels):
    """Loads the kernels of a product that is never stored."""
    assert conv1x1_kernels()


@pytest.mark.parametrize(
    ("activation", "adds"), [(None, False), (None, True), ("relu", True), ("silu", False), ("silu", True)]
)
@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype"), [(24, 72, torch.bfloat16), (136, 264, torch.float16)]
)
def test_two_gradients_of_a_product(activation, adds, inputs, outputs, dtype, kernels, conv1x1):
    compare(used_twice((3, inputs, 7, 9), activation, adds, outputs), kernels, dtype)


def two_norms(shape, activation, inputs=None, training=True):
    def function(run):
        shortcut = run.layer(run.leaf(shape, shift=30.0))
        x = run.leaf((shape[0], inputs or shape[1], *shape[2:]))
        weight = run.leaf((shape[1], inputs, 1, 1)) if inputs else None
        operands, source = run.layer(x, activation, shape[1], training)
        if run.exact:
            return [stock(operands._replace(residual=stock(*shortcut), projection=weight), source)]
        deferred = defer(*shortcut, "residual")
        assert deferred.normalized is not None
        residual, theirs = deferred.as_residual()
        operands = operands._replace(residual=residual, residual_coefficients=theirs)
        operands = with_projection(operands, weight, x.dtype) if inputs else operands
        return [normalize(operands, source)]

    return function


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_two_norms(dtype, channels_last, kernels):
    for activation, schedule, training in [
        ("relu", "grid", True),
        (None, "split", True),
        ("relu", "block", False),
    ]:
        with backends.forced_plan(schedule=schedule, threads=64, team=2):
            function = two_norms((5, 12, 7, 5), activation, training=training)
            compare(function, kernels, dtype, channels_last=channels_last)


@pytest.mark.parametrize(("inputs", "activation"), [(16, "relu"), (200, None)])
def test_two_norms_with_a_product(inputs, activation, kernels, conv1x1):
    compare(two_norms((3, 72, 7, 5), activation, inputs), kernels, torch.bfloat16)


SMALL = (3, 4, 5, 4)
FORMS = {
    "max-pool": pooled(SMALL, Pooling(3, 2, 1), "elu", twice=True),
    "squeeze-excite": gated(SMALL, adds=True),
    "head": gated(SMALL, gate=None),
    "drop-path": gated(SMALL, mean=False, gate="sample"),
    "average pool": averaged(SMALL, (2, 2)),
    "centred": averaged(SMALL, None),
    "used twice": used_twice(SMALL, "relu", True),
    "two norms": two_norms(SMALL, "relu"),
}


@pytest.mark.parametrize("form", FORMS)
def test_double_backward(form, kernels):
    compare(FORMS[form], kernels, torch.float64, order=2)


@pytest.mark.parametrize("form", FORMS)
def test_batched_gradients_and_hooks_on_saved_tensors(form, kernels):
    results = []
    for exact in (False, True):
        run = Run(kernels, torch.float64, exact)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
            outputs = FORMS[form](run)
        grads = [torch.stack([run.draw(output.shape) for _ in range(2)]) for output in outputs]
        batched = torch.autograd.grad(outputs, run.leaves, grads, retain_graph=True, is_grads_batched=True)
        results.append([*batched, *run.gradients(outputs)])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("frozen", [(0,), (1, 2)], ids=["input", "parameters"])
def test_frozen_tensors(form, frozen, kernels):
    def function(run):
        run.frozen = frozen
        return FORMS[form](run)

    compare(function, kernels, torch.float64)


def test_the_function_under_torch_compile(kernels):
    def function(run):
        operands, source = run.layer(run.leaf((3, 4, 7, 6)), "relu")
        running = source.running
        if run.exact:
            return [F.max_pool2d(stock(operands, source), 3, 2, ceil_mode=True)]
        call = torch.compile(batch_norm_max_pool2d, backend="aot_eager", fullgraph=True)
        state = *running[:2], operands.weight, operands.bias, True, running.momentum
        pooling = {"kernel_size": 3, "stride": 2, "ceil_mode": True}
        return [
            call(operands.input, *state, **pooling, activation="relu", num_batches_tracked=running.counter)
        ]

    compare(function, kernels, torch.float64)


@pytest.mark.gpu
@pytest.mark.parametrize("consumer", ["max-pool", "squeeze-excite", "average pool"])
def test_more_than_2_to_the_31_elements(consumer, kernels):
    """Copies of a batch have its statistics, so the last copy must get what the batch alone gets."""
    run, found = Run(kernels, torch.bfloat16, False), []
    batch = run.draw((2, 64, 64, 64))
    operands, source = run.layer(batch, "elu")
    for copies in (1, 2**31 // batch.numel() + 1):
        x = batch.permute(0, 2, 3, 1).repeat(copies, 1, 1, 1).permute(0, 3, 1, 2).requires_grad_()
        layer = operands._replace(input=x), source
        if consumer == "squeeze-excite":
            deferred = defer(*layer, "mean")
            y = gates.gated(deferred, deferred.mean[:, :, None, None], None)
        else:
            y = (
                max_pooled(*layer, Pooling(3, 2, 1))
                if consumer == "max-pool"
                else average_pooled(*layer, (2, 2))
            )
        found.append([y[-2:].clone(), torch.autograd.grad(y, x, y.detach())[0][-2:].clone()])
    for small, large in zip(*found, strict=True):
        assert (small - large).float().norm() <= BOUNDS[torch.bfloat16] * small.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        pooled((16, 64, 112, 112), Pooling(3, 2, 1), twice=True),
        averaged((8, 16, 33, 63, 63), (4, 4, 4)),
        gated((32, 96, 56, 56)),
        gated((128, 1152, 7, 7)),
        used_twice((64, 512, 14, 14), None, True),
        used_twice((32, 64, 56, 56), None, True, 256),
        used_twice((32, 128, 28, 28), None, False, 512),
        used_twice((64, 256, 14, 14), None, True, 1024),
        two_norms((32, 512, 28, 28), None, 128),
    ],
)
def test_at_a_networks_sizes(function, kernels, conv1x1):
    compare(function, kernels, torch.bfloat16)
