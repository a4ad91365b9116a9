"""What the backend and `conv_batch_norm` make of 1-D convolutions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusedbn import functional
from fusedbn._fusions import conv1d, depthwise
from tests.fusions.test_every_combination import Calls
from tests.graph.support import Block, C, Compiled, assert_as_accurate, assert_same_step, batch, twins

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("without_tf32")]

HELD = "the depthwise convolution after it"


@pytest.fixture(autouse=True)
def _small_sites_are_fused(any_size):
    torch.compiler.reset()


def block(function, **settings):
    model = Block(function, nn.BatchNorm1d)
    model.depthwise = nn.Conv1d(C, C, **{"kernel_size": 15, "padding": "same", "groups": C, **settings})
    model.widening, model.conv = nn.Conv1d(C, 2 * C, 1), nn.Conv1d(C, C, 1)
    return model


def sequences(device, size=3, length=37):
    return batch(device, torch.float32, (size, C, length))


def operators_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name.removeprefix("fusedbn::") for event in profile.events()}


def check(model, device, form="alone", **arguments):
    """Gives the compiled model, and whether the kernels took the convolution."""
    stock, model = twins(model, device, torch.float32)
    compiled = Compiled(model, form, **arguments)
    assert_same_step(stock, compiled, sequences(device))
    second = sequences(device, 5, 22) if arguments.get("dynamic") else sequences(device)
    return compiled, "_depthwise1d_backward" in operators_of(
        lambda: assert_same_step(stock, compiled, second)
    )


def between(m, x):
    return F.silu(m.other(m.depthwise(F.relu(m.bn(x)))))


def conformer(m, x):
    return m.conv(F.silu(m.bn(m.depthwise(F.glu(m.widening(x), 1)))))


FORMS = {
    "between": (between, [f"bn + relu + {HELD}", "conv + bn + silu"]),
    "norm before": (lambda m, x: m.depthwise(F.silu(m.bn(x))), [f"bn + silu + {HELD}"]),
    "alone": (lambda m, x: m.depthwise(m.linear(x.mT).mT).mul_(2), []),
    "shortcut": (lambda m, x: F.relu(m.bn(m.depthwise(x)) + x), ["conv + bn + add + relu"]),
    "after an add": (lambda m, x: m.depthwise(F.relu(m.bn(x) + x)), ["bn + add + relu"]),
    "activation first": (lambda m, x: m.bn(F.relu(m.depthwise(x))), ["conv + relu + bn"]),
}


@pytest.mark.parametrize(("name", "form"), [*((name, "alone") for name in FORMS), ("alone", "traced")])
def test_a_pattern(name, form, kernels):
    function, patterns = FORMS[name]
    compiled, is_ours = check(block(function), kernels, form)
    assert is_ours and compiled.patterns == patterns


def test_a_varying_batch_and_length_compile_once(kernels, monkeypatch):
    """The second batch is on the other side of the rule."""
    monkeypatch.setattr(conv1d, "depthwise_is_faster", lambda _, windows, __: windows > 30)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert check(block(between, stride=2, padding=7), kernels, "traced", dynamic=True)[1]


@pytest.mark.launches_nothing
def test_kernels_that_only_training_takes_are_loaded_before_the_graph_is_traced(kernels, monkeypatch):
    """A graph from Inductor's cache is never traced."""
    asked = []
    monkeypatch.setattr(conv1d, "depthwise_is_faster", lambda *sizes: sizes[-1])
    monkeypatch.setattr(
        depthwise, "conv1d_kernels", lambda load=depthwise.conv1d_kernels: asked.append(1) or load()
    )
    compiled = Compiled(block(lambda m, x: m.bn(m.depthwise(x))).to(kernels), "traced")
    compiled.compiler = lambda module, inputs: lambda *_: [torch.tensor(len(asked))]
    assert compiled(sequences(kernels)) > 0


@pytest.mark.parametrize("window", [3, 15])
def test_without_a_compiler_a_long_window_is_worth_the_host_sooner(window, kernels, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.product.FEWEST_ELEMENTS_UNTRACED", 2 * sequences(kernels).numel())
    compiled, is_ours = check(block(between, kernel_size=window, bias=False), kernels)
    assert is_ours == (HELD in compiled.patterns[0]) == (window == 15)


def test_eval_mode(kernels):
    assert check(block(between).eval(), kernels)[1]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize(
    "settings",
    [
        {"dilation": 2},
        {"stride": 3, "padding": 7},
        {"kernel_size": 97},
        {"kernel_size": 4},
        {"groups": C // 2},
    ],
    ids=str,
)
def test_other_convolutions_stay_with_pytorch(settings, kernels):
    compiled, is_ours = check(block(between, **settings), kernels)
    assert not is_ours and compiled.patterns[0] == "bn + relu"


@pytest.mark.parametrize("form", ["alone", "traced", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_conformers_module_under_autocast(form, kernels):
    stock, model = twins(block(conformer), kernels, torch.float32)
    compiled = Compiled(model, form)
    used = operators_of(lambda: assert_as_accurate(stock, compiled, sequences(kernels)))
    assert {"_depthwise1d_backward", "_planar1x1_backward"} <= used and "_store_backward" not in used
    assert compiled.patterns == ["conv + bn + silu + the 1x1 convolution after it"]


@pytest.mark.parametrize(
    ("function", "patterns"),
    [
        (lambda m, x: m.other(F.relu(m.conv(m.bn(F.relu(m.conv(x)))))), ["conv + relu + bn"] * 2),
        (
            lambda m, x: F.silu(m.other(m.conv(m.depthwise(F.silu(m.bn(m.conv(m.depthwise(x)))))))),
            [f"conv + bn + silu + {HELD}", "conv + bn + silu"],
        ),
    ],
    ids=["ECAPA-TDNN", "MatchboxNet"],
)
def test_other_blocks_under_autocast(function, patterns, kernels):
    stock, model = twins(block(function), kernels, torch.float32)
    compiled = Compiled(model, "traced")
    used = operators_of(lambda: assert_as_accurate(stock, compiled, sequences(kernels)))
    assert "_planar1x1_backward" in used and compiled.patterns == patterns


def test_the_function_under_another_backend(kernels):
    def function(x, weight, gamma):
        return functional.conv_batch_norm(
            x, weight, None, None, None, gamma, None, True, groups=C, activation="silu"
        )

    leaves = [sequences(kernels), torch.randn(C, 1, 9, device=kernels), torch.randn(C, device=kernels)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    with Calls() as calls:
        expected = function(*leaves)
    assert calls.found[0][0].name() == "fusedbn::_depthwise1d"
    actual = torch.compile(function, backend="aot_eager", fullgraph=True)(*leaves)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, leaves, grad)) for y in (actual, expected)])


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    "change",
    [
        {"weight": (C, 2, 3)},
        {"weight": (C, 1, 7)},
        {"weight": (C, 1, 0)},
        {"dtype": torch.float16},
        {"bias": (C + 1,)},
        {"padding": -1},
        {"padding": "same", "stride": 2},
        {"stride": (1, 1)},
        {"channels": C + 1},
        {"weight": (C, 1, 6), "batch": 1},
    ],
    ids=str,
)
def test_bad_arguments_get_the_error_of_pytorch(change, kernels):
    settings = {key: change[key] for key in ("padding", "stride") if key in change}
    x = torch.randn(change.get("batch", 2), C, 6, device=kernels)
    weight = torch.randn(change.get("weight", (C, 1, 3)), device=kernels, dtype=change.get("dtype"))
    bias = torch.randn(change["bias"], device=kernels) if "bias" in change else None
    buffers = torch.ones(2, change.get("channels", C), device=kernels)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        F.batch_norm(F.conv1d(x, weight, bias, groups=C, **settings), *buffers, training=True)
    with pytest.raises(expected.type):
        functional.conv_batch_norm(x, weight, bias, *buffers, training=True, groups=C, **settings)
    assert buffers.eq(1).all()
