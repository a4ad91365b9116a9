"""A file that is written with `--cuda-graph` gives the problem's results, whether it replays or not."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedbn import fused
from fusedbn._replay import calls
from fusedbn._replay.calls import replays_of
from fusedbn._replay.undo import Undo
from tests.backends import KERNEL_DEVICE
from tests.source import simulated_graphs
from tests.source.support import Written

pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("error::RuntimeWarning")]
SHAPE = (3, 4, 6, 6)
CONSTRUCTOR = """
self.second, self.slope, self.shifts = nn.BatchNorm2d(4), 0.5, [1.0]
self.register_buffer("mask", torch.ones(6))
"""
FORWARD = """
y = self.bn(self.conv(x)).relu()
return (self.second(y * self.mask) + x).tanh() * self.slope + self.shifts[0]
"""


@pytest.fixture(autouse=True)
def graphs(monkeypatch, kernels, without_tf32):
    simulated_graphs.use_without_a_gpu(monkeypatch)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return Written(tmp_path_factory.mktemp("replayed"), FORWARD, CONSTRUCTOR, cuda_graph=True)


@pytest.fixture
def pair(written):
    """Ours has recorded its graphs."""
    models = written.pair(device=KERNEL_DEVICE)
    assert replays_in(models, step, step) == 1
    return models


def drawn(model, shape=SHAPE):
    return torch.randn(shape).to(model.conv.weight).requires_grad_()


def gradients(model, output, *inputs, **options):
    leaves = [*inputs, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output), **options)


def step(model, shape=SHAPE):
    output = model(x := drawn(model, shape))
    return output, gradients(model, output, x)


def replays_in(pair, *programs):
    """Runs them on both models, and compares their results at the end, and the buffers."""
    found, before = [], replays_of(pair[1])
    for model in pair:
        torch.manual_seed(before)
        found.append([[program(model) for program in programs], list(model.buffers())])
    torch.testing.assert_close(found[1], found[0], rtol=2e-4, atol=2e-4, check_dtype=False)
    return replays_of(pair[1]) - before


def test_training_replays_and_no_result_is_overwritten(pair):
    def train(model):
        output = model(drawn(model))
        output.backward(torch.randn(SHAPE).to(output))
        torch.optim.SGD(model.parameters(), 0.01).step()
        grads = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        return output, grads

    assert replays_in(pair, *[train] * 4) == 4


def test_each_mode_keeps_its_graphs(pair):
    def infer(model):
        with torch.inference_mode():
            output = model.eval()(drawn(model).detach())
        model.train()
        return output

    assert replays_in(pair, infer, infer, step, infer, step) == 4


def test_a_loop_that_holds_its_last_result_always_replays(pair):
    for _ in range(4):
        _ = pair[1](drawn(pair[1]))
    assert replays_of(pair[1]) == 5


def test_a_third_forward_before_any_backward_runs_the_ordinary_way(pair):
    def program(model):
        inputs = [drawn(model) for _ in range(3)]
        outputs = [model(x) for x in inputs]
        return outputs, [gradients(model, output, x) for output, x in zip(outputs, inputs, strict=True)]

    assert replays_in(pair, program, program) == 4


def test_a_retained_graph_keeps_its_memory(pair):
    def program(model):
        output = model(x := drawn(model))
        first = gradients(model, output, x, retain_graph=True)
        return first, step(model), step(model), gradients(model, output, x)

    assert replays_in(pair, program) == 3


@pytest.mark.parametrize("power", [1, 2])
def test_a_second_derivative(pair, power):
    def program(model):
        (dx,) = torch.autograd.grad(model(x := drawn(model)).pow(power).sum(), x, create_graph=True)
        return step(model), gradients(model, dx, x, materialize_grads=True)

    assert replays_in(pair, program) == 2


def test_a_parameters_hook_runs_once(pair):
    for model in pair:
        model.bn.weight.register_hook(lambda grad: 2 * grad)
    assert replays_in(pair, step) == 1


def test_a_change_before_backward_raises_only_where_pytorch_does(pair):
    def program(model, changed="conv.bias"):
        output = model(x := drawn(model))
        with torch.no_grad():
            model.get_parameter(changed).add_(1)
        return gradients(model, output.add_(1), x)

    for model in pair:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.manual_seed(0)
            program(model, "conv.weight")
    assert replays_in(pair, program, step) == 2


CHANGES = {
    "a parameter": lambda model: setattr(model.bn, "weight", nn.Parameter(model.bn.weight.detach() + 1)),
    "a parameter's memory": lambda model: setattr(model.bn.bias, "data", model.bn.bias.detach() + 1),
    "a parameter's strides": lambda model: setattr(model.conv.weight, "data", model.conv.weight.data.mT),
    "a parameter's address": lambda model: model.bn.bias.untyped_storage().resize_(256),
    "a buffer": lambda model: setattr(model, "mask", model.mask * 2),
    "a frozen parameter": lambda model: model.conv.requires_grad_(False),
    "a layer": lambda model: setattr(model, "second", copy.deepcopy(model.bn)),
    "one layer's mode": lambda model: model.bn.eval(),
    "eps": lambda model: setattr(model.bn, "eps", 0.5),
    "a layer's new attribute": lambda model: setattr(model.bn, "note", "frozen later"),
    "the momentum": lambda model: setattr(model.bn, "momentum", None),
    "a number": lambda model: setattr(model, "slope", 3.0),
    "a list's item": lambda model: model.shifts.__setitem__(0, 2.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_recorded_anew(pair, name):
    for model in pair:
        CHANGES[name](model)
    if name == "a list's item":  # The file holds its value.
        with pytest.raises(RuntimeError, match="was written for shifts"):
            step(pair[1])
    else:
        assert [replays_in(pair, step), replays_in(pair, step, step)] == [0, 2]


@pytest.mark.parametrize(
    ("first", "starts"),
    [
        ("self.calls += 1", True),
        ("self.frozen.data.mul_(2)", False),
        ("self.frozen.mul_(2)", True),
        ("self.bn.weight.detach().mul_(2)", False),
        ("self.bn.weight.data.mul_(2)", False),
        pytest.param("x = F.dropout(x)", True, marks=pytest.mark.gpu),
    ],
)
def test_a_replay_that_starts_before_a_change_is_seen_leaves_no_trace(first, starts, tmp_path, monkeypatch):
    constructor = (
        "self.register_buffer('calls', torch.zeros(())); self.frozen = nn.Parameter(torch.ones(1), False)"
    )
    written = Written(
        tmp_path, f"{first}\nreturn self.bn(self.conv(x)) * self.frozen", constructor, cuda_graph=True
    )
    reference, ours = written.pair(device=KERNEL_DEVICE)
    pair, undone, run = (reference.float(), ours), [], Undo.run
    monkeypatch.setattr(Undo, "run", lambda undo: undone.append(run(undo)))

    def change(model):
        model.bn.eps = 0.5

    assert replays_in(pair, step, step, step, change, step) == 2
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())
    assert len(undone) == starts


def test_new_values_in_the_same_memory_need_no_new_graph(pair):
    for model in pair:
        model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert replays_in(pair, step) == 1


def test_what_the_file_refuses_it_refuses_with_a_graph_too(pair, monkeypatch):
    with pair[1].bn.register_forward_hook(print), pytest.raises(RuntimeError, match="given a hook"):
        step(pair[1])
    with nn.modules.module.register_module_forward_hook(print), pytest.raises(RuntimeError, match="global"):
        step(pair[1])
    monkeypatch.setattr(nn.BatchNorm2d, "forward", torch.neg)
    with pytest.raises(RuntimeError, match="a method of its class"):
        step(pair[1])


def test_other_sizes_run_the_ordinary_way_until_one_repeats(pair):
    sizes = [lambda model, batch=batch: step(model, (batch, 4, 6, 6)) for batch in range(4, 8)]
    assert replays_in(pair, *sizes, step) == 1
    assert [replays_in(pair, size, size) for size in sizes] == [1, 1, 1, 0]


def in_a_checkpoint(model):
    output = checkpoint(model, x := drawn(model), use_reentrant=False, early_stop=False)
    return output, gradients(model, output, x)


def with_a_keyword(model):
    return model(x=drawn(model))


def with_gaps(model):
    return model(drawn(model, (3, 4, 12, 6))[:, :, ::2])


def with_a_tangent(model):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(drawn(model), drawn(model))
        return tuple(torch.autograd.forward_ad.unpack_dual(model(dual)))


@pytest.mark.parametrize("program", [in_a_checkpoint, with_a_keyword, with_gaps, with_a_tangent])
def test_these_never_replay(pair, program):
    assert replays_in(pair, program, program, program) == 0


def test_autocast_and_the_precision_of_products_are_followed(pair, monkeypatch):
    ours = pair[1]
    with torch.autocast(KERNEL_DEVICE, torch.bfloat16):
        step(ours), step(ours), step(ours)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    step(ours)
    assert replays_of(ours) == 1


def test_copying_more_than_it_saves_is_left_alone(written, monkeypatch):
    monkeypatch.setattr(calls, "_COPIED_BYTES_FOR_A_LAYER", 1000)
    assert replays_in(written.pair(device=KERNEL_DEVICE), step, step, step) == 0


def test_a_copy_records_its_own_graphs(pair):
    copies = copy.deepcopy(pair)
    assert replays_in(copies, step, step, step) == 2 and replays_in(pair, step) == 1
    torch.save(vars(pair[1])[calls.GRAPHS], io.BytesIO())


def test_deleting_the_model_frees_its_graphs(tmp_path):
    ours = Written(tmp_path, "return self.bn(x)", cuda_graph=True).pair(device=KERNEL_DEVICE)[1]
    for _ in range(3):
        ours(drawn(ours))
    graphs = weakref.ref(vars(ours)[calls.GRAPHS])
    del ours
    assert graphs() is None


def test_several_outputs_and_a_setting(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

        def forward(self, x, factor):
            y = fused.batch_norm(x, self.bn, product=self.conv) * factor
            return y, y.argmax(1), y.sum()

    def program(factor):
        def run(model):
            outputs = model(x := drawn(model), factor)
            return outputs, gradients(model, outputs[0], x)

        return run

    ours = type("ModelNew", (Model,), {"forward": fused.cuda_graph(Model.forward)})().to(KERNEL_DEVICE)
    reference = Model().to(KERNEL_DEVICE, torch.float64)
    reference.load_state_dict(ours.state_dict())
    assert replays_in((reference, ours), program(2), program(2), program(3), program(2)) == 2


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("return self.bn(x.mul_(2))", "changes an input in place"),
        ("return self.bn(x), x", "shares its memory"),
        ("return self.bn(x).sin() * torch.rand(())", "random numbers on the CPU"),
        pytest.param("return self.bn(x) + x.mean().cpu().exp()", "cannot be replayed", marks=pytest.mark.gpu),
        pytest.param(
            "return self.bn(x) * torch.ones(6).to(x.device)", "cannot be replayed", marks=pytest.mark.gpu
        ),
    ],
)
def test_a_forward_that_cannot_be_recorded_says_so_once(forward, cause, tmp_path):
    def program(model):
        x = drawn(model).detach()
        return model(x), x

    pair = Written(tmp_path, forward, cuda_graph=True).pair(device=KERNEL_DEVICE)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert replays_in(pair, *[program] * 4) == 0
    assert len(caught) == 1


def test_a_forward_that_overwrites_what_its_backward_needs_raises_there(tmp_path):
    pair = Written(tmp_path, "return self.bn(x).exp().add_(1)", cuda_graph=True).pair(device=KERNEL_DEVICE)
    assert replays_in(pair, *[lambda model: model(drawn(model))] * 2) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(pair[1])


@pytest.mark.gpu
def test_dropout_draws_a_new_mask_in_each_replay(tmp_path):
    written = Written(
        tmp_path, "return self.drop(self.bn(self.conv(x)))", "self.drop = nn.Dropout()", cuda_graph=True
    )
    reference, ours = written.pair(device="cuda")
    assert replays_in((reference.float(), ours), *[step] * 4) == 3


@pytest.mark.gpu
def test_another_stream_and_a_graph_of_the_users(pair):
    side, x = torch.cuda.Stream(), drawn(pair[1]).detach()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        assert replays_in(pair, step, step, step) == 2
    torch.cuda.synchronize()
    with torch.no_grad():
        pair[1](x), pair[1](x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = pair[1](x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(output, pair[0](x.double()).float(), rtol=2e-4, atol=2e-4)
