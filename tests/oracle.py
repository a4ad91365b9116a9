"""One step of a layer, run by fusedbn and by float64 PyTorch from the same random data."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional as F

import fusedbn
from fusedbn import functional

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
ACTIVATIONS = {
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(),
    "leaky_relu": nn.LeakyReLU(),
    "hardswish": lambda z: z * (z + 3).clamp(0, 6) / 6,  # on CUDA, PyTorch's has a float32 sixth
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "elu": nn.ELU(),
    "mish": nn.Mish(),
}
_KINKS = (-3.0, 0.0, 3.0, 6.0)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def in_layout(tensor, layout):
    return channels_last(tensor) if layout == "nhwc" else tensor.contiguous()


def real_type(dtype):
    return torch.promote_types(dtype, torch.float32)


def per_channel(vector, like):
    return vector.view(-1, *[1] * (like.dim() - 2))


def batch_dims(tensor):
    return [0, *range(2, tensor.dim())]


def assert_near(actual, expected, name="value", roundings=4, scale=0.0, eps=None):
    """Within a few roundings of the largest expected value, or of `scale` if that is larger."""
    assert actual.shape == expected.shape, name
    if actual.numel() == 0:
        return
    expected = expected.detach().to(actual.device, torch.float64)
    # The oracle is itself rounded, many times over, in float64.
    bound = (
        roundings * max(eps or torch.finfo(actual.dtype).eps, 1e-13) * max(expected.abs().max().item(), scale)
    )
    error = (actual.detach().double() - expected).abs().max().item()
    assert error <= bound, f"{name}: error {error:.3g} exceeds {bound:.3g}"


def renorm_oracle(x, mean, std, weight, bias, training, momentum=0.1, eps=1e-5, rmax=3.0, dmax=5.0):
    if not training:
        z = (x - per_channel(mean, x)) / per_channel(std, x)
    else:
        variance, batch_mean = torch.var_mean(x.detach(), batch_dims(x), correction=0)
        batch_std = (variance + eps).sqrt()
        r, d = (batch_std / std).clamp(1 / rmax, rmax), ((batch_mean - mean) / std).clamp(-dmax, dmax)
        z = F.batch_norm(x, None, None, r, d, True, 0.0, eps)
        mean.lerp_(batch_mean, momentum)
        std.lerp_(batch_std, momentum)
    return z * per_channel(weight, x) + per_channel(bias, x)


class StockNorm(nn.BatchNorm1d):
    def _check_input_dim(self, input):
        """Any rank will do."""


class StockRenorm(nn.Module):
    """A float64 copy of one of our Renorm layers, without its schedule."""

    def __init__(self, layer):
        super().__init__()
        self.settings = layer.momentum, layer.eps, layer.rmax, layer.dmax
        for name, parameter in layer.named_parameters():
            self.register_parameter(name, nn.Parameter(parameter.detach().to(torch.float64, copy=True)))
        for name, buffer in layer.named_buffers():
            self.register_buffer(name, buffer.to(torch.float64, copy=True))

    def forward(self, x):
        self.num_batches_tracked += self.training
        state = self.running_mean, self.running_std, self.weight, self.bias
        return renorm_oracle(x, *state, self.training, *self.settings)


class Unfused(nn.Module):
    """One of our layers in float64 PyTorch, called as ours is."""

    def __init__(self, layer):
        super().__init__()
        if isinstance(layer, fusedbn.AnyBatchRenorm):
            self.norm = StockRenorm(layer)
        else:
            self.norm = StockNorm(layer.num_features, layer.eps, layer.momentum)
            self.norm.to(layer.weight.device, torch.float64).load_state_dict(layer.state_dict())
        self.train(layer.training)

    def forward(self, x, residual=None, activation=None):
        z = self.norm(x) if residual is None else self.norm(x) + residual
        return z if activation is None else ACTIVATIONS.get(activation, activation)(z)


def randomized(layer):
    with torch.no_grad():
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2)
    return layer


def assert_same_training(run, layer, run_stock, stock, *inputs):
    """Both take `inputs`, the stock one in float64. Compares outputs, gradients and buffers."""
    found, dy = [], None
    for function, module, dtype in ((run, layer, inputs[0].dtype), (run_stock, stock, torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        y = function(*leaves)
        dy = torch.randn_like(y) if dy is None else dy
        gradients = torch.autograd.grad(y, [*leaves, *module.parameters()], dy.to(dtype))
        found.append([y, *gradients, *(buffer.to(dtype) for buffer in module.buffers())])
    for index, (actual, expected) in enumerate(zip(*found, strict=True)):
        assert_near(actual, expected, f"result {index}", roundings=64, scale=1)


@dataclasses.dataclass
class Step:
    x: torch.Tensor
    dy: torch.Tensor
    residual: torch.Tensor | None
    weight: torch.Tensor
    bias: torch.Tensor
    mean: torch.Tensor
    spread: torch.Tensor
    activation: object = None
    training: bool = True
    renorm: bool = False

    @classmethod
    def random(
        cls, device, shape, dtype=torch.float32, layout="nchw", residual=False, parameters=None, **options
    ):
        def vector():
            return torch.randn(shape[1], dtype=torch.float64)

        def full(scale=1.0, shift=0.0):
            data = torch.randn(shape, dtype=torch.float64, device=device) * scale + shift
            return in_layout(data.to(dtype), layout)

        like = torch.empty([0] * len(shape))
        x = full(per_channel(vector().abs() + 0.5, like).to(device), per_channel(vector(), like).to(device))
        vectors = [2 * vector(), vector(), vector(), (1.5 * vector()).exp()]
        vectors = [values.to(device, parameters or real_type(dtype)) for values in vectors]
        return cls(x, full(), full() if residual else None, *vectors, **options)

    def _leaves(self, convert):
        tensors = {"x": self.x, "weight": self.weight, "bias": self.bias, "residual": self.residual}
        return {name: convert(t.detach()).requires_grad_() for name, t in tensors.items() if t is not None}

    def _results(self, y, leaves, dy, mean, spread):
        gradients = torch.autograd.grad(y, list(leaves.values()), dy)
        named = {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {"y": y.detach(), "mean": mean, "spread": spread, **named}

    def actual(self):
        leaves, mean, spread = self._leaves(lambda t: t), self.mean.clone(), self.spread.clone()
        function = functional.batch_renorm if self.renorm else functional.batch_norm
        arguments = (leaves["x"], mean, spread, leaves["weight"], leaves["bias"], self.training, 0.1)
        y = function(*arguments, residual=leaves.get("residual"), activation=self.activation)
        return self._results(y, leaves, self.dy, mean, spread)

    def expected(self, avoid_kinks=True):
        """Also zeroes dy where the activation's derivative jumps within rounding: either side is right."""
        leaves = self._leaves(lambda t: t.double().clone(memory_format=torch.contiguous_format))
        mean, spread = self.mean.double().clone(), self.spread.double().clone()
        function = renorm_oracle if self.renorm else F.batch_norm
        y = function(leaves["x"], mean, spread, leaves["weight"], leaves["bias"], self.training, 0.1)
        if self.residual is not None:
            y = y + leaves["residual"]
        if self.activation is not None:
            for kink in _KINKS if avoid_kinks else ():
                self.dy.masked_fill_((y - kink).abs() < 1e-4, 0)
            y = ACTIVATIONS.get(self.activation, self.activation)(y)
        return self._results(y, leaves, self.dy.double(), mean, spread)

    def check(self):
        expected = self.expected()
        inputs = [t for t in (self.x, self.dy, self.residual) if t is not None]
        before = [t.clone() for t in inputs]
        actual = self.actual()
        assert all(map(torch.equal, inputs, before)), "an input changed"
        assert actual["y"].dtype == actual["dx"].dtype == self.x.dtype
        x, count = self.x.double(), self.x.numel() // self.x.size(1)
        variance = x.var(batch_dims(x), correction=0) if self.training else self.spread.double()
        gain = (self.weight.double() * (variance + 1e-5).rsqrt()).abs().max().item()
        # What cancels in a result sets the size of its rounding errors.
        scales = {
            "y": 1.0,
            "dx": gain * self.dy.abs().max().item(),
            "dweight": count**0.5,
            "dbias": count**0.5,
        }
        for name, value in actual.items():
            # A smooth derivative carries its argument's error, and 16-bit data is summed in plain tiles.
            exact = self.activation in (None, "relu") and self.x.element_size() > 2
            roundings = 4 if exact or name in ("y", "mean", "spread") else 16
            roundings = 1.5 if value.element_size() == 2 else roundings
            assert_near(value, expected[name], name, roundings, scales.get(name, 0.0))
        return actual
