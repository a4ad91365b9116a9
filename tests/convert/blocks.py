"""Small blocks with the patterns of the popular model libraries. All map (N, 4, H, W) to the same shape."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

C = 4


def conv():
    return nn.Conv2d(C, C, 3, padding=1, bias=False)


def norm():
    return nn.BatchNorm2d(C)


class Residual(nn.Module):
    """One in-place ReLU for two sites, `+=`, and a shortcut that is computed after the last BatchNorm."""

    def __init__(self, project=False):
        super().__init__()
        self.conv1, self.bn1, self.conv2, self.bn2 = conv(), norm(), conv(), norm()
        self.relu = nn.ReLU(inplace=True)
        self.project = nn.Sequential(conv(), norm()) if project else None

    def forward(self, x):
        skip = x
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.conv2(y)
        y = self.bn2(y)
        if self.project is not None:
            skip = self.project(x)
        y += skip
        y = self.relu(y)
        return y


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.empty_like(x[:, :1, :1, :1]).bernoulli_(0.5) if self.training else x


class Excite(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


class Gated(nn.Module):
    """Something optional between the BatchNorm and the add."""

    def __init__(self, gate):
        super().__init__()
        self.conv, self.bn, self.gate, self.act = conv(), norm(), gate, nn.SiLU(inplace=True)

    def forward(self, x):
        y = self.bn(self.conv(x))
        if self.gate:
            y = self.gate(y)
        return self.act(x + y)


class NormAct(nn.BatchNorm2d):
    """A BatchNorm with children, which calls the functional form itself."""

    def __init__(self, act):
        super().__init__(C)
        self.drop, self.act = nn.Identity(), act

    def forward(self, x):
        torch._assert(x.ndim == 4, "expected 4 dimensions")
        if self.training:
            self.num_batches_tracked.add_(1)
        mean = self.running_mean if self.track_running_stats else None
        x = F.batch_norm(x, mean, self.running_var, self.weight, self.bias, self.training, 0.1, eps=self.eps)
        x = self.drop(x)
        return self.act(x)


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


class SyncThenRelu(nn.SyncBatchNorm):
    def forward(self, x):
        return F.relu(super().forward(x))


class HandMadeNorm(nn.BatchNorm2d):
    def forward(self, x):
        return (x - x.mean()) * self.weight[:, None, None]


class ConvNormAct(nn.Sequential):
    def __init__(self, *act):
        super().__init__(conv(), norm(), *act)


class Inverted(nn.Module):
    """The last BatchNorm is two modules away from its add."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(ConvNormAct(nn.Hardswish(inplace=True)), conv(), NormAct(nn.Identity()))
        self.skips = True

    def forward(self, x):
        y = self.body(x)
        if self.skips:
            y += x
        return y


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Dense(nn.ModuleDict):
    """Pre-activation, a helper method, and a list of features."""

    def __init__(self):
        super().__init__({"bn": nn.BatchNorm2d(2 * C), "relu": nn.ReLU(True), "conv": nn.Conv2d(2 * C, C, 1)})

    def __squeeze(self, x):
        return x

    def mix(self, features):
        joined = torch.cat(features, 1)
        return self.conv(self.relu(self.bn(joined)))

    def forward(self, x, *, gain=2.0):
        return self.__squeeze(self.mix([x, gain * x]))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([conv(), norm(), nn.ELU(0.5)])
        self.norms, self.acts = nn.ModuleList([norm(), norm()]), nn.ModuleList([nn.Mish(), nn.GELU()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for i in range(2):
            x = self.norms[i](x)
            x = self.acts[i](x)
        return x


def network():
    return nn.Sequential(
        conv(),
        norm(),
        nn.ReLU(),
        Residual(),
        Residual(project=True),
        Inverted(),
        NormAct(nn.SiLU(inplace=True)),
        NormThenRelu(C),
        Skip(conv(), norm()),
        Dense(),
        Stack(),
    )


class Frozen(nn.Module):
    """A frozen BatchNorm that spells out its arithmetic."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(C) + 0.5)

    def forward(self, x):
        eps = 1e-3
        scale = self.weight * (self.running_var + eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return x * scale.view(1, -1, 1, 1) + shift.view(1, -1, 1, 1)


class OwnActivation(nn.Module):
    """As Hugging Face writes them."""

    def __init__(self):
        super().__init__()
        self.act = functools.partial(F.leaky_relu, negative_slope=0.2)

    def forward(self, input):
        return self.act(input)


def drop_samples(x, p, training):
    torch._assert(x.shape[1] == C, f"got {x.size(1)} channels")
    assert p in [0.0, 0.5], p
    if p == 0.0 or not training:
        return x
    return x * torch.empty_like(x[:, :1, :1, :1]).bernoulli_(1 - p)


class Skippable(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, x):
        return drop_samples(x, self.p, self.training)
