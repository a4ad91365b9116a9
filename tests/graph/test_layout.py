"""A contiguous model runs channels-last inside the graph, and nothing outside can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedbn._fusions import inductor as left_to_inductor
from fusedbn._graph import layout, layout_choice
from fusedbn._graph.backend import ALL_FUSIONS
from tests.graph.support import Block, C, Compiled, assert_as_accurate, batch, check, small_resnet, twins

pytestmark = pytest.mark.kernel


@pytest.fixture
def moved(monkeypatch):
    """The graphs whose format was changed."""
    graphs, move = [], layout.move_to_channels_last

    def note(graph):
        move(graph)
        if graph.owning_module is not None:  # A rehearsal has none.
            graphs.append(graph)

    monkeypatch.setattr(layout, "move_to_channels_last", note)
    return graphs


def viewed(m, x):
    return m.bn(m.wide(x)).relu().view(-1, 25)


def viewed_then_changed(m, x):
    y = m.bn(m.wide(x)).relu() + 1
    view = y.view(-1)
    y.mul_(2)
    view[:30] += 1
    return m.conv(y) + view.view_as(x)


def changed_by_a_mask(m, x):
    y = m.bn(m.wide(x))
    y.masked_fill_(x > 0, 1.0)
    return m.conv(y)


def viewed_first_without_grad(m, x):
    y = m.bn(m.wide(x))
    with torch.no_grad():
        level = y.view(-1).max()
    return y.view(-1) - level


def changed_without_grad(m, x):
    y = m.bn(m.wide(x))
    with torch.no_grad():
        y.tanh_()
    return y.view(-1)


def pooled_to_a_point(m, x):
    y = F.adaptive_avg_pool2d(m.bn(m.wide(x)).relu(), 1)
    return F.pixel_shuffle(y.expand(-1, -1, 2, 2), 2).view(-1)


def in_three_dimensions(m, x):
    y = F.conv_transpose3d(x[:, :, None], m.wide.weight[..., None], m.wide.bias)
    y = F.batch_norm(y, None, None, m.bn.weight, training=True)
    return F.conv3d(F.avg_pool3d(y, (1, 2, 1)), m.wide.weight[:, :1, None], groups=C).view(-1)


def added_into_a_contiguous_tensor(m, x):
    total = x + 1
    total += m.bn(m.wide(x)).tanh()
    return total.view(-1)


@pytest.mark.parametrize(
    "function",
    [
        viewed,
        viewed_then_changed,
        changed_by_a_mask,
        viewed_first_without_grad,
        changed_without_grad,
        pooled_to_a_point,
        added_into_a_contiguous_tensor,
        lambda m, x: m.bn(F.conv_transpose2d(x, m.wide.weight)).view(-1),
        lambda m, x: F.dropout(m.bn(m.wide(x)), 0.5),
        lambda m, x: F.dropout(m.bn(m.wide(x)), 0.0).view(-1),
        lambda m, x: F.dropout(m.bn(m.wide(x)), training=False).mul_(2).view(-1),
        lambda m, x: torch.cat([x, F.dropout(m.bn(m.wide(x)), 0.0)], 2),
        in_three_dimensions,
        lambda m, x: torch.cat([m.bn(m.wide(x)), m.conv(x)], 1),
        lambda m, x: m.bn(m.wide(x)).as_strided((3, 4), (7, 2)),
    ],
)
def test_nothing_can_tell(function, kernels, moved, monkeypatch):
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)
    check(function, kernels)
    assert "torch.channels_last" in str(moved[0])


def test_the_option_keeps_the_format_without_inductor_too(kernels, moved, monkeypatch):
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)
    check(lambda m, x: m.bn(m.wide(x)), kernels, options={"layout_optimization": False})
    assert not moved


def test_a_returned_feature_has_its_whole_gradient(kernels, monkeypatch):
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)

    def function(m, x):
        feature = m.bn(m.wide(x)).relu()
        return feature, m.conv(feature).square().sum() + feature.sum()

    stock, model = twins(Block(function), kernels)
    x = batch(kernels)
    found = [torch.autograd.grad(loss, feature) for feature, loss in (stock(x), Compiled(model)(x))]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("form", ["alone", "traced"])
def test_a_contiguous_network_in_16_bits(form, kernels, moved, any_size, never_stored):
    stock, model = twins(small_resnet(activation=nn.SiLU), kernels, torch.float32)
    compiled = Compiled(model, form)
    assert_as_accurate(stock, compiled, batch(kernels, torch.bfloat16, (8, C, 8, 8)).float())
    assert sum("never stored" in pattern for pattern in compiled.patterns) == 5
    assert str(moved[0]).count("torch.contiguous_format") == 1, "the format changes back more than once"


@pytest.mark.parametrize(
    ("dtype", "inductor", "groups", "width", "gains"),
    [
        (torch.bfloat16, False, 1, 8, True),
        (torch.bfloat16, True, 8, 8, True),
        (torch.bfloat16, True, 2, 8, False),
        (torch.float32, True, 1, 128, True),
        (torch.float64, True, 1, 8, False),
        (torch.float32, False, 1, 128, False),
    ],
)
def test_which_graphs_move(dtype, inductor, groups, width, gains):
    found = []

    def backend(module, _):
        found.append(
            layout_choice.gains_from_channels_last(
                module.graph, inductor, ALL_FUSIONS.hooks("wants_channels_last")
            )
        )
        return module

    conv = nn.Conv2d(width, width, 3, groups=groups, dtype=dtype)
    torch.compile(lambda x: conv(x), backend=backend)(torch.ones(2, width, 4, 4, dtype=dtype))
    assert found == [gains]


def unit(inputs, outputs, kernel=3, conv=nn.Conv2d, **settings):
    norm = nn.BatchNorm3d if "3d" in conv.__name__ else nn.BatchNorm2d
    return [conv(inputs, outputs, kernel, padding=kernel // 2, **settings), norm(outputs), nn.ReLU()]


def chain(length, **settings):
    return [layer for _ in range(length) for layer in unit(C, C, **settings)]


@pytest.mark.parametrize(
    ("layers", "inductor", "tf32", "gains"),
    [
        (lambda: chain(1), False, True, False),  # PyTorch's two copies cost more than cuDNN's
        (lambda: chain(4), False, True, True),
        (lambda: chain(4), False, False, False),
        (lambda: chain(4, kernel=1), False, True, False),
        (lambda: chain(1), True, False, True),  # Inductor would
        (lambda: chain(4, kernel=1), True, True, False),  # Inductor would, and saves nothing
        (lambda: chain(4, groups=2), True, True, False),
        (lambda: [*chain(4), *chain(1, groups=2)], True, True, True),  # Inductor would
        (lambda: chain(1, conv=nn.ConvTranspose3d), True, True, True),
        (lambda: chain(1, conv=nn.ConvTranspose3d), True, False, False),
        (lambda: [*unit(C, 64, conv=nn.Conv3d), *unit(64, 128, 5, nn.ConvTranspose3d)], True, True, False),
        (lambda: chain(4, conv=nn.Conv3d, groups=C), True, True, False),
        (lambda: [*chain(1, conv=nn.Conv3d), nn.AdaptiveAvgPool3d(1)], False, True, True),
        (lambda: [*chain(1, conv=nn.Conv3d), nn.AvgPool3d(4)], False, True, True),
        (lambda: [*chain(1, conv=nn.Conv3d), nn.AvgPool3d(4, 1)], False, True, False),
    ],
)
def test_which_float32_graphs_move_without_a_backward(layers, inductor, tf32, gains, monkeypatch):
    found, model = [], nn.Sequential(*layers())

    def backend(module, _):
        found.append(
            layout_choice.gains_from_channels_last(
                module.graph, inductor, ALL_FUSIONS.hooks("wants_channels_last")
            )
        )
        return module

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    with torch.no_grad():
        torch.compile(model, backend=backend)(torch.ones(2, C, *[4] * (model[0].weight.dim() - 2)))
    assert found == [gains]


@pytest.mark.parametrize(
    ("tail", "consumer"),
    [
        ([], "what Inductor fuses"),
        ([nn.AvgPool3d(2, 1)], "what Inductor fuses"),
        ([nn.AvgPool3d(2)], "average pool"),
    ],
)
def test_a_result_that_changes_format_is_not_stored(tail, consumer, kernels, moved, any_size):
    stock, model = twins(nn.Sequential(*chain(2, conv=nn.ConvTranspose3d), *tail), kernels, torch.float32)
    compiled, x = Compiled(model, "traced"), batch(kernels, torch.float32, (2, C, 4, 4, 4))
    with torch.no_grad():
        actual, expected = compiled(x), stock.double()(x.double())
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-2 if x.is_cuda else 1e-5)  # TF32
    assert actual.is_contiguous() and "channels_last_3d" in str(moved[0])
    assert compiled.patterns == ["conv + bn + relu", f"conv + bn + relu + {consumer}"]


class _Lowered(BaseException):
    """Stops Inductor before it builds any code."""


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("conv", "kernel", "moves"), [(nn.Conv2d, 3, True), (nn.Conv3d, 3, True), (nn.Conv2d, 1, False)]
)
def test_inductor_convolves_in_the_chosen_format(conv, kernel, moves, kernels, any_size, monkeypatch):
    from torch._inductor.kernel import conv as lowering

    def stop(*arguments, **settings):
        raise _Lowered(choose(*arguments, **settings).stride[1])

    choose = lowering.conv_layout
    monkeypatch.setattr(lowering, "conv_layout", stop)
    # A CPU's rule differs from a GPU's. This one goes against the backend, unless it is switched off.
    monkeypatch.setattr(
        "torch._inductor.graph.GraphLowering.decide_layout_opt",
        lambda *_, **__: not moves and torch._inductor.config.layout_optimization,
    )
    model = nn.Sequential(*chain(2, conv=conv, kernel=kernel)).to(kernels).requires_grad_(moves)
    x = batch(kernels, torch.float32, (2, C, *[6] * (model[0].weight.dim() - 2)))
    with pytest.raises(_Lowered) as lowered:
        Compiled(model, "inductor")(x)
    assert (lowered.value.args == (1,)) == moves


def test_a_pinned_weight_has_its_gradient(kernels, moved, any_size, monkeypatch):
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)
    check(lambda m, x: m.conv(m.bn(m.wide(x)).relu()), kernels, "traced")
    assert str(moved[0]).count("target=as_strided") == 2


@pytest.mark.launches_nothing
def test_inductor_keeps_the_norm_of_a_large_concatenation(kernels, any_size, monkeypatch):
    monkeypatch.setattr(left_to_inductor, "MOST_CACHED_BYTES", 0)
    compiled = Compiled(Block(lambda m, x: m.bn(torch.cat([x, x * x]))).to(kernels), "traced")
    with torch.no_grad():
        compiled(batch(kernels, torch.float32))
    assert compiled.patterns == ["not fused"] and "joins the parts" in compiled.reasons


def test_a_dense_block_needs_no_copy_before_its_convolution(kernels, moved, monkeypatch):
    """Inductor would take even an idle one for a reason to apply the statistics itself."""
    monkeypatch.setattr(layout_choice, "gains_from_channels_last", lambda *_: True)
    check(lambda m, x: m.conv(m.bn(torch.cat([F.dropout(m.wide(x), 0.0), m.conv(x)])).relu()), kernels)
    copies = moved[0].find_nodes(op="call_method", target="contiguous")
    assert {node.args[0].args[0].op for node in copies} == {"placeholder"}
