"""Drop-in BatchNorm layers."""

import abc
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fusedbn._norm import Operands, Running, Source, normalize
from fusedbn._ops.activations import ActivationLike, parse_activation
from fusedbn._torch import BatchNormBase, check_input_dim

_TORCH_TAKES_BIAS = "bias" in inspect.signature(BatchNormBase.__init__).parameters


def running_state(layer: BatchNormBase) -> tuple[Running, bool]:
    """The buffers that a call may use, and whether it normalises with the batch's statistics."""
    if layer.training and not layer.track_running_stats:
        return Running(None, None, None, 0.0), True
    mean, variance = layer.running_mean, layer.running_var
    if layer.training:
        return Running(mean, variance, layer.num_batches_tracked, layer.momentum), True
    return Running(mean, variance, None, 0.0), mean is None and variance is None


def inherited_forward(layer: nn.Module, input: Tensor, **fused: Any) -> Tensor:
    """What `super().forward` gives to a subclass of a fusedbn layer."""
    own = (base for base in type(layer).__mro__ if base.__module__.startswith("fusedbn._"))
    return next(vars(base)["forward"] for base in own if "forward" in vars(base))(layer, input, **fused)


def trace_as_leaf(layer: nn.Module, input: Proxy, residual: Tensor | None, activation: ActivationLike) -> Any:
    """Makes the layer one node of a torch.fx graph, as PyTorch's own are, so that it follows its mode."""
    tracer: Any = input.tracer
    extras = {"residual": residual, "activation": activation}
    given = {name: value for name, value in extras.items() if value is not None}
    if not type(layer).forward.__module__.startswith("fusedbn._"):  # The subclass's own code is in the graph.
        return tracer.create_proxy("call_function", inherited_forward, (layer, input), given)
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), (input,), given)


class OptionalBias(BatchNormBase):
    """Gives the keyword `bias` to the versions of PyTorch that lack it."""

    if not _TORCH_TAKES_BIAS:

        def __init__(self, *args: Any, bias: bool = True, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            if not bias:
                self.register_parameter("bias", None)

        def reset_parameters(self) -> None:
            self.reset_running_stats()
            with torch.no_grad():
                for parameter, value in ((self.weight, 1), (self.bias, 0)):
                    if parameter is not None:
                        parameter.fill_(value)


class _CountsConvertedLayers(abc.ABCMeta):
    """A converted layer keeps PyTorch's class, yet is an instance of the layer here whose work it does."""

    def __instancecheck__(cls, instance: Any) -> bool:
        conversion = instance.__dict__.get("_fusedbn") if isinstance(instance, nn.Module) else None
        acts_as = None if conversion is None else conversion.acts_as
        return super().__instancecheck__(instance) or (acts_as is not None and issubclass(acts_as, cls))


class _FusedBatchNorm(OptionalBias, metaclass=_CountsConvertedLayers):
    def forward(
        self, input: Tensor, residual: Tensor | None = None, activation: ActivationLike = None
    ) -> Tensor:
        """`activation(norm(input) + residual)`, in one kernel each way."""
        if isinstance(input, Proxy):
            return trace_as_leaf(self, input, residual, activation)
        check_input_dim(self, input)
        running, training = running_state(self)
        parsed = parse_activation(activation)
        operands = Operands(input, self.weight, self.bias, residual=residual, activation=parsed)
        return normalize(operands, Source(running, training, self.eps))


class BatchNorm1d(_FusedBatchNorm, nn.BatchNorm1d):
    """PyTorch's BatchNorm1d on fused kernels. Call it as `layer(input, residual=None, activation=None)`."""


class BatchNorm2d(_FusedBatchNorm, nn.BatchNorm2d):
    """PyTorch's BatchNorm2d on fused kernels. Call it as `layer(input, residual=None, activation=None)`."""


class BatchNorm3d(_FusedBatchNorm, nn.BatchNorm3d):
    """PyTorch's BatchNorm3d on fused kernels. Call it as `layer(input, residual=None, activation=None)`."""
