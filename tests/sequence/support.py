"""A 1-D convolution between two norms, for `tests.mobile.support` to run, and hard inputs for it."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from fusedbn._fusions.deferred import defer, input_of
from fusedbn._fusions.depthwise import convolved_alone
from fusedbn._fusions.producers import convolved, convolved_after
from fusedbn._fusions.product import Geometry
from fusedbn._norm import normalize
from tests.fusions.test_kernels import BOUNDS, Run, stock
from tests.mobile.support import norm_of

TYPES = [torch.float32, torch.bfloat16, torch.float16]


class Chain(NamedTuple):
    """`before` and `after` are the activations of the norms, or False for no norm."""

    shape: tuple = (3, 33, 45)  # The errors of fewer channels are too unsteady to compare.
    window: int = 11
    stride: int = 1
    padding: object = None
    before: object = "silu"
    after: object = "silu"
    bias: bool = False
    training: bool = True
    prepare: object = None  # changes the input and the weight
    outputs: int | None = None  # of a 1x1 convolution, in place of the depthwise one

    @property
    def operator(self):
        return "_planar1x1" if self.outputs else "_depthwise1d"

    def __call__(self, run):
        inputs, window = (self.shape[1], 1) if self.outputs else (1, self.window)
        channels, padding = (
            self.outputs or self.shape[1],
            window // 2 if self.padding is None else self.padding,
        )
        y, weight = run.leaf(self.shape, shift=1.0), run.leaf((channels, inputs, window))
        weight.data.div_(4)
        if self.prepare:
            self.prepare(y.data, weight.data)
        bias = run.leaf((channels,)) if self.bias else None
        geometry = Geometry(self.stride, padding, 1, self.shape[1] // inputs)
        if self.before is not False:
            layer = norm_of(run, y, self.before, self.training)
            y = stock(*layer) if run.is_stock else defer(*layer, "convolution")
        if run.is_stock:
            y = F.conv1d(y, weight, bias, *geometry)
            return [y if self.after is False else stock(*norm_of(run, y, self.after, self.training))]
        if self.after is False:
            return [convolved_alone(y, weight, bias, geometry)]
        layer = (
            *norm_of(run, input_of(y), self.after, self.training, channels=channels, pre_bias=bias),
            weight,
            geometry,
        )
        return [normalize(*(convolved(*layer) if self.before is False else convolved_after(y, *layer)))]


class _Copies(Run):
    """Its first tensor holds many copies of the batch."""

    is_stock, copies = False, 1

    def draw(self, *arguments, **settings):
        value = super().draw(*arguments, **settings)
        return value if self.drawn else value.repeat(self.copies, 1, 1)


def assert_copies_get_the_same(chain, device, copies):
    """Copies of a batch have its statistics, so the last copy must get what the batch alone gets."""
    found, batch = [], chain.shape[0]
    for count in (1, copies):
        run = _Copies(device, torch.bfloat16, False)
        run.copies = count
        (y,) = chain(run)
        dx, dweight = torch.autograd.grad(y, run.leaves[:2], y.detach())
        found.append([y[-batch:].detach().float(), dx[-batch:].float(), dweight.float() / count])
    for small, large in zip(*found, strict=True):
        assert (small - large).norm() <= BOUNDS[torch.bfloat16] * small.norm()


def far_from_zero(x, _):
    x.copy_((x + 10_000).float())


def constant_channels(x, weight):
    x[:, ::2], weight[1::4] = 3.0, 0.0
