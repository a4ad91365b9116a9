"""The fusions that depend on how a site's result is used."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedbn
from tests.graph.support import (
    Block,
    C,
    Compiled,
    assert_as_accurate,
    assert_same_step,
    batch,
    rows,
    small_resnet,
    twins,
    widest,
)

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "without_tf32")]


def pair(function, device, training=True):
    return twins(Block(function).train(training), device, widest(device))


def check(function, device, form="alone", **arguments):
    stock, model = pair(function, device)
    compiled = Compiled(model, form, **arguments)
    assert_same_step(stock, compiled, rows(device))
    return compiled


def excite(m, y, mean):
    return y * torch.sigmoid(m.conv(mean))


def squeeze_excite(m, x):
    y = F.silu(m.bn(m.wide(x)))
    return excite(m, y, y.mean((2, 3), keepdim=True))


def squeeze_excite_by_a_pool(m, x):
    y = m.bn(x)
    gate = m.linear(F.adaptive_avg_pool2d(y, 1).flatten(1)).sigmoid()
    return gate[:, :, None, None] * y + x


def drop_path(m, x):
    y = m.bn(m.wide(x))
    return y * y.new_empty((x.size(0), 1, 1, 1)).bernoulli_(0.6).div_(0.6) + x


def stochastic_depth(m, x):
    y = m.bn(m.wide(x))
    y = y * torch.empty([x.size(0), 1, 1, 1], dtype=x.dtype, device=x.device).bernoulli_(0.6)
    y += x
    return y


def shortcut(m, x):
    y = F.relu(m.bn(x))
    return F.relu(m.other(m.wide(y)) + y)


def centred(y):
    return y - y.mean((2, 3), keepdim=True)


def stem(m, x):
    y = F.max_pool2d(F.relu(m.bn(m.wide(x))), 3, 2, 1)
    return m.other(m.wide(y)) + y


FUSED = {
    "max-pool": (lambda m, x: F.max_pool2d(m.bn(x).relu(), 2), ["bn + relu + max-pool"]),
    "stem": (stem, ["conv + bn + relu + max-pool + two gradients", "conv + bn + add"]),
    "two norms": (
        lambda m, x: F.relu(m.bn(m.wide(x)) + m.other(m.conv(x))),
        ["conv + bn + add + relu", "conv + bn + the bn that adds it"],
    ),
    "shortcut": (shortcut, ["bn + relu + two gradients", "conv + bn + add + relu"]),
    "average pools": (
        lambda m, x: F.avg_pool2d(F.avg_pool2d(m.bn(x).relu(), (3, 1)), 2),
        ["bn + relu + average pool"],
    ),
    "centred": (lambda m, x: centred(F.elu(m.bn(x))), ["bn + elu + minus the mean"]),
    "head": (lambda m, x: F.adaptive_avg_pool2d(F.relu6(m.bn(x)), (1, 1)), ["bn + relu6 + mean"]),
    "flat head": (lambda m, x: m.bn(x).mean([-1, -2]), ["bn + mean"]),
    "squeeze-excite": (squeeze_excite, ["conv + bn + silu + mean + gate"]),
    "squeeze-excite by a pool": (squeeze_excite_by_a_pool, ["bn + mean + gate + add"]),
    "drop-path": (drop_path, ["conv + bn + gate + add"]),
    "stochastic depth": (stochastic_depth, ["conv + bn + gate + add"]),
}


@pytest.mark.parametrize("form", ["alone", "traced"])
@pytest.mark.parametrize("name", FUSED)
def test_consumers(name, form, kernels):
    function, patterns = FUSED[name]
    assert check(function, kernels, form, fullgraph=True).patterns == patterns


def everything(m, x):
    y = F.max_pool2d(F.elu(m.bn(m.wide(x))), 3, 2, 1)
    y = m.other(m.wide(y)) + m.bn(m.conv(y))
    return squeeze_excite(m, y)


@pytest.mark.parametrize("variant", ["converted", "checkpointed", "dynamic", "eval", "little memory"])
def test_all_together(variant, kernels):
    region = lambda m, x: checkpoint(everything, m, x, use_reentrant=False)  # noqa: E731
    stock, model = pair(everything, kernels, variant != "eval")
    model.function = region if variant == "checkpointed" else everything
    model = fusedbn.convert(model) if variant == "converted" else model
    compiled = Compiled(model, "alone" if variant == "eval" else "traced", dynamic=variant == "dynamic")
    for size in (3, 4) if variant == "dynamic" else (3,):
        with torch._functorch.config.patch(
            activation_memory_budget=0.3 if variant == "little memory" else 1.0
        ):
            assert_same_step(stock, compiled, rows(kernels, size=size))
        compiled.sites = compiled.sites[-4:] if size == 3 else compiled.sites  # Dynamo may trace twice
    assert len(compiled.sites) == 4
    assert len({word for site in compiled.sites for word in site.ending}) == 5


def test_a_contiguous_model_under_autocast(kernels):
    stock, model = twins(Block(lambda m, x: squeeze_excite(m, x).sin()), kernels, torch.float32)
    compiled = Compiled(model, "traced")
    assert_as_accurate(stock, compiled, batch(kernels, torch.float32))
    assert compiled.patterns == ["conv + bn + silu + mean + gate"]


def test_a_contiguous_network_gets_them_too(kernels):
    parts = small_resnet(activation=nn.ELU)
    stock, model = twins(nn.Sequential(*parts[:3], nn.MaxPool2d(1), *parts[3:]), kernels, torch.float32)
    compiled = Compiled(model, "traced")
    assert_as_accurate(stock, compiled, batch(kernels, torch.float32, (4, C, 8, 8)))
    assert sum("two gradients" in site.ending for site in compiled.sites) >= 1


def input_changes_before_the_gate(m, x):
    x = x * 1
    with torch.no_grad():
        y = m.bn(x)
        mean = y.mean((2, 3), keepdim=True)
        x.mul_(2)
        z = excite(m, y, mean)
    return z + x


def input_changes_before_the_add(m, x):
    z = x.detach().clone()
    with torch.no_grad():
        y = m.bn(z)
        z.add_(1)
        w = m.other(m.wide(z)).add(y)
    return w + x


def changed_after_a_use(m, x):
    y = m.bn(x)
    part = y[:, :2]
    first = y + x
    part.mul_(3)
    return m.conv(y) + first


def hooked(m, x):
    y = m.bn(x)
    y.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return m.wide(y) + m.conv(y)


def mean_without_gradient(m, x):
    y = m.bn(x)
    with torch.no_grad():
        mean = y.mean((2, 3), keepdim=True)
    return excite(m, y, mean)


def mean_and_another_use(m, x):
    y = m.bn(x)
    return y + y.mean((2, 3), keepdim=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.max_pool2d(F.silu(m.bn(x)), 2),
        lambda m, x: F.max_pool2d(m.bn(x), 2, dilation=2),
        lambda m, x: F.max_pool2d(m.bn(x), 2, return_indices=True)[0],
        lambda m, x: F.max_pool2d(m.bn(x) + x, 2),
        lambda m, x: F.max_pool2d(m.bn(x.contiguous()), 2),
        lambda m, x: F.silu(m.bn(x) + m.other(x * x)),
        lambda m, x: F.avg_pool2d(m.bn(x), 3, 2),
        lambda m, x: F.avg_pool2d(m.bn(x), 2, padding=1),
        lambda m, x: F.avg_pool2d(m.bn(x), 2, ceil_mode=True),
        lambda m, x: F.avg_pool2d(m.bn(x), 2, divisor_override=3),
        lambda m, x: m.bn(x).mean((0, 2)),
        lambda m, x: m.bn(x).mean((2, 3), dtype=torch.float16).to(x.dtype),
        lambda m, x: m.bn(x) * x[:, :1],
        lambda m, x: m.bn(x) * x.detach().mean((1, 2, 3), keepdim=True).half(),
        input_changes_before_the_gate,
        changed_after_a_use,
        hooked,
        mean_without_gradient,
    ],
)
def test_what_must_stay_apart(function, kernels):
    compiled = check(function, kernels)
    assert compiled.sites and not any(site.ending for site in compiled.sites)


def test_an_input_that_changes_before_the_add(kernels):
    assert not any(site.ending for site in check(input_changes_before_the_add, kernels).sites)


def test_a_result_that_is_handed_out_gets_its_whole_gradient(kernels):
    def function(m, x):
        y = m.bn(x)
        return y, m.wide(y) + m.conv(y)

    x, found = rows(kernels), []
    stock, model = pair(function, kernels)
    for call in (stock, Compiled(model)):
        y, output = call(x)
        found.append(torch.autograd.grad(output.square().sum(), y))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_inductor_keeps_what_it_can_fuse_further(kernels):
    compiled = check(lambda m, x: drop_path(m, x).relu(), kernels, "traced")
    assert not any(site.ending for site in compiled.sites) or compiled.patterns == ["not fused"]
    assert check(mean_and_another_use, kernels, "traced").patterns == ["bn"]


def test_without_a_backward_inductor_is_given_the_statistics(kernels):
    stock, model = pair(lambda m, x: centred(m.bn(x).tanh()).exp(), kernels)
    compiled, x = Compiled(model, "traced"), rows(kernels).contiguous()
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), stock(x))
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert compiled.patterns == ["bn + tanh + what Inductor fuses"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_with_inductors_own_code(mode, kernels):
    stock, model = pair(everything, kernels)
    compiled = Compiled(model, "inductor", torch._inductor.list_mode_options(mode) if mode else None)
    for _ in range(3):
        assert_same_step(stock, compiled, rows(kernels))


@pytest.mark.parametrize("form", ["alone", "traced"])
@pytest.mark.parametrize(
    "pool",
    [
        lambda y: y.mean((2, 3)),
        lambda y: y.mean((2, 3), keepdim=True),
        lambda y: F.avg_pool2d(y, 2),
        lambda y: F.max_pool2d(y, 2),
        centred,
    ],
)
def test_a_result_is_no_view(pool, form, kernels):
    stock, model = pair(lambda m, x: pool(m.bn(x).relu()), kernels)
    compiled, x = Compiled(model, form), rows(kernels)
    torch.testing.assert_close(compiled(x).detach_(), stock(x).detach_())
    assert compiled.sites[0].ending


@pytest.mark.parametrize("value", ["nan", "inf"])
@pytest.mark.parametrize(
    "function", [stem, squeeze_excite, lambda m, x: m.bn(m.conv(x) + m.wide.bias[:, None, None])]
)
def test_a_folded_bias_that_is_not_finite_shows(function, value, kernels):
    stock, model = pair(function, kernels)
    for twin in (stock, model):
        twin.wide.bias.data[3] = float(value)
    x = rows(kernels)
    found = [(run(x), run.bn.running_var) for run in (Compiled(model), stock)]
    torch.testing.assert_close(*found, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert found[0][0][:, 3].isnan().all()


@pytest.mark.parametrize("name", sorted(FUSED.keys() - {"drop-path", "stochastic depth"}))
@torch.no_grad()
def test_consumers_without_gradients(name, kernels):
    stock, model = twins(Block(FUSED[name][0]), kernels, widest(kernels))
    compiled = Compiled(model, fullgraph=True)
    for seed in range(2):
        x, found = rows(kernels), []
        for form in (compiled, stock):
            torch.manual_seed(seed)
            found.append([form(x), *form.buffers()])
        torch.testing.assert_close(*found, rtol=2e-4, atol=2e-4)
