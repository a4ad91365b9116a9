import copy

import torch
from torch import nn

from fusedbn._graph.backend import ALL_FUSIONS
from fusedbn._graph.rewrite import Settings, rewrite
from tests.convert.helpers import randomise, step

C = 8


class Compiled:
    """A model under the backend, with what was reported of it.

    The form "traced" stops short of Inductor's code generation, which is slow on a CPU.
    """

    def __init__(self, model, form="alone", options=None, **arguments):
        self.model, self.form, self.sites = model, form, []
        self.compiler = torch._dynamo.lookup_backend("aot_eager_decomp_partition")
        options = {"inductor": form != "alone", "report": self._note, **(options or {})}
        backend = {"backend": self._trace} if form == "traced" else {"backend": "fusedbn", "options": options}
        self.call = torch.compile(model, **backend, **arguments)

    def _note(self, report):
        self.sites += report.sites

    def _trace(self, module, inputs):
        self.sites += rewrite(module, inputs, Settings(ALL_FUSIONS, inductor=True, traced=True))
        return self.compiler(module, inputs)

    def __call__(self, *inputs):
        return self.call(*inputs)

    def __getattr__(self, name):
        return getattr(self.model, name)

    @property
    def patterns(self):
        return [site.pattern.replace("BatchNorm", "bn") for site in self.sites]

    @property
    def reasons(self):
        return "; ".join(site.reason or "" for site in self.sites)


class Block(nn.Module):
    """Parts for any `function(block, x)`."""

    def __init__(self, function, norm=nn.BatchNorm2d):
        super().__init__()
        self.function = function
        self.conv, self.wide = nn.Conv2d(C, C, 1), nn.Conv2d(C, C, 3, padding=1)
        self.bn, self.other = norm(C), norm(C)
        self.linear, self.flat = nn.Linear(C, C), nn.BatchNorm1d(C)
        self.scale, self.shift = nn.Parameter(torch.randn(C, 1, 1)), nn.Parameter(torch.randn(1, C, 1, 1))

    def forward(self, x):
        return self.function(self, x)


def spy_on(monkeypatch, module, *names):
    """A list that is given a function's name at each of its calls."""
    calls = []

    def watched(name, function):
        return lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs)

    for name in names:
        monkeypatch.setattr(module, name, watched(name, getattr(module, name)))
    return calls


def twins(model, device, dtype=torch.float64):
    stock = randomise(model).to(device, dtype)
    return stock, copy.deepcopy(stock)


def batch(device, dtype=torch.float64, shape=(3, C, 5, 5)):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype)


def widest(device):
    """The widest type in which a convolution keeps channels-last: on a GPU, float64 does not."""
    return torch.float64 if device == "cpu" else torch.float32


def rows(device, size=3):
    return batch(device, widest(device), (size, C, 6, 5)).contiguous(memory_format=torch.channels_last)


def assert_same_step(stock, compiled, x):
    """Outputs with their strides, gradients and buffers, in float64 or float32."""
    bound = {torch.float64: 1e-9, torch.float32: 2e-4}[x.dtype]
    actual, expected = step(compiled, x), step(stock, x)
    torch.testing.assert_close(actual, expected, rtol=bound, atol=bound)
    assert actual["output"].stride() == expected["output"].stride()


def check(function, device, form="alone", training=True, prepare=lambda model: model, **arguments):
    stock, model = twins(Block(function).train(training), device)
    compiled = Compiled(prepare(model), form, **arguments)
    assert_same_step(stock, compiled, batch(device))
    return compiled


def errors_under_autocast(stock, compiled, x, dtype=torch.bfloat16):
    """For each result, the relative errors against float64 of the compiled model and of the stock one."""
    exact = step(copy.deepcopy(stock).double(), x.double())
    found = [step(_Autocast(model, dtype), x) for model in (compiled, stock)]
    assert [(name, value.dtype) for name, value in found[0].items()] == [
        (n, v.dtype) for n, v in found[1].items()
    ]
    assert found[0]["output"].stride() == found[1]["output"].stride()
    return {
        name: [
            ((results[name] - value).double().norm() / value.double().norm().clamp(min=1)).item()
            for results in found
        ]
        for name, value in exact.items()
    }


def assert_as_accurate(stock, compiled, x, dtype=torch.bfloat16):
    errors = errors_under_autocast(stock, compiled, x, dtype)
    floor = torch.finfo(dtype).eps
    worse = {name: pair for name, pair in errors.items() if not pair[0] <= 2 * pair[1] + floor}
    assert not worse, worse


class _Autocast:
    """Backward stays outside, as PyTorch advises."""

    def __init__(self, model, dtype):
        self.model, self.dtype = model, dtype

    def __call__(self, x):
        with torch.autocast(x.device.type, self.dtype):
            return self.model(x)

    def __getattr__(self, name):
        return getattr(self.model, name)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride, activation):
        super().__init__()

        def unit(*sizes, **settings):
            return [nn.Conv2d(*sizes, bias=False, **settings), nn.BatchNorm2d(sizes[1])]

        narrow = [
            *unit(inputs, width, 1),
            activation(True),
            *unit(width, width, 3, stride, 1),
            activation(True),
        ]
        self.activation = activation(True)
        self.body = nn.Sequential(*narrow, *unit(width, 4 * width, 1))
        self.shortcut = nn.Sequential(*unit(inputs, 4 * width, 1, stride) if inputs != 4 * width else [])

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return self.activation(y)


def small_resnet(inputs=C, width=C, activation=nn.ReLU):
    """Eight BatchNorm layers. To compare 16-bit gradients, take SiLU: rounding flips a ReLU's gates."""
    stem = nn.Conv2d(inputs, 2 * width, 3, padding=1), nn.BatchNorm2d(2 * width), activation(True)
    blocks = Bottleneck(2 * width, width, 2, activation), Bottleneck(4 * width, width, 1, activation)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))
