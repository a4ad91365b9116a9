"""A written ModelNew does what its Model does, or says why it cannot."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn

import fusedbn
from fusedbn._bench.suites.case import UsageError
from fusedbn._bench.suites.problems import Problem
from fusedbn._fusions import activation
from fusedbn._live_layers import ACTIVATIONS, activation_of, spelling_of
from tests.source.simulated_graphs import Recorder
from tests.source.support import (
    Written,
    assert_same_in_both_modes,
    assert_same_step,
    problem_file,
    treat_calls_as_small,
)

BLOCK = """
class Block(nn.Module):
    def __init__(self, channels, adds):
        super(Block, self).__init__()
        self.adds = adds
        self.body = nn.Sequential(nn.Conv2d(channels, channels, 1, bias=False), nn.BatchNorm2d(channels))
        self.act = nn.LeakyReLU(0.2, inplace=True)

    def forward(self, x):
        out = self.body(x)
        if self.adds:
            out += x
        return self.act(out)
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    constructor = """
        self.scale = option or 1.5
        self.blocks = nn.ModuleList(Block(channels, index > 0) for index in range(2 + channels // 16))
        self.drop = nn.Dropout(0.0)
        self.fc = nn.Linear(channels, 5)
    """
    forward = """
        x = F.relu(self.bn(self.conv(x)) * self.scale)
        for block in self.blocks:
            x = block(x)
        batch, channels, height, width = x.shape
        x = x.view(batch, channels, height * width).sum(2) / (height * width)
        return self.fc(self.drop(x))
    """
    return Written(tmp_path_factory.mktemp("network"), forward, constructor, BLOCK)


def test_each_norm_is_one_call_that_names_its_layers(network):
    assert re.findall(
        r"fused\.batch_norm\((.*?)\)\n", re.sub(r"\n {12}|\n {8}(?=\))", "", network.forward)
    ) == [
        'x, self.bn, product=self.conv, after=(("mul", self.scale),), activation="relu"',
        'x, blocks_0_body[1], product=blocks_0_body[0], activation=("leaky_relu", 0.2), twice=True',
        'x, blocks_1_body[1], product=blocks_1_body[0], residual=x1, activation=("leaky_relu", 0.2)',
    ]
    assert set(re.findall(r"(?:from|import) fusedbn.*", network.text)) == {"from fusedbn import fused"}
    assert not re.search(r"compile|\bModel[(.]|\(Model\b|get_inputs|batch_size", network.text)


def test_both_modes_and_other_sizes(network, device):
    reference, ours = network.pair(device=device)
    assert_same_in_both_modes(reference, ours)
    assert_same_in_both_modes(reference, ours, (2, 4, 5, 9), channels_last=True)


def test_other_constructor_arguments(network):
    assert_same_in_both_modes(*network.pair(8, -0.25), (3, 8, 6, 6))
    with pytest.raises(RuntimeError, match="written for other layers"):
        network.pair(16)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_wide_convolution_keeps_its_bias_and_type(autocast, tmp_path, device):
    written = Written(tmp_path, "return (self.bn(self.conv(x) * 2) + x).relu()")
    reference, ours = written.pair(16, device=device)
    if not autocast:
        assert_same_in_both_modes(reference, ours, (2, 16, 3, 3))
        return
    x = torch.randn(2, 16, 3, 3, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected, output = reference.float()(x.bfloat16()), ours(x.bfloat16())
    torch.testing.assert_close(output, expected, rtol=0.05, atol=0.05)


CONSUMERS = {
    "max_pool=((3, 2)": "return F.max_pool2d(self.bn(x).relu(), (3, 2), 2)",
    "fused.plane_mean(": "y = F.silu(self.bn(x))\nreturn y * self.conv(y.mean((2, 3), True)).sigmoid()",
    "fused.gated(": "n = x.size(0)\ny = self.bn(x)\nreturn y * y.new_empty((n, 1, 1, 1)).fill_(2) + x",
    'defer_for="residual"': "return (self.other(x) + self.bn(self.conv(x))).relu()",
    "average_pool=(2, 2)": "return F.avg_pool2d(self.bn(x).relu(), 2)",
    "centers=True": "y = self.bn(x)\nreturn y - y.mean((2, 3), True)",
    'first_activation="mish"': "y = self.conv(x)\nreturn self.bn(y * F.softplus(y).tanh())",
    "twice=True": "y = self.bn(x).relu()\nreturn self.other(self.conv(y)) + y",
}


@pytest.mark.kernel
@pytest.mark.parametrize("expected", CONSUMERS)
def test_an_ending_serves_both_modes_and_formats(expected, tmp_path, kernels, without_tf32, monkeypatch):
    written = Written(tmp_path, CONSUMERS[expected], "self.other = nn.BatchNorm2d(4)", channels_last=True)
    assert expected in written.forward
    assert "fusedbn._" not in written.text and "cpu" not in written.text
    reference, ours = written.pair(device=kernels)
    for channels_last, are_small in itertools.product((True, False), repeat=2):
        treat_calls_as_small(monkeypatch, are_small)
        assert_same_in_both_modes(reference, ours, (2, 4, 5, 7), channels_last)
    for model in (reference, ours):
        model.bn.train()
    assert_same_step(reference, ours, channels_last=True)


@pytest.mark.kernel
@pytest.mark.may_use_aten
def test_a_large_depthwise_convolution_loads_the_norm_before_it(tmp_path, kernels, without_tf32, monkeypatch):
    monkeypatch.setattr("fusedbn._fusions.product.FEWEST_ELEMENTS_UNTRACED", 0)
    monkeypatch.setattr("fusedbn._fusions.depthwise.is_faster", lambda *_: True)
    constructor = "self.conv, self.other = nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.BatchNorm2d(4)"
    forward = "return self.other(self.conv(F.relu6(self.bn(x))))"
    written = Written(tmp_path, forward, constructor, channels_last=True)
    reference, ours = written.pair(device=kernels)
    with Recorder() as recorder:
        ours(torch.ones(3, 4, 6, 6, device=kernels).to(memory_format=torch.channels_last))
    (operands,) = [given[0] for operator, given, *_ in recorder.steps if "_depthwise" in str(operator)]
    assert operands[1] is not None  # the first norm's weight
    reference, ours = written.pair(device=kernels)
    for channels_last in (True, False):
        assert_same_in_both_modes(reference, ours, (2, 4, 5, 7), channels_last)
    assert_same_in_both_modes(*(model.cpu() for model in (reference, ours.double())))


@pytest.mark.kernel
@pytest.mark.parametrize("ending", [{}, {"max_pool": (2,), "twice": True}, {"defer_for": "mean"}])
@pytest.mark.parametrize("are_small", [True, False])
def test_only_a_small_call_leaves_all_but_the_norm_to_pytorch(ending, are_small, kernels, monkeypatch):
    treat_calls_as_small(monkeypatch, are_small)
    conv, norm = (
        layer.to(kernels).half() for layer in (nn.Conv2d(8, 8, 1 + 2 * bool(ending)), nn.BatchNorm2d(8))
    )
    x = torch.randn(2, 8, 6, 6).to(conv.weight, memory_format=torch.channels_last)
    with Recorder() as recorder:
        fusedbn.fused.batch_norm(x, norm, product=conv, activation="relu", **ending)
    ours = {str(operator) for operator, *_ in recorder.steps if operator.namespace == "fusedbn"}
    assert ours and (ours == {"fusedbn._train.default"}) == are_small


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("shape", "folds"), [((8, 1), False), ((1,), False), ((8,), True)])
def test_a_small_call_folds_only_steps_that_it_must(shape, folds, dtype, kernels, without_tf32, monkeypatch):
    """The rows are as long as there are channels, so PyTorch would spread the last shape along them."""
    treat_calls_as_small(monkeypatch)
    model = nn.Sequential(nn.Conv1d(6, 8, 1), nn.BatchNorm1d(8))
    model.operands = nn.ParameterList([torch.rand(8) + 1, torch.randn(shape), torch.randn(())])
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    x, grad = (torch.randn(4, width, 8).to(kernels, dtype) for width in (6, 8))
    ours, reference = model.to(x), copy.deepcopy(model).double()
    a, b, c = (operand.view(-1, 1) for operand in reference.operands)
    expected = nn.functional.silu((reference[1](reference[0](x.double()) * a) - b) * c / 3)
    a, b, c = ours.operands
    steps = {"before": [("mul", a)], "after": [("sub", b), ("mul", c), ("div", 3)]}
    with Recorder() as recorder:
        output = fusedbn.fused.batch_norm(x, ours[1], product=ours[0], activation="silu", **steps)
    found = [
        [y, *torch.autograd.grad(y, [*model.parameters()], grad.to(y)), *model.buffers()]
        for y, model in ((output, ours), (expected, reference))
    ]
    assert (recorder.steps[0][0] != torch.ops.aten.convolution.default) == folds
    assert output.dtype == dtype
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.kernel
def test_a_small_calls_result_may_be_changed_in_place(kernels, monkeypatch):
    treat_calls_as_small(monkeypatch)
    norm, x = nn.BatchNorm1d(4).to(kernels), torch.randn(8, 4, device=kernels)
    for name in ACTIVATIONS:
        outputs = [fusedbn.fused.batch_norm(x, norm, after=[("mul", 2)], activation=name) for _ in range(2)]
        outputs[1].add_(1)
        torch.testing.assert_close(*(torch.autograd.grad(y, norm.weight, x) for y in outputs))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("groups", "settings", "memory_format", "multiplies"),
    [
        (3, {}, torch.contiguous_format, True),
        (2, {"bias": False}, torch.contiguous_format, True),
        (3, {}, torch.channels_last, False),
        (3, {"stride": 2}, torch.contiguous_format, False),
        (3, {"padding": 1}, torch.contiguous_format, False),
        (6, {}, torch.contiguous_format, False),
    ],
)
def test_a_1x1_in_narrow_groups_is_a_batch_of_products(groups, settings, memory_format, multiplies, kernels):
    layers = nn.Sequential(nn.Conv2d(6, 12, 1, groups=groups, **settings), nn.BatchNorm2d(12))
    reference, found = layers.to(kernels).double(), []
    x = torch.randn(2, 6, 5, 4).to(reference[0].weight, memory_format=memory_format).requires_grad_()
    conv, norm = ours = copy.deepcopy(reference)
    with Recorder() as recorder:
        output = fusedbn.fused.batch_norm(x, norm, product=conv)
    assert any("bmm" in str(operator) for operator, *_ in recorder.steps) == multiplies
    grad = torch.randn_like(output)
    for y, model in ((output, ours), (reference(x), reference)):
        found.append([y, *torch.autograd.grad(y, [x, *model.parameters()], grad), *model.buffers()])
    torch.testing.assert_close(*found)
    assert found[0][0].stride() == found[1][0].stride()


@pytest.mark.parametrize(("fewest", "cuda_graph", "moves"), [(900, 0, False), (900, 1, True), (400, 0, True)])
def test_a_file_that_waits_for_the_host_stays_contiguous(fewest, cuda_graph, moves, tmp_path, monkeypatch):
    monkeypatch.setattr("fusedbn._graph.layout_choice.gains_from_channels_last", lambda *_: True)
    written = Written(tmp_path, "return self.bn(self.conv(x))", cuda_graph=cuda_graph, fewest_to_move=fewest)
    assert ("channels_last" in written.forward) == moves


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("keywords", [None, {}, {"twice": True}])
def test_a_moved_convolution_keeps_its_weights_strides(keywords, window, device, monkeypatch):
    """Without keywords, it is not fused."""
    treat_calls_as_small(monkeypatch)
    conv, norm = nn.Conv2d(8, 8, window).to(device).double(), nn.BatchNorm2d(8).to(device).double()
    x, moved = torch.randn(2, 8, 6, 6).to(conv.weight), fusedbn.fused.contiguous_gradient(conv)
    rows = x.contiguous(memory_format=torch.channels_last)
    if keywords is None:
        output = fusedbn.fused.batch_norm(moved(rows), norm)
    else:
        output = fusedbn.fused.batch_norm(rows, norm, product=moved, **keywords)
    outputs = norm(conv(x)), output[1] if keywords else output
    expected, actual = (torch.autograd.grad(y.sin().sum(), conv.weight) for y in outputs)
    torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.gpu
def test_a_factor_may_be_a_cpu_tensor_without_dimensions(tmp_path, kernels):
    written = Written(
        tmp_path, "return self.bn(x + self.factor) * self.factor", "self.factor = torch.tensor(2.0)"
    )
    assert_same_in_both_modes(*written.pair(device=kernels))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks[1].body[1].eval(),
        lambda model: setattr(model.bn, "eps", 0.3),
        lambda model: setattr(model.bn, "momentum", 0.7),
        lambda model: setattr(model.bn, "momentum", None),
        lambda model: setattr(model.bn, "track_running_stats", False),
        lambda model: setattr(model.conv, "stride", (2, 1)),
        lambda model: setattr(model, "scale", -3.0),
        lambda model: setattr(model.drop, "p", 0.5),
        lambda model: setattr(model, "fc", copy.deepcopy(model.fc)),
    ],
)
def test_settings_are_read_at_each_call(network, change):
    models = network.pair()
    assert_same_step(*models)
    for model in models:
        change(model)
    assert_same_step(*models)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.blocks[0], "adds", True), "blocks.0.adds=False, not True"),
        (lambda model: setattr(model.blocks[1].act, "negative_slope", 0.3), "negative_slope=0.2, not 0.3"),
        (lambda model: setattr(model.blocks[1], "act", nn.GELU()), "other layers"),
        (lambda model: model.blocks[0].body.append(nn.ReLU()), "other layers"),
        (lambda model: model.blocks[0].register_forward_hook(print), "other layers"),
        (nn.SyncBatchNorm.convert_sync_batchnorm, "other layers"),
        (lambda model: setattr(model.conv, "padding_mode", "reflect"), "pads with zeros"),
    ],
)
@pytest.mark.parametrize("copied", [False, True])
def test_what_forward_cannot_follow_is_refused(network, change, message, copied):
    original = network.pair()[1]
    ours = copy.deepcopy(original) if copied else original
    change(ours)
    with pytest.raises((RuntimeError, ValueError), match=message):
        ours(torch.randn(3, 4, 6, 6))
    assert ours.bn.num_batches_tracked == 0


# A constructor, a forward, and what the written forward must hold.
PROGRAMS = {
    "mode": ("", "x = self.bn(x)\nreturn x.relu() if self.training else x + 1", "if self.training:"),
    "dropout": ("", "return F.dropout(self.bn(x), 0.5, self.training) + x", "training=self.training"),
    "transposed": (
        "self.up = nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=2)",
        "return self.bn(self.up(x)).tanh()",
        'product=self.up, activation="tanh"',
    ),
    "linear": (
        "self.fc, self.norm = nn.Linear(4, 7), nn.BatchNorm1d(7, affine=False, track_running_stats=False)",
        "return torch.relu(F.gelu(self.norm(self.fc(x[:, :, 0, 0] + x[..., -1, 1::2].sum(-1)))))",
        'self.norm, product=self.fc, activation="gelu + relu"',
    ),
    "functions": (
        "self.act = F.silu",
        "bn = self.bn\nx = F.conv2d(x, self.conv.weight, None, 2)\n"
        "return self.act(F.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, None, bn.training))",
        '"running_mean": self.bn.running_mean',
    ),
    "reflected": (
        "self.conv.padding_mode = 'reflect'",
        "return self.bn(self.conv(x))",
        "x = self.conv(x)",
    ),
    "tuples": (
        "self.rnn = nn.GRU(2, 3)",
        "a, b = self.bn(x).chunk(2, 1)\nreturn self.rnn(torch.max(a * b, 3).values.permute(2, 0, 1))[0]",
        "x, _ = self.rnn(x)",
    ),
    "in place": (
        "self.register_buffer('calls', torch.zeros(()))",
        "self.calls += 1\ny = self.bn(x)\ny[:, 0] = 2\nreturn 1 - y / self.calls",
        "self.calls.add_(1)",
    ),
    "factory": (
        "",
        "return self.bn(x) * torch.arange(x.size(-1), dtype=x.dtype, device=x.device)",
        "torch.arange(x.size(-1), dtype=x.dtype, device=x.device)",
    ),
    "operators": (
        "",
        "y = self.bn(x).sigmoid() + 1\ny = y**2 + 2**y + 1 / y - (-y) % 5 + (y @ y.mT)[..., :1] * ~(y < 0)\n"
        "return torch.ops.aten.mul.Tensor(y, y.detach() // 100 + 1)",
        " ** 2",
    ),
    "parameter list": (
        "self.shifts = nn.ParameterList(torch.randn(4, 1, 1) for _ in range(2))",
        "x = self.bn(x)\nfor shift in self.shifts:\n    x = x - shift\nreturn x",
        '("sub", getattr(self.shifts, "1"))',
    ),
    "identity test": ("", "return self.bn(x) * (2 if self.training is True else 3)", "if self.training:"),
}


@pytest.mark.parametrize(("between", "parts"), [("pass", 2), ("a.mul_(2)", 3), ("self.drop(y).mul_(2)", 3)])
def test_a_cat_extends_the_one_before_it_unless_that_may_have_changed(between, parts, tmp_path):
    constructor = "self.wide, self.relu, self.drop = nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout()"
    forward = "a = self.bn(x)\ny = torch.cat([x, a], 1)\nb = self.relu(self.wide(y * 1))\n"
    written = Written(tmp_path, f"{forward}{between}\nreturn torch.cat([x, a, b], 1)", constructor)
    assert len(re.findall(r"cat\(\[(.*?)\]", written.forward)[-1].split(",")) == parts
    models = written.pair()
    for model in models:
        model.drop.p = 0.0  # It then returns its input.
    assert_same_in_both_modes(*models)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path):
    constructor, forward, expected = PROGRAMS[name]
    written = Written(tmp_path, forward, constructor)
    assert expected in written.forward
    for shape in ((3, 4, 6, 6), (5, 4, 7, 9)):
        assert_same_in_both_modes(*written.pair(), shape)


@pytest.mark.parametrize(
    ("forward", "condition"),
    [
        ("return self.bn(x) if x.size(0) < 5 else x", "x.size(0) < 5"),
        ("return sum(self.bn(x)[row] for row in range(len(x)))", "len(x) == 3"),
    ],
)
def test_a_branch_on_a_size_is_checked(forward, condition, tmp_path):
    reference, ours = Written(tmp_path, forward).pair()
    assert_same_step(reference, ours, (3, 4, 2, 2))
    with pytest.raises(RuntimeError, match=re.escape(condition)):
        ours(torch.randn(5, 4, 6, 6))


@pytest.mark.parametrize(
    ("constructor", "forward"),
    [
        ("self.act = lambda x: x * (option or 2)", "return self.act(self.bn(x))"),
        (
            "self.config = type('Config', (), {})()\nself.config.k = option or 2",
            "return self.bn(x) * self.config.k",
        ),
        ("self.sizes = [option or 2]", "return self.bn(x) * self.sizes[0]"),
        ("if option:\n    self.k = option", "return self.bn(x) * getattr(self, 'k', 2)"),
    ],
)
def test_an_argument_that_forward_holds_as_a_number_is_checked(constructor, forward, tmp_path):
    written = Written(tmp_path, forward, constructor)
    assert_same_step(*written.pair())
    with pytest.raises(RuntimeError, match="forward was written for"):
        written.classes[1](4, 3)(torch.randn(3, 4, 6, 6))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x = x if x.sum() > 0 else -x", "reads a tensor's values"),
        ("x = x[x > 0]", "depends on a tensor's values"),
        ("self.last = x", "assigns the attribute last"),
        ("self.seen.append(1)", "changes a list"),
        ("x = x * OUTSIDE", "neither an argument nor an attribute"),
        ("with torch.no_grad(): x = x + 1", "switches autograd"),
        ("x.register_hook(lambda grad: grad)", "lambda|gradient"),
        ("x = x.view(7)", "RuntimeError"),
    ],
)
def test_what_cannot_be_captured_is_named_by_its_line(line, cause, tmp_path):
    path = problem_file(
        tmp_path, f"x = self.bn(x)\n{line}\nreturn x", "self.seen = []", "OUTSIDE = torch.ones(1)"
    )
    number = path.read_text().split("\n").index(" " * 8 + line) + 1
    with pytest.raises(UsageError, match=rf"{re.escape(f'{path}:{number}: `{line}`')}: .*({cause})"):
        Problem(path).written()
    assert "__getattribute__" not in vars(nn.Module)


def test_pythons_random_numbers_are_refused(tmp_path):
    with pytest.raises(UsageError, match="random numbers outside PyTorch"):
        Written(tmp_path, "return self.bn(x) * (random.random() < 2)", helpers="import random")


def test_a_pattern_that_holds_at_one_size_is_used_at_that_size_alone(tmp_path, monkeypatch):
    def on_even_planes(site, match=activation.after):
        return match(site) if site.output.size(-1) % 2 == 0 else None

    monkeypatch.setattr(activation, "after", on_even_planes)
    written = Written(tmp_path, "return self.bn(x).relu()")
    assert "x.shape == (3, 4, 6, 6)" in written.forward
    assert 'activation="relu"' in written.forward and "x.relu()" in written.forward
    for shape in ((3, 4, 6, 6), (3, 4, 5, 5)):
        assert_same_step(*written.pair(), shape)


def test_no_input_is_allocated(tmp_path):
    path = problem_file(tmp_path, "return self.bn(self.conv(x))")
    path.write_text(path.read_text().replace("4, 6, 6", "4, 2**20, 2**20"))
    assert "product=self.conv" in Problem(path).written()


def test_the_digest_that_users_files_hold_stays():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Sequential(nn.BatchNorm2d(1), nn.ReLU()))
    fusedbn.fused.Assumptions(model, "7a87e57cfa6e").check(model)


def test_every_activation_has_a_spelling():
    for known in [*ACTIVATIONS.values(), (ACTIVATIONS["elu"][0], 0.5)]:
        assert activation_of(spelling_of(known)) == known


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"norm": nn.InstanceNorm2d(4)}, TypeError, "not InstanceNorm2d"),
        ({"product": nn.ReLU()}, TypeError, "not ReLU"),
        ({"product": nn.Linear(6, 4)}, ValueError, "needs 2-D input"),
        ({"activation": "swish"}, ValueError, "unknown activation 'swish'"),
        ({"after": (("div", torch.ones(4)),)}, TypeError, "div takes a number"),
        ({"before": (("mul", 2), ("add", 1))}, ValueError, "no shift may follow a scale"),
        ({"centers": True, "twice": True}, ValueError, "centers and twice exclude"),
        ({"defer_for": "pool"}, ValueError, "not 'pool'"),
        ({"after": (("pow", 2),)}, ValueError, "unknown step 'pow'"),
    ],
)
def test_a_bad_edit_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        fusedbn.fused.batch_norm(torch.ones(3, 4, 6, 6), **{"norm": nn.BatchNorm2d(4)} | keywords)
