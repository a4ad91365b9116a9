"""What gets fused, and that the function stays the same whether it does or not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedbn
from tests.convert import blocks
from tests.convert.blocks import C, conv, norm
from tests.convert.helpers import assert_same, example, pair, patterns, step

BLOCKS = {
    "residual": (blocks.Residual, ["relu", "add + relu"]),
    "late shortcut": (lambda: blocks.Residual(project=True), ["relu", "", "add + relu"]),
    "no gate": (lambda: blocks.Gated(None), ["add + silu"]),
    "identity gate": (lambda: blocks.Gated(nn.Identity()), ["add + silu"]),
    "squeeze-excite": (lambda: blocks.Gated(blocks.Excite()), [""]),
    "drop-path": (lambda: blocks.Gated(blocks.DropPath()), [""]),
    "dropout": (lambda: blocks.Gated(nn.Dropout()), [""]),
    "functional subclass": (lambda: blocks.NormAct(nn.SiLU(inplace=True)), ["silu"]),
    "subclass with super": (lambda: blocks.NormThenRelu(C), ["relu"]),
    "subclass of torch's sync": (lambda: blocks.SyncThenRelu(C), ["relu"]),
    "hand-made subclass": (lambda: blocks.HandMadeNorm(C), [""]),
    "across modules": (blocks.Inverted, ["hardswish", "add"]),
    "sequential with super": (lambda: blocks.Skip(conv(), norm()), ["add"]),
    "dense": (blocks.Dense, ["relu"]),
    "loops": (blocks.Stack, ["elu", "mish", "gelu"]),
    "shared layer": (lambda: nn.Sequential(bn := norm(), nn.ReLU(), conv(), bn, nn.SiLU()), ["relu", "silu"]),
    "root": (norm, [""]),
    "own activation": (lambda: nn.Sequential(norm(), blocks.OwnActivation()), ["leaky_relu"]),
    "wrapped activation": (lambda: nn.Sequential(norm(), nn.Sequential(nn.Mish())), ["mish"]),
    "inactive drop-path": (lambda: blocks.Gated(blocks.Skippable(0.0)), ["add + silu"]),
    "active drop-path": (lambda: blocks.Gated(blocks.Skippable(0.5)), [""]),
    "frozen": (
        lambda: nn.Sequential(blocks.Frozen(), nn.ReLU(), blocks.Skip(blocks.Frozen())),
        ["relu", "add"],
    ),
    "renorm": (
        lambda: nn.Sequential(fusedbn.BatchRenorm2d(C), nn.ReLU(), blocks.Skip(fusedbn.AnyBatchRenorm(C))),
        ["relu", "add"],
    ),
    "built by hand": (lambda: nn.Sequential(fusedbn.BatchNorm2d(C), nn.SiLU()), ["silu"]),
}


@pytest.mark.filterwarnings("ignore:convert")
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    build, expected = BLOCKS[name]
    stock, converted = pair(build())
    assert patterns(converted) == patterns(converted, example()) == expected
    assert_same(stock, converted)


def test_the_layers_receive_the_residual_and_the_activation(monkeypatch):
    calls = []
    forward = fusedbn.BatchNorm2d.forward

    def spy(layer, input, residual=None, activation=None):
        calls.append((residual is not None, activation is not None))
        return forward(layer, input, residual, activation)

    monkeypatch.setattr(fusedbn.BatchNorm2d, "forward", spy)
    pair(blocks.Residual(project=True))[1](example())
    assert calls == [(False, True), (False, False), (True, True)]


def test_float32_network_on_each_backend(device):
    stock, converted = pair(blocks.network())
    x = example()
    actual, expected = step(converted.to(device, torch.float32), x.to(device, torch.float32)), step(stock, x)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_dtype=False, check_device=False)


class Tripled(nn.ReLU):
    def forward(self, x):
        return 3 * super().forward(x)


class Applies(nn.Module):
    def __init__(self, function, *args, **kwargs):
        super().__init__()
        self.bn, self.function, self.args, self.kwargs = norm(), function, args, kwargs

    def forward(self, x):
        return self.function(self.bn(x))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.ReLU6(), "relu6"),
        (nn.LeakyReLU(0.3), "leaky_relu"),
        (nn.GELU("tanh"), "gelu"),
        (nn.Tanh(), ""),
        (Tripled(), ""),
        (torch.relu, "relu"),
        (torch.relu_, "relu"),
        (F.relu6, "relu6"),
        (F.leaky_relu, "leaky_relu"),
        (F.hardswish, "hardswish"),
        (F.silu, "silu"),
        (F.gelu, "gelu"),
        (F.elu, "elu"),
        (F.mish, "mish"),
        (torch.sigmoid, ""),
    ],
)
def test_activations(activation, expected):
    stock, converted = pair(Applies(activation))
    assert patterns(converted, example()) == [expected]
    assert_same(stock, converted)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.other, self.relu = conv(), norm(), norm(), nn.ReLU(inplace=True)


CASES = []


def case(*expected):
    """Registers a forward of Base, with what `bn` and `other` should be fused with."""

    def register(forward):
        CASES.append(pytest.param(forward, list(expected), id=forward.__name__))
        return forward

    return register


@case("leaky_relu", "elu")
def activation_arguments(self, x):
    return F.elu(self.other(F.leaky_relu(self.bn(x), 0.3, inplace=True)), alpha=0.7)


@case("gelu", "relu")
def approximate_gelu_and_tensor_method(self, x):
    return self.other(F.gelu(self.bn(x), approximate="tanh")).relu()


@case("")
def output_used_again(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return y * z


@case("")
def output_aliased_before_an_in_place_activation(self, x):
    y = self.bn(x)
    alias = y
    y = self.relu(y)
    return alias * 2


@case("")
def in_place_activation_as_a_statement(self, x):
    y = self.bn(x)
    self.relu(y)
    return y


@case("")
def output_used_in_the_next_iteration(self, x):
    y = self.bn(x)
    for _ in range(2):
        x = x + F.relu(y)
    return x


@case("")
def output_captured_by_a_closure(self, x):
    y = self.bn(x)
    later = lambda: y  # noqa: E731
    z = F.relu(y)
    return z + later()


@case("")
def output_unused(self, x):
    _ = self.bn(x)
    return self.conv(x)


@case("")
def added_to_itself(self, x):
    y = self.bn(x)
    y += y
    return F.relu(y)


@case("add")
def residual_changed_before_the_activation(self, x):
    skip = self.conv(x)
    y = self.bn(x) + skip
    skip.mul_(2)
    return F.relu(y) + skip


@case("")
def added_into_the_callers_tensor(self, x):
    x += self.bn(x * 2)
    return F.relu(x)


@case("", "")
def added_into_an_aliased_output(self, x):
    y = self.bn(x)
    alias = y
    y += self.other(x)
    return F.relu(y) * alias


@case("", "add + relu")
def two_layers_feed_one_add(self, x):
    return F.relu(self.bn(x) + self.other(self.conv(x)))


@case("")
def residual_broadcasts(self, x):
    skip = x.mean(0)
    return F.relu(self.bn(x) + skip)


@case("")
def residual_has_another_dtype(self, x):
    skip = x.float()
    return F.relu(self.bn(x) + skip)


@case("")
def residual_is_a_number(self, x):
    return F.relu(self.bn(x) + 1)


@case("")
def statistics_read_in_between(self, x):
    y = self.bn(x)
    if self.bn.num_batches_tracked > 0:
        y = self.relu(y)
    return y


@case("")
def mode_changed_in_between(self, x):
    y = self.bn(x)
    self.bn.training = not self.bn.training
    return self.relu(y)


@case("relu")
def branches_on_data_and_mode(self, x):
    if x.abs().sum() > 0:
        x = self.conv(x)
    y = self.bn(x)
    if self.training and x is not None:
        return self.relu(y)
    return F.silu(y)


@case("relu")
def optional_attributes(self, x):
    y = self.bn(x)
    pool = getattr(self, "pool", None)
    if pool is not None or hasattr(self, "gate"):
        y = y * 2
    return self.relu(y)


@case("relu")
def questions_about_the_shape(self, x):
    y = self.bn(x)
    torch._assert(y.ndim == 4, f"got {y.dim()} dimensions")
    torch._assert(y.shape[-1] == x.size(3), "not square")
    return self.relu(y)


@case("add + relu")
def conditional_expression(self, x):
    y = self.bn(x)
    return self.relu(x + y if self.training else y)


@case("", "relu")
def context_manager(self, x):
    y = self.bn(x)
    with torch.no_grad():
        gate = F.relu(self.other(x))
    return F.relu(y) * gate


@pytest.mark.parametrize(("forward", "expected"), CASES)
def test_hand_written_forward(forward, expected):
    stock, converted = pair(type("Block", (Base,), {"forward": forward})())
    assert_same(stock, converted)
    assert patterns(converted, example())[: len(expected)] == expected


class ChangesTheInput(Base):
    def forward(self, x):
        y = self.bn(x)
        skip = self.relu(x)
        return F.relu(y + skip)


class ReadsAProperty(Base):
    @property
    def warm(self):
        return bool(self.bn.num_batches_tracked)

    def forward(self, x):
        y = self.bn(x)
        if self.warm:
            y = self.relu(y)
        return y


@pytest.mark.parametrize("kind", [ChangesTheInput, ReadsAProperty])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_runs_before_code_that_could_tell(kind, mode):
    stock, converted = pair(kind())
    x = example()
    with mode():
        torch.testing.assert_close(converted(x.clone()), stock(x.clone()))


class SkipFirst(Base):
    def forward(self, x, skip):
        return skip + self.bn(x)


def test_a_sum_keeps_its_dtype_and_layout():
    stock, converted = (model.float() for model in pair(SkipFirst()))
    x = example().float()
    for skip in (example(), x.contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(
            converted(x, skip), stock(x, skip), check_stride=True, rtol=1e-5, atol=1e-5
        )


class NearlyFrozen(blocks.Frozen):
    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        shift = self.bias + self.running_mean * scale
        return x * scale.view(1, -1, 1, 1) + shift.view(1, -1, 1, 1)


class ReadsItsScale(blocks.Frozen):
    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        x = x * scale.view(1, -1, 1, 1) + (self.bias - self.running_mean * scale).view(1, -1, 1, 1)
        return x * scale.sum()


class CountsItsCalls(blocks.Frozen):
    def forward(self, x):
        _ = self.running_mean.add_(1)
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale.view(1, -1, 1, 1) + (self.bias - self.running_mean * scale).view(1, -1, 1, 1)


@pytest.mark.parametrize("kind", [NearlyFrozen, ReadsItsScale, CountsItsCalls])
def test_other_arithmetic_is_not_taken_for_a_frozen_layer(kind):
    assert_same(*pair(nn.Sequential(norm(), kind(), nn.ReLU())))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, C, 5, 5), torch.bfloat16), ((3, C, 5, 5), torch.float64), ((C, 5, 5), None), ((3, 1, 5, 5), None)],
)
def test_a_frozen_layer_still_promotes_and_broadcasts(device, shape, dtype):
    stock, converted = (
        model.to(device, torch.float32) for model in pair(nn.Sequential(blocks.Frozen(), nn.ReLU()))
    )
    for x in (torch.randn(shape, dtype=dtype, device=device), example().to(device, torch.float32)):
        torch.testing.assert_close(converted(x), stock(x))
