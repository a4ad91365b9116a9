"""What the backend makes of depthwise and stored 1x1 convolutions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fusedbn import functional
from tests.fusions.test_every_combination import Calls
from tests.graph.support import Block, C, Compiled, assert_as_accurate, assert_same_step, batch, twins

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]

HELD = "the depthwise convolution after it"


@pytest.fixture(autouse=True)
def _small_sites_are_fused(any_size):
    torch.compiler.reset()


def block(function, **settings):
    model = Block(function)
    model.depthwise = nn.Conv2d(C, C, **{"kernel_size": 3, "padding": 1, "groups": C, **settings})
    return model


def images(device, size=3):
    return batch(device, torch.float32, (size, C, 9, 8)).contiguous(memory_format=torch.channels_last)


def check(model, device, form="alone", **arguments):
    """Gives the compiled model, and whether the kernels took the convolution."""
    stock, model = twins(model, device, torch.float32)
    compiled = Compiled(model, form, **arguments)
    assert_same_step(stock, compiled, images(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same_step(stock, compiled, images(device, 5 if arguments.get("dynamic") else 3))
    return compiled, any(event.name == "fusedbn::_depthwise_backward" for event in profile.events())


def between(m, x):
    return F.hardswish(m.other(m.depthwise(F.relu6(m.bn(x)))))


def squeeze_excite(m, x):
    y = F.silu(m.bn(m.depthwise(x)))
    return y * m.conv(y.mean((2, 3), keepdim=True)).sigmoid()


FORMS = {
    "between": (between, [f"bn + relu6 + {HELD}", "conv + bn + hardswish"]),
    "norm before": (lambda m, x: m.depthwise(F.silu(m.bn(x))), [f"bn + silu + {HELD}"]),
    "alone": (lambda m, x: m.depthwise(x).mul_(2), []),
    "squeeze-excite": (squeeze_excite, ["conv + bn + silu + mean + gate"]),
    "shortcut": (lambda m, x: F.relu(m.bn(m.depthwise(x)) + x), ["conv + bn + add + relu"]),
    "scaled": (lambda m, x: m.bn(m.depthwise(x) * m.scale), ["conv + scale + bn"]),
    "activation first": (lambda m, x: m.bn(F.silu(m.depthwise(x))), ["conv + silu + bn"]),
    "pooled": (lambda m, x: F.max_pool2d(m.bn(m.depthwise(x)), 2), ["conv + bn + max-pool"]),
}


@pytest.mark.parametrize("form", ["alone", "traced"])
@pytest.mark.parametrize("name", FORMS)
def test_a_pattern(name, form, kernels):
    function, patterns = FORMS[name]
    compiled, is_ours = check(block(function), kernels, form)
    assert is_ours and compiled.patterns == patterns


@pytest.mark.parametrize("form", ["alone", "traced"])
def test_a_checkpoint_and_a_varying_batch(form, kernels):
    model = block(lambda m, x: checkpoint(between, m, x, use_reentrant=False))
    for norm in (model.bn, model.other):  # A recomputation would move them twice in the stock model.
        norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    assert check(model, kernels, form, dynamic=True)[1]


@pytest.mark.parametrize("form", ["alone", "traced"])
@pytest.mark.parametrize("name", ["between", "alone"])
def test_without_a_compiler_a_small_input_stays_with_pytorch(name, form, kernels, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.product.FEWEST_ELEMENTS_UNTRACED", images(kernels).numel() + 1)
    model = block(lambda m, x: FORMS[name][0](m, x) * m.flat(x.mean((2, 3)))[:, :, None, None], bias=False)
    assert check(model, kernels, form)[1] == (form == "traced")


def test_eval_mode(kernels):
    assert check(block(between).eval(), kernels)[1]


@pytest.mark.parametrize(
    "settings",
    [{"dilation": 2}, {"stride": (2, 1)}, {"kernel_size": (3, 5)}, {"kernel_size": 2}, {"groups": C // 2}],
    ids=str,
)
def test_other_convolutions_stay_with_pytorch(settings, kernels):
    compiled, is_ours = check(block(between, **settings), kernels)
    assert not is_ours and compiled.patterns[0] == "bn + relu6"


def test_a_result_with_another_use_is_stored(kernels):
    def function(m, x):
        return m.other(m.depthwise(y := F.silu(m.bn(x)))) * y

    compiled, is_ours = check(block(function), kernels)
    assert is_ours and HELD not in compiled.patterns[0]


def test_an_input_that_is_changed_before_the_convolution_is_not_read_there(kernels):
    def function(m, x):
        with torch.no_grad():
            y = F.silu(m.bn(z := x * 2))
            z.add_(1)
        return m.depthwise(y) + z + x

    compiled, is_ours = check(block(function), kernels)
    assert is_ours and HELD not in compiled.patterns[0]


@pytest.mark.parametrize("form", ["alone", "traced"])
def test_a_contiguous_block_under_autocast(form, kernels):
    def function(m, x):
        return m.conv(F.silu(m.other(m.depthwise(F.silu(m.bn(m.wide(x)))))))

    stock, model = twins(block(function), kernels, torch.float32)
    compiled = Compiled(model, form)
    assert_as_accurate(stock, compiled, batch(kernels, torch.float32, (4, C, 9, 8)))
    assert compiled.patterns[0] == f"conv + bn + silu + {HELD}"


class InvertedResidual(nn.Module):
    def __init__(self, gate):
        super().__init__()

        def unit(*sizes, **settings):
            return nn.Conv2d(*sizes, bias=False, **settings), nn.BatchNorm2d(sizes[1])

        self.wide = nn.Sequential(
            *unit(C, 4 * C, 1), nn.SiLU(), *unit(4 * C, 4 * C, 5, padding=2, groups=4 * C), nn.SiLU()
        )
        self.gate = nn.Conv2d(4 * C, 4 * C, 1) if gate else None
        self.narrow = nn.Sequential(*unit(4 * C, C, 1))

    def forward(self, x):
        y = self.wide(
            x := x.to(torch.get_autocast_dtype(x.device.type))
            if torch.is_autocast_enabled(x.device.type)
            else x
        )
        y = y if self.gate is None else y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return self.narrow(y) + x


@pytest.mark.parametrize(
    ("form", "gate"), [("alone", False), ("alone", True), ("traced", False), ("inductor", True)]
)
def test_an_inverted_residual_block(form, gate, kernels):
    stock, model = twins(InvertedResidual(gate), kernels, torch.float32)
    compiled = Compiled(model, form)
    assert_as_accurate(stock, compiled, images(kernels))
    assert compiled.patterns == [
        "conv (never stored) + bn + silu",
        f"conv + bn + silu{' + mean + gate' * gate} + the 1x1 convolution after it",
        "conv + bn + add",
    ]


class Bottlenecks(nn.Module):
    """A block's end, and the next block. `between` may do something to the first one's result."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.third = (nn.BatchNorm2d(C) for _ in range(3))
        self.narrow, self.wide = nn.Conv2d(C, C, 1, bias=False), nn.Conv2d(C, C, 3, padding=1)
        self.between = between

    def forward(self, x):
        x = x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
        y = F.relu(self.first(x) + x)
        z = self.wide(F.silu(self.second(self.narrow(y))))
        return self.third(z) + self.between(y)


@pytest.mark.parametrize(
    ("form", "between", "is_taken"),
    [
        ("alone", lambda y: y, True),
        ("traced", lambda y: y * y.sigmoid(), True),
        ("inductor", lambda y: y, True),
        ("alone", lambda y: y.detach(), False),
    ],
)
def test_the_convolution_beside_a_shortcut_adds_its_gradient(form, between, is_taken, kernels):
    stock, model = twins(Bottlenecks(between), kernels, torch.float32)
    compiled = Compiled(model, form)
    assert_as_accurate(stock, compiled, images(kernels))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_as_accurate(stock, compiled, images(kernels))
    assert any("_stored1x1_plain_backward" in event.name for event in profile.events()) == is_taken


class Halving(Bottlenecks):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(C, C, 1, stride=2, bias=False), nn.BatchNorm2d(C)))
        self.wide.stride = 2, 2


@pytest.mark.parametrize("form", ["alone", "traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_strided_shortcut_sends_a_quarter_of_its_gradient(form, kernels, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.conv1x1.is_faster", lambda *_: False)
    stock, model = twins(Halving(), kernels, torch.float32)
    compiled = Compiled(model, form, dynamic=form == "traced")
    assert_as_accurate(stock, compiled, images(kernels))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        assert_as_accurate(stock, compiled, images(kernels))
    (call,) = [event for event in profile.events() if event.name == "fusedbn::_stored1x1_plain_backward"]
    assert call.input_shapes[2] == [3, C, 5, 4]


def test_the_function_under_another_backend(kernels):
    def function(x, weight, gamma):
        return functional.conv_batch_norm(
            x, weight, None, None, None, gamma, None, True, groups=C, activation="silu"
        )

    leaves = [images(kernels), torch.randn(C, 1, 3, 3, device=kernels), torch.randn(C, device=kernels)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    with Calls() as calls:
        expected = function(*leaves)
    assert calls.found[0][0].name() == "fusedbn::_depthwise"
    actual, grad = (
        torch.compile(function, backend="aot_eager", fullgraph=True)(*leaves),
        torch.randn_like(expected),
    )
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, leaves, grad)) for y in (actual, expected)])


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    "change",
    [
        {"weight": (C, 2, 3, 3)},
        {"weight": (C + 4, 1, 3, 3)},
        {"weight": (C, 1, 7, 7), "side": 4},
        {"dtype": torch.float16},
        {"bias": (C + 1,)},
        {"padding": -1},
        {"padding": "same", "stride": 2},
        {"stride": 0},
        {"channels": C + 1},
        {"side": 3, "batch": 1},
    ],
    ids=str,
)
def test_bad_arguments_get_the_error_of_pytorch(change, kernels):
    side, settings = (
        change.get("side", 6),
        {key: change[key] for key in ("padding", "stride") if key in change},
    )
    x = torch.randn(change.get("batch", 2), side, side, C, device=kernels).movedim(-1, 1)
    weight = torch.randn(change.get("weight", (C, 1, 3, 3)), device=kernels, dtype=change.get("dtype"))
    bias = torch.randn(change["bias"], device=kernels) if "bias" in change else None
    buffers = torch.ones(2, change.get("channels", C), device=kernels)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        F.batch_norm(F.conv2d(x, weight, bias, groups=C, **settings), *buffers, training=True)
    with pytest.raises(expected.type):
        functional.conv_batch_norm(x, weight, bias, *buffers, training=True, groups=C, **settings)
    assert buffers.eq(1).all()
