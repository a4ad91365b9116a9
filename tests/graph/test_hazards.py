"""Whatever stands around a site, the result is the stock model's."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedbn
from tests.backends import HAS_GPU
from tests.graph.support import Block, C, Compiled, assert_as_accurate, assert_same_step, batch, check, twins

pytestmark = pytest.mark.kernel


def used_twice(m, x):
    y = m.bn(x)
    return y.relu() * y


def product_used_twice(m, x):
    y = m.conv(x)
    return m.bn(y).relu() * y


def changed_through_a_view(m, x):
    y = m.bn(x)
    y[0].mul_(2)
    return y.relu()


def residual_changed_after_the_add(m, x):
    residual = x + 1
    y = m.bn(x) + residual
    residual[1] = 0.5
    return y.relu() + residual


def added_into_an_alias(m, x):
    residual = x + 1
    view = residual.flatten(2)
    residual += m.bn(x)
    return residual.relu() + view.view_as(x)


def added_into_the_input(m, x):
    x += m.bn(x.sin().detach())
    return x.relu()


def statistics_read_between(m, x):
    y = m.bn(x)
    return (y + x * m.bn.running_mean[:, None, None].clone()).relu()


def statistics_as_a_shift(m, x):
    shift = m.bn.running_mean[:, None, None]
    return m.bn(x) + shift


def counter_read_between(m, x):
    return (m.bn(x) + x * m.bn.num_batches_tracked.clone()).relu()


def layer_called_again_between(m, x):
    return (m.bn(x) + m.bn(x.sin())).relu()


def scaled_tensor_changed_later(m, x):
    y = x + x
    z = m.bn(y * 2)
    return z + y.add_(1)


def grad_mode_changes(m, x):
    with torch.no_grad():
        y = m.bn(x)
    return (y + x).relu()


def activated_without_grad(m, x):
    y = m.bn(x)
    with torch.no_grad():
        y.relu_()
    return y


def reshaped_in_place(m, x):
    y = m.bn(x).relu_()
    return y.clone().transpose_(2, 3) + m.other(x).transpose_(2, 3)


def gradient_hook(m, x):
    y = m.bn(x)
    y.register_hook(torch.neg)
    return y.relu()


def graph_break(m, x):
    y = m.bn(m.conv(x))
    torch._dynamo.graph_break()
    return m.other(y.relu_()).relu()


@pytest.mark.parametrize(
    ("function", "expected", "reason"),
    [
        (used_twice, "bn + two gradients", "used by relu and by mul"),
        (product_used_twice, "bn + relu", "conv2d has other uses"),
        (changed_through_a_view, "bn", "used by getitem and by relu"),
        (residual_changed_after_the_add, "bn + add", "setitem comes between"),
        (added_into_an_alias, "bn", "added in place"),
        (added_into_the_input, "bn", "added in place"),
        (statistics_read_between, "bn", "shares a tensor that is changed"),
        (statistics_as_a_shift, "bn", "shares a tensor that is changed"),
        (counter_read_between, "bn", "shares a tensor that is changed"),
        (layer_called_again_between, "bn, bn + add + relu", "comes between"),
        (scaled_tensor_changed_later, "bn + add", "has other uses"),
        (grad_mode_changes, "bn", "comes between"),
        (activated_without_grad, "bn", "comes between"),
        (reshaped_in_place, "bn + relu, not fused", "changed in place"),
        (gradient_hook, "bn", ""),
        (graph_break, "conv + bn, bn + relu", "nothing follows it in this graph"),
    ],
)
def test_hazard(function, expected, reason, kernels):
    compiled = check(function, kernels)
    assert ", ".join(compiled.patterns) == expected
    assert reason in compiled.reasons


def test_inputs_that_overlap_only_in_a_later_call(kernels):
    def function(x, other):
        y = F.batch_norm(x, None, None, training=True)
        other.mul_(other)
        return (y + other).relu()

    compiled = Compiled(function)
    compiled(batch(kernels), batch(kernels))
    first = batch(kernels)
    second = first.clone()
    torch.testing.assert_close(compiled(first, first[:]), function(second, second[:]))
    assert compiled.patterns == ["bn"]


def test_an_autocast_region_inside_the_graph(kernels):
    def function(m, x):
        with torch.autocast(x.device.type, enabled=False):
            y = m.conv(x)
            z = m.other(m.wide(x))
        return m.bn(y) + z

    stock, model = twins(Block(function), kernels, torch.float32)
    compiled = Compiled(model)
    assert_as_accurate(stock, compiled, batch(kernels, torch.float32))
    assert compiled.patterns == ["conv + bn", "bn + add"]


def test_what_only_looks_in_place(kernels):
    def function(m, x):
        y = m.bn(x)
        rows = count = x.size(0) * 2
        count += 1
        return F.relu(y, inplace=None) * count + y * rows

    assert check(function, kernels, dynamic=True).patterns == ["bn"]


@pytest.mark.skipif(HAS_GPU, reason="PyTorch takes such a weight only on a CPU")
@pytest.mark.launches_nothing
def test_operands_that_only_pytorch_takes(kernels):
    stock, model = twins(Block(lambda m, x: F.batch_norm(x, None, None, m.scale, training=True)), kernels)
    compiled, x = Compiled(model), batch(kernels)
    torch.testing.assert_close(compiled(x), stock(x))
    assert "one per channel" in compiled.reasons


def block(m, x):
    return F.relu6(m.bn(m.wide(x)) + x)


@pytest.mark.parametrize("form", ["alone", "traced"])
def test_dynamic_shapes_and_settings(form, kernels, any_size):
    stock, model = twins(Block(block), kernels)
    compiled = Compiled(model, form, dynamic=True)
    for shape in [(3, C, 5, 4), (4, C, 6, 7)]:
        assert_same_step(stock, compiled, batch(kernels, shape=shape))
    assert set(compiled.patterns) == {"conv + bn + add + relu6"}
    compilations = len(compiled.sites)
    assert_same_step(stock, compiled, batch(kernels, shape=(2, C, 3, 9)))
    assert len(compiled.sites) == compilations
    for layer in (stock.bn, model.bn):
        layer.momentum, layer.eps = 0.7, 0.1
    assert_same_step(stock, compiled, batch(kernels, shape=(3, C, 5, 4)))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, fusedbn.BatchNorm2d])
def test_a_checkpointed_region(norm, kernels, any_size):
    """A compiled checkpoint moves the statistics once, as if it were not there."""
    stock, model = twins(Block(block, norm), kernels)
    model.function = lambda m, x: checkpoint(block, m, x, use_reentrant=False)
    compiled = Compiled(model, "traced")
    assert_same_step(stock, compiled, batch(kernels))
    ending = "add + relu6" if norm is nn.BatchNorm2d else "what Inductor fuses"
    assert compiled.patterns == [f"conv + bn + {ending}"]


def test_a_checkpointed_region_without_inductor(kernels):
    compiled = check(lambda m, x: checkpoint(block, m, x, use_reentrant=False), kernels)
    assert compiled.patterns == ["conv + bn + add + relu6"]


def test_a_selective_checkpoint(kernels, any_size):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])

    def region(m, x):
        return F.silu(F.batch_norm(m.wide(x), None, None, m.bn.weight, training=True))

    for form in ("alone", "traced"):
        compiled = check(
            lambda m, x: checkpoint(region, m, x, use_reentrant=False, context_fn=policy), kernels, form
        )
        assert compiled.patterns == ["conv + bn + silu"]


def test_no_memory_for_activations(kernels, any_size):
    with torch._functorch.config.patch(activation_memory_budget=0):
        assert check(block, kernels, "traced").patterns == ["conv + bn + add + relu6"]


@pytest.mark.parametrize("form", ["alone", "traced"])
def test_ddp_splits_the_graph(form, kernels, process_group, any_size, monkeypatch):
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 64)
    stock, model = twins(Block(lambda m, x: F.relu(m.other(m.conv(block(m, x))))), kernels)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)
    compiled = Compiled(wrapped, form)
    compiled.model = model
    for _ in range(2):
        assert_same_step(stock, compiled, batch(kernels))
    assert len(compiled.sites) == 2 and all(site.activation for site in compiled.sites)
    assert "conv + bn + add + relu6" not in compiled.patterns


@pytest.mark.launches_nothing
def test_a_patched_function_is_called(kernels, monkeypatch):
    original = torch.batch_norm
    monkeypatch.setattr(torch, "batch_norm", lambda *arguments: original(*arguments) + 1)
    assert "batch_norm is patched" in check(block, kernels).reasons


@pytest.mark.launches_nothing
def test_a_subclass_that_sees_functions(kernels):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result * 2 if function is F.batch_norm else result

    stock, model = twins(Block(block), kernels)
    x = batch(kernels).as_subclass(Doubling)
    torch.testing.assert_close(Compiled(model)(x).tolist(), stock(x).tolist())


def test_cpu_tensors_are_left_alone():
    compiled = check(block, "cpu")
    assert compiled.patterns == ["not fused"] and "do not serve this cpu tensor" in compiled.reasons
