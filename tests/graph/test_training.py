"""Whole training loops on a GPU, through Inductor."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from tests.backends import launches
from tests.graph.support import C, Compiled, assert_as_accurate, assert_same_step, batch, small_resnet, twins

pytestmark = [pytest.mark.gpu, pytest.mark.kernel, pytest.mark.usefixtures("any_size", "never_stored")]
SHAPE = (16, C, 16, 16)


def train(model, call, batches, dtype=None, scaler=None, lr=0.05):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    scaler, losses = scaler or torch.amp.GradScaler(enabled=False), []
    for x, labels in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(call(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach().clone())
    return torch.stack(losses)


def random_batches(dtype, count=4):
    return [(batch("cuda", dtype, SHAPE), torch.randint(10, SHAPE[:1], device="cuda")) for _ in range(count)]


def assert_trains_alike(stock, model, call):
    batches = random_batches(torch.float64)
    torch.testing.assert_close(train(model, call, batches), train(stock, stock, batches))
    state = [
        value.full_tensor() if hasattr(value, "full_tensor") else value
        for value in model.state_dict().values()
    ]
    torch.testing.assert_close(state, list(stock.state_dict().values()))


@pytest.mark.parametrize("form", ["alone", "inductor"])
def test_autocast_with_a_scaler_that_overflows(form, kernels):
    stock, model = twins(small_resnet(activation=nn.SiLU), kernels, torch.float32)
    compiled = Compiled(model, form)
    assert_as_accurate(stock, compiled, batch(kernels, torch.float16, SHAPE).float(), torch.float16)
    assert sum("never stored" in pattern for pattern in compiled.patterns) == 5
    batches, scaler = random_batches(torch.float32, 1) * 40, torch.amp.GradScaler(init_scale=2.0**30)
    losses = train(model, compiled, batches, torch.float16, scaler)
    assert scaler.get_scale() < 2.0**30 and losses[-1] < 0.8 * losses[0]
    assert all(value.isfinite().all() for value in model.state_dict().values())


def test_reduce_overhead(kernels):
    stock, model = twins(small_resnet(), kernels)
    compiled = torch.compile(model, backend="fusedbn", mode="reduce-overhead")
    assert_trains_alike(stock, model, compiled)
    before = launches()
    assert_trains_alike(stock, model, compiled)
    assert launches() == before, "the step is not replayed from a CUDA graph"


def test_checkpointing_and_dynamic_shapes(kernels):
    stock, model = twins(small_resnet()[3], kernels)
    compiled = Compiled(lambda x: checkpoint(model, x, use_reentrant=False), "inductor", dynamic=True)
    compiled.model = model
    for shape in [(3, 2 * C, 6, 6), (5, 2 * C, 10, 10)]:
        assert_same_step(stock, compiled, batch(kernels, shape=shape))
    assert "conv + bn + add + relu" in compiled.patterns


def test_ddp(kernels, process_group):
    stock, model = twins(small_resnet(width=64), kernels)
    compiled = Compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), "inductor")
    assert_trains_alike(stock, model, compiled)
    # Under DDP, Dynamo starts no graph in PyTorch's own Sequential, so the stem is in none.
    assert [site.fused for site in compiled.sites] == [True] * 7


def test_fsdp2(kernels, process_group):
    stock, model = twins(small_resnet(), kernels)
    sites = []
    for block in model[3:5]:
        block.compile(backend="fusedbn", options={"report": lambda report: sites.extend(report.sites)})
        fully_shard(block)
    assert_trains_alike(stock, fully_shard(model), model)
    assert sum(site.fused for site in sites) == 7


class SqueezeExcite(nn.Sequential):
    def __init__(self, channels):
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, channels, 1), nn.Sigmoid())

    def forward(self, x):
        return x * super().forward(x)


def digits_network():
    """Bottlenecks, behind a stem with max-pooling and a layer with squeeze-excite."""
    parts = small_resnet(1, 16)
    excited = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), SqueezeExcite(32)
    return nn.Sequential(*parts[:3], nn.MaxPool2d(2, 1, 1), *excited, *parts[3:])


def test_digits_in_bfloat16(kernels, record_property):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=kernels)[:, None] / 16
    labels = torch.tensor(digits.target, device=kernels)

    def accuracy(model, call, order):
        batches = [(images[rows], labels[rows]) for rows in order]
        train(model, call, batches[:200], torch.bfloat16)
        train(model, call, batches[200:], torch.bfloat16, lr=0.005)  # so that the last step's noise is small
        with torch.no_grad():
            return (model.eval()(images[1500:]).argmax(1) == labels[1500:]).double().mean().item()

    found, patterns = [], []
    for seed in range(3):
        torch.manual_seed(seed)
        stock, order = digits_network().to(kernels), torch.randint(1500, (300, 64), device=kernels)
        compiled = Compiled(copy.deepcopy(stock))
        found.append([accuracy(compiled.model, compiled, order), accuracy(stock, stock, order)])
        patterns += compiled.patterns
    ours, expected = torch.tensor(found).mean(0)
    record_property("accuracies", found)
    parts = {part for pattern in patterns for part in pattern.split(" + ")}
    assert parts >= {"conv (never stored)", "max-pool", "mean", "gate", "two gradients"}
    assert expected > 0.9 and ours > expected - 0.02, found
