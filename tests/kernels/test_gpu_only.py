"""What only a GPU has: huge tensors, streams, graphs, and a host that runs ahead."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedbn
from tests.backends import forced_plan
from tests.oracle import Step, assert_near, in_layout

pytestmark = [pytest.mark.kernel, pytest.mark.gpu]


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((256, 128, 294, 294), torch.float32), ((70, 32, 100, 100, 100), torch.float16)],
    ids=str,
)
def test_more_than_2_to_the_31_elements(kernels, shape, dtype, layout):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 5.2 * dtype.itemsize * torch.Size(shape).numel():
        pytest.skip("needs more free GPU memory")
    step = Step.random(kernels, (2, shape[1]), dtype, activation="silu")
    template = in_layout(torch.empty(shape, dtype=dtype, device="meta"), layout)
    step.x, step.dy = (torch.empty_like(template, device=kernels).normal_(mean) for mean in (2, 0))
    actual = step.actual()
    for channel in (0, shape[1] - 1):  # the oracle has room for one at a time
        one = slice(channel, channel + 1)
        vectors = (step.weight[one], step.bias[one], step.mean[one], step.spread[one])
        alone = Step(step.x[:, one], step.dy[:, one].clone(), None, *vectors, activation="silu")
        for name, expected in alone.expected(avoid_kinks=False).items():
            got = actual[name][:, one] if expected.dim() > 1 else actual[name][one]
            assert_near(
                got,
                expected,
                name,
                16 if got.element_size() > 2 else 1.5,
                scale=1e4 * (name in ("dweight", "dbias")),
            )
    del step, actual, alone, got
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((32, 64, 56, 56), torch.float32, "nchw"),
        ((64, 256, 28, 28), torch.bfloat16, "nhwc"),
        ((128, 64, 56, 56), torch.float16, "nhwc"),
        ((8, 4, 255, 255), torch.float32, "nchw"),
        ((64, 512, 7, 7), torch.bfloat16, "nchw"),
        ((8, 3, 225, 225), torch.float32, "nhwc"),
        ((4096, 1000), torch.float64, "nhwc"),
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [True, False])
def test_sizes_that_fill_the_gpu(kernels, shape, dtype, layout, training):
    Step.random(kernels, shape, dtype, layout, residual=True, activation="relu", training=training).check()


@pytest.mark.parametrize(
    ("layout", "plan"),
    [("nhwc", {}), ("nchw", {"schedule": "cluster", "team": 4}), ("nhwc", {"schedule": "split"})],
    ids=str,
)
def test_1000_repeats_on_two_streams_are_bit_identical(kernels, layout, plan):
    steps = [
        Step.random(kernels, (32, 64, 28, 28), layout=layout, residual=True, activation="relu")
        for _ in range(2)
    ]

    def repeat(step, first):
        with torch.cuda.stream(torch.cuda.Stream()):
            differences = torch.zeros((), dtype=torch.long, device=kernels)
            for _ in range(1000):
                differences += (torch.cat([t.flatten() for t in step.actual().values()]) != first).sum()
            return differences.item()

    with forced_plan(**plan), ThreadPoolExecutor(2) as threads:
        firsts = [torch.cat([t.flatten() for t in step.check().values()]) for step in steps]
        torch.cuda.synchronize()
        assert list(threads.map(repeat, steps, firsts)) == [0, 0]


LAYERS = {
    "cumulative": lambda: fusedbn.BatchNorm2d(64, momentum=None),
    "scheduled": lambda: fusedbn.BatchRenorm2d(64, schedule=(1, 6, 4)),
}


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("kind", LAYERS)
def test_cuda_graph_without_host_synchronisation(kernels, kind, layout):
    layer = LAYERS[kind]().cuda()
    twin = copy.deepcopy(layer)
    x, dy = (in_layout(torch.randn(32, 64, 28, 28, device=kernels), layout) for _ in range(2))

    def step(module):
        leaf = x.detach().requires_grad_()
        y = module(leaf, leaf, "relu")
        return [y.detach(), *torch.autograd.grad(y, [leaf, *module.parameters()], dy), *module.buffers()]

    step(copy.deepcopy(layer))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer)
    for _ in range(5):
        x.normal_(3, 4)
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = step(twin)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(map(torch.equal, results, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device_than_the_current_one(kernels):
    with torch.cuda.device(0):
        Step.random("cuda:1", (32, 64, 28, 28), layout="nhwc").check()
