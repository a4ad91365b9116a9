"""One step of a convolution and its BatchNorm: by fusedbn, by the stock operators, and in float64."""

import contextlib
import dataclasses
import os

import torch
from torch.nn import functional as F

from fusedbn import functional
from fusedbn.extensions.loader import OPS
from tests.oracle import ACTIVATIONS, in_layout

KERNELS = ("moments", "output", "gradient_sums", "input_gradient")
TILING_FIELDS = ("slices", "row_warps", "rows", "stages", "sharing")
LEAVES = ("x", "conv_weight", "conv_bias", "weight", "bias", "residual")


@contextlib.contextmanager
def forced_tilings(**fields):
    """The same for every kernel."""
    OPS._force_tilings([fields.get(name, -1) for name in TILING_FIELDS] * len(KERNELS))
    try:
        yield
    finally:
        OPS._force_tilings([])


def stock(x, conv_weight, conv_bias, *state, residual=None, activation=None, **geometry):
    z = getattr(F, f"conv{conv_weight.dim() - 2}d")(x, conv_weight, conv_bias, **geometry)
    y = F.batch_norm(z, *state)
    y = y if residual is None else y + residual
    return y if activation is None else ACTIVATIONS.get(activation, activation)(y)


def relative_error(actual, expected):
    return ((actual.to(expected) - expected).norm() / expected.norm().clamp(min=1e-300)).item()


@dataclasses.dataclass
class ConvStep:
    x: torch.Tensor
    conv_weight: torch.Tensor
    conv_bias: torch.Tensor | None
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    dy: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor
    geometry: dict
    activation: object = None
    training: bool = True
    frozen: tuple = ()

    @classmethod
    def random(
        cls,
        device,
        shape,
        outputs,
        dtype=torch.bfloat16,
        *,
        kernel=1,
        layout="nhwc",
        residual=False,
        conv_bias=False,
        geometry=None,
        **options,
    ):
        geometry = geometry or {}
        real = torch.promote_types(dtype, torch.float32)

        def randn(*size):
            return torch.randn(size, device=device, dtype=real)

        x = in_layout((randn(*shape).relu() + randn(shape[1], *[1] * (len(shape) - 2)) / 2).to(dtype), layout)
        conv_weight = randn(outputs, shape[1] // geometry.get("groups", 1), *[kernel] * (len(shape) - 2))
        conv_weight = (conv_weight / conv_weight[0].numel() ** 0.5).to(dtype)
        size = getattr(F, f"conv{len(shape) - 2}d")(x.to("meta"), conv_weight.to("meta"), **geometry).shape
        added, dy = (in_layout(randn(*size).to(dtype), layout) for _ in range(2))
        vectors = [randn(outputs).to(dtype) if conv_bias else None, randn(outputs), randn(outputs)]
        buffers = [randn(outputs) / 4, randn(outputs).abs() + 0.5]
        return cls(x, conv_weight, *vectors, added if residual else None, dy, *buffers, geometry, **options)

    def run(self, function=functional.conv_batch_norm, convert=lambda tensor: tensor):
        given = {name: getattr(self, name) for name in LEAVES}
        leaves = {
            name: None if tensor is None else convert(tensor).detach().requires_grad_(name not in self.frozen)
            for name, tensor in given.items()
        }
        mean, var = convert(self.mean).clone(), convert(self.var).clone()
        x, conv_weight, conv_bias, weight, bias, residual = leaves.values()
        state = (mean, var, weight, bias, self.training, 0.7)
        y = function(
            x, conv_weight, conv_bias, *state, residual=residual, activation=self.activation, **self.geometry
        )
        wanted = {
            f"d{name}": leaf for name, leaf in leaves.items() if leaf is not None and leaf.requires_grad
        }
        gradients = torch.autograd.grad(y, list(wanted.values()), convert(self.dy)) if wanted else ()
        return {"y": y.detach(), "mean": mean, "var": var, **dict(zip(wanted, gradients, strict=True))}

    def exact(self):
        return self.run(stock, torch.Tensor.double)

    def check(self, function=functional.conv_batch_norm):
        """Each result is off float64 by at most twice the stock operators' error, or by its own rounding."""
        actual = self.run(function)
        peer = torch.Tensor.cpu if os.environ.get("FUSEDBN_TEST_PEERS") == "cpu" else torch.Tensor.detach
        theirs, exact = self.run(stock, peer), self.run(stock, lambda tensor: peer(tensor).double())
        faults = []
        for name, value in actual.items():
            assert (value.dtype, value.shape) == (theirs[name].dtype, theirs[name].shape), name
            if name == "dconv_bias" and self.training:
                assert not value.any(), "BatchNorm cancels the bias exactly"
                continue
            error, limit = relative_error(value, exact[name]), 2 * relative_error(theirs[name], exact[name])
            limit = max(limit, torch.finfo(value.dtype).eps / 2)
            if not error <= limit:
                faults.append(f"{name}: error {error:.3g} exceeds {limit:.3g}")
        assert not faults, f"{tuple(self.x.shape)}: {'; '.join(faults)}"
        return actual
