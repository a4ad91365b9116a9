"""Without Inductor, later calls replay the operators of the first."""

import concurrent.futures
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fusedbn._graph import call
from fusedbn._ops import replay
from tests.convert.helpers import step
from tests.graph.support import Block, Compiled, assert_same_step, batch, rows, small_resnet, twins, widest
from tests.graph.test_endings import FUSED

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.may_use_aten,
    pytest.mark.usefixtures("kernels", "without_tf32"),
]


class Counted:
    """A replayed function, and how often its Python ran."""

    def __init__(self, function):
        assert replay.can_replay()
        self.function, self.runs = function, 0
        self.replayed = replay.Replayed(self._run)

    def _run(self, *inputs):
        self.runs += 1
        return (self.function(*inputs),)

    def __call__(self, *inputs):
        return self.replayed.call(*inputs)[0]


@pytest.fixture
def sites_in_python(monkeypatch):
    """Gets an entry whenever Python runs a site."""
    found, running = [], call.Running
    monkeypatch.setattr(call, "Running", lambda *buffers: found.append(None) or running(*buffers))
    return found


def test_a_replay_computes_anew():
    def function(x, y):
        first, second = torch.cat([x * 2, y[:, 1:]], 1).chunk(2)
        return F.dropout((first + second).relu_(), 0.5).to(torch.float64)

    counted = Counted(function)
    for seed in range(3):
        inputs, found = [torch.randn(4, 5, requires_grad=True) for _ in range(2)], []
        for form in (counted, function):
            torch.manual_seed(seed)
            output = form(*inputs)
            found.append([output, *torch.autograd.grad(output, inputs, torch.randn_like(output))])
        torch.testing.assert_close(*found, rtol=0, atol=0)
    assert counted.runs == 1


CHANGES = {
    "size": lambda f, x: f(x[:1], x.clone()),
    "strides": lambda f, x: f(x.t(), x.clone()),
    "type": lambda f, x: f(x.double(), x.clone()),
    "device": lambda f, x: f(x.to("meta"), x.clone()),
    "gradient": lambda f, x: f(x.requires_grad_(), x.detach()),
    "grad mode": lambda f, x: torch.no_grad()(f)(x, x.clone()),
    "inference mode": lambda f, x: torch.inference_mode()(f)(x, x.clone()),
    "autocast": lambda f, x: torch.autocast("cpu")(f)(x, x.clone()),
    "vmap": lambda f, x: torch.vmap(f)(x[None], x[None]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_conditions_run_the_python(change):
    counted = Counted(lambda x, y: x + 1)
    for _ in range(2):
        counted(torch.randn(2, 2), torch.randn(2, 2))
    assert counted.runs == 1
    CHANGES[change](counted, torch.randn(2, 2))
    assert counted.runs == 2


def test_forward_derivatives_run_the_python():
    counted, x = Counted(lambda x: x * 3), torch.ones(2)
    counted(x)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(counted(forward_ad.make_dual(x, x))).tangent.tolist() == [3, 3]
    assert counted.runs == 2


def test_inputs_that_were_one_tensor_may_be_two():
    counted, x = Counted(lambda x, y: x - y), torch.ones(2)
    assert counted(x, x).tolist() == [0, 0]
    assert counted(x, 3 * x).tolist() == [-2, -2]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


OUTSIDE = torch.ones(3)
MORE_THAN_CALLS = {
    "a value": lambda x: x * x[0].item(),
    "a branch": lambda x: x * 2 if torch.equal(x, OUTSIDE) else x * 3,
    "a tensor from outside": lambda x: x * OUTSIDE,
    "a tensor from a list": lambda x: x * torch.tensor([1.0, 2.0, 3.0]),
    "a new leaf": lambda x: x * x.new_ones(3, requires_grad=True),
    "a backward of its own": Reversed.apply,
    "a block without gradients": lambda x: x * torch.no_grad()(torch.sin)(x),
    "a block under autocast": lambda x: torch.autocast("cpu")(torch.matmul)(x[None], x[:, None]),
}


@pytest.mark.parametrize("name", MORE_THAN_CALLS)
def test_what_is_more_than_calls_is_never_replayed(name):
    counted = Counted(MORE_THAN_CALLS[name])
    for _ in range(3):
        counted(torch.randn(3, requires_grad=True))
    assert counted.runs == 3


def test_only_so_many_sizes_are_recorded():
    counted = Counted(lambda x: x / x.size(0))
    for size in [*range(1, replay.MOST_RECORDINGS + 2)] * 2:
        assert counted(torch.full((size,), float(size))).tolist() == [1] * size
    assert counted.runs == replay.MOST_RECORDINGS + 2


def test_errors_keep_their_kind_and_end_a_recording():
    counted, x = Counted(lambda x, i: x.index_select(0, i)), torch.ones(2)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range"):
            counted(x, torch.tensor([5]))
        assert counted(x, torch.tensor([1])).tolist() == [1]
    assert counted.runs == 2


def test_no_tensor_is_kept_and_each_is_freed_after_its_last_use():
    counted, alive = Counted(lambda x: x.sin().cos().tan().sinh()), []

    def pack(saved):
        alive.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(saved.untyped_storage()))

    for _ in range(2):
        storages = []
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
            counted(torch.randn(3, requires_grad=True))
        assert [storage() for storage in storages] == [None] * 4
    assert counted.runs == 1 and max(alive[4:]) <= max(alive[:4])


def test_threads_share_a_recording():
    counted = Counted(lambda x: torch.cat([x + 1, x * 2]))
    counted(torch.zeros(1))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: counted(torch.full((1,), float(n))).tolist(), range(400)))
    assert found == [[n + 1, 2 * n] for n in range(400)] and counted.runs == 1


@pytest.mark.parametrize("name", sorted(FUSED.keys() - {"drop-path", "stochastic depth"}))
@torch.no_grad()
def test_endings_without_gradients(name, kernels, sites_in_python):
    stock, model = twins(Block(FUSED[name][0]), kernels, widest(kernels))
    compiled = Compiled(model, fullgraph=True)
    for seed in range(2):
        sites_in_python.clear()
        x, found = rows(kernels), []
        for form in (compiled, stock):
            torch.manual_seed(seed)
            found.append([form(x), *form.buffers()])
        torch.testing.assert_close(*found, rtol=2e-4, atol=2e-4)
    assert not sites_in_python


def test_a_training_step_leaves_only_the_endings_to_python(kernels, sites_in_python):
    def function(m, x):
        return F.max_pool2d(m.bn(m.wide(m.other(m.conv(x)).relu())).relu(), 2)

    stock, model = twins(Block(function), kernels, widest(kernels))
    compiled = Compiled(model)
    assert_same_step(stock, compiled, rows(kernels))
    sites_in_python.clear()
    step(compiled, rows(kernels))
    assert len(sites_in_python) == 1 and len(compiled.sites) == 2


def layer():
    return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()


def test_changing_sizes_and_weights(kernels, sites_in_python):
    stock, model = twins(nn.Sequential(*layer(), *layer()), kernels)
    compiled = Compiled(model, dynamic=True)
    for size in (3, 5, 3, 5):
        sites_in_python.clear()
        assert_same_step(stock, compiled, batch(kernels, shape=(size, 8, 4, 4)))
        for form in (stock, model):
            form[0].weight = nn.Parameter(form[0].weight.detach().flip(0))
    assert not sites_in_python


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_compiled_model(reentrant, kernels):
    """Its hooks stop the recomputation by an exception, which must pass through the replay."""
    stock, model = twins(nn.Sequential(*layer(), *layer()), kernels)
    found = []
    for form in (Compiled(model), stock):
        x = torch.linspace(-1, 2, 256).sin().view(2, 8, 4, 4).to(kernels, torch.float64).requires_grad_()
        for _ in range(2):
            checkpoint(form, x, use_reentrant=reentrant).square().sum().backward()
        found.append([x.grad, *(parameter.grad for parameter in form.parameters())])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_buckets_of_ddp(dynamic, kernels, process_group, sites_in_python, monkeypatch):
    """DDP first runs each bucket's graph on stand-ins."""
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 64)
    block = Block(lambda m, x: m.other(m.wide(m.bn(m.conv(x)).relu())).relu())
    stock, model = twins(block, kernels)
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)
    compiled = Compiled(parallel, dynamic=dynamic)
    compiled.model = model
    for _ in range(2):
        sites_in_python.clear()
        assert_same_step(stock, compiled, batch(kernels))
    assert compiled.patterns == ["bn + relu"] * 2 and not sites_in_python


def test_a_replayed_step_under_autocast_repeats_the_first(kernels, never_stored, sites_in_python):
    model = small_resnet(3).to(kernels, memory_format=torch.channels_last)
    compiled, state = Compiled(model), copy.deepcopy(model.state_dict())
    x, found, counts = torch.randn(4, 3, 16, 16, device=kernels), [], []
    x = x.contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        model.load_state_dict(state)
        sites_in_python.clear()
        with torch.autocast(kernels, torch.bfloat16):
            found.append(step(compiled, x))
        counts.append(len(sites_in_python))
    torch.testing.assert_close(found[2], found[0], rtol=1e-2, atol=1e-2)  # cuDNN's sums have no fixed order
    assert counts[2] < len(compiled.sites) / 2
