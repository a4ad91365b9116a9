"""What every layer calls: all three steps in one launch, whose result is stored."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fusedbn._norm import portable
from fusedbn._norm.ensembles import as_one_layer
from fusedbn._norm.kernels import layer_kernels
from fusedbn._norm.on_cpu import cpu_serves, normalize_on_cpu
from fusedbn._norm.projection import projects_in_steps, store_projected
from fusedbn._norm.recomputation import are_numbers, moving
from fusedbn._norm.source import Source, check_source, takes_steps_apart
from fusedbn._norm.store import store_in_steps
from fusedbn._ops.activations import add_and_activate
from fusedbn._ops.checks import check_batch_size, check_operands
from fusedbn._ops.compiling import is_compiling
from fusedbn._ops.dispatch import is_foreign, kernels_serve
from fusedbn._ops.operands import Operands, arguments_of, replaced
from fusedbn._ops.wide_math import widen
from fusedbn._torch import functorch_is_active, is_exporting, outside_compile
from fusedbn.extensions.loader import OPS


def normalize(operands: Operands, source: Source, twice: bool = False) -> Any:
    """With `twice`, the result under two names, whose gradients the kernels add. Neither may be changed."""
    check_source(source)
    if projects_in_steps(operands, source):
        return store_projected(operands, source, twice)
    if takes_steps_apart(source):
        output = store_in_steps(operands, source)
    elif kernels_serve(operands.input, layer_kernels):
        return moving(functools.partial(_call, twice=True) if twice else _call, operands, source)
    else:
        output = _without_kernels(operands, source)
    return (output, output) if twice else output


def _call(operands: Operands, source: Source, twice: bool = False) -> Any:
    running, training, eps, limits = source[:4]
    operator = OPS._normalize_twice.default if twice else OPS.normalize.default
    if is_compiling():
        # A graph cannot hand the value of a tensor, or of a NumPy number, to the operator.
        if running.mean is None or not training:
            running = replaced(running, momentum=0.0)
        if not are_numbers(eps, *limits):
            return _outside_graph(operator, *arguments_of(operands), *running, training, eps, limits)
    return operator(*arguments_of(operands), *running, training, eps, limits)


_outside_graph = outside_compile(lambda operator, *arguments: operator(*arguments))


def _without_kernels(operands: Operands, source: Source) -> Tensor:
    input, running = operands.input, source.running
    if operands.residual_coefficients is not None:
        raise RuntimeError("only the kernels can add a deferred result, and they do not serve this input")
    cumulative = running.momentum is None and running.counter is not None
    if not source.limits and (is_foreign(input) or (is_exporting() and not cumulative)):
        return _with_stock_operator(operands, source)
    if input.dim() == 1 and input.numel() == 0:  # PyTorch lets this through, with no channels to check
        return input.clone()
    check_operands(operands, running, source.training, source.is_renorm())
    operands = portable.after_first_activation(operands)
    if functorch_is_active() and not is_compiling() and input.numel() != 0:
        output = as_one_layer(normalize, operands, source)
        if output is not None:
            return output
    if source.training:
        check_batch_size(input)
    if source.limits and input.numel() != 0 and not is_exporting():
        return moving(_portably, operands, source)
    return _portably(operands, source)


def _with_stock_operator(operands: Operands, source: Source) -> Tensor:
    """Runtimes, quantisers and tensor subclasses know PyTorch's operator."""
    operands, (mean, variance, counter, momentum) = portable.unfolded(operands), source.running
    if counter is not None:
        counter.add_(1)
        momentum = 1 / float(counter) if momentum is None else momentum
    settings = source.training, 0.0 if momentum is None else momentum, source.eps
    output = F.batch_norm(operands.input, mean, variance, operands.weight, operands.bias, *settings)
    return add_and_activate(output, operands.residual, operands.activation)


def _portably(operands: Operands, source: Source) -> Tensor:
    if cpu_serves(operands, source.training):
        return normalize_on_cpu(operands, source)
    x = widen(operands.input, operands.input)
    coefficients = portable.finish(portable.moments_of(x) if source.training else None, operands, source)
    return portable.add_and_round(portable.apply(x, coefficients), operands)
