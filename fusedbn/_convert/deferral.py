"""The run-time half of fusion: a BatchNorm call waits to see whether an add or an activation comes next.

Every decision is taken on the objects of this very call, so a model may be changed freely after conversion.
At most one call waits, and only while code runs that can neither see nor disturb it; the layers therefore
still run in their original order. This is plain Python, which torch.compile traces away.
"""

import functools
from collections.abc import Callable
from inspect import CO_NESTED
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fusedbn._batch_norm import BatchNorm2d
from fusedbn._convert import layer_calls, stock_callables, synchronise
from fusedbn._convert.marks import Entry, class_attribute, conversion_of, is_unobserved
from fusedbn._convert.methods import find_function, is_method_of, rewritten
from fusedbn._patches import HARMLESS_MODULES, active_mode, replaced_part
from fusedbn._sync import SyncBatchNorm

ANOTHER_NORM = "another BatchNorm"


class Waiting:
    """The result of a BatchNorm call, which stands in for the tensor in a rewritten method's variables."""

    def __init__(self, layer: nn.Module, function: Callable[..., Tensor], input: Tensor) -> None:
        self.layer = layer
        self.function = function
        self.input: Any = input
        self.residual: Any = None
        self.output: Any = None
        self.shared = False  # Whether the model's own code has seen the output, and so may hold an alias.


class Inherited:
    """`super().method`, with the attributes of a bound method."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.__func__ = function
        self.__self__ = module


class Run:
    """One call of a converted module, together with the code that it can follow from there.

    Arguments named `cause` say what made a layer run unfused. They are there for `explain`.
    """

    tensor_type: Any = Tensor  # Exactly: a subclass may give any operation another meaning.

    def __init__(self) -> None:
        self.waiting: Waiting | None = None
        self.layer_calls = 0

    # What rewritten code calls.

    def call(self, callee: Any, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`callee(input, *args, **kwargs)`."""
        if self.waiting is None and type(callee) in HARMLESS_MODULES and not args and not kwargs:
            return self.call_harmless(callee, self.value(input))  # The commonest call needs no other test.
        is_module = isinstance(callee, nn.Module)
        if is_module and not is_unobserved(callee):
            return self.call_unknown(callee, input, *args, **kwargs)
        alone = len(args) == 0 and len(kwargs) == 0  # torch.compile cannot take the truth of every tuple

        if type(input) is Waiting:
            if alone and stock_callables.returns_its_input(callee):
                return input
            if input.output is not None:
                input = self.value(input)
            elif (activation := stock_callables.activation(callee, args, kwargs)) is not None:
                patch = replaced_part(stock_callables.activation_name(activation))
                if patch is None:
                    return self.evaluate(input, activation, None)
                input = self.value(input, f"{patch}, which is patched")

        if self.waiting is not None and alone and stock_callables.is_harmless(callee):
            input = self.value(input, callee)
            if type(input) is self.tensor_type:
                return self.call_harmless(callee, input)
        target = self.follow(callee, input)
        if target is None:
            return self.call_unknown(callee, input, *args, **kwargs)
        return target(input, *args, **kwargs)

    def relu(self, input: Any) -> Any:
        """`input.relu()`."""
        return self.call(stock_callables.relu_method, input)

    def batch_norm(self, layer: nn.Module, callee: Any, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`F.batch_norm(input, *args, **kwargs)`, in a method of `layer`."""
        input = self.value(input, ANOTHER_NORM)
        if callee is not stock_callables.BATCH_NORM_FUNCTION:
            self.note_stock(layer, "F.batch_norm is patched")
        elif conversion_of(layer) is not None:
            call = layer_calls.FunctionalCall(*args, **kwargs)
            if synchronise.takes_over(layer, call):
                return self.start(layer, functools.partial(call.pooled, layer), input)
            if self.may_use_kernels(layer, call.training, input, *call[:4]):
                return self.start(layer, call.local, input)
        return self.call_unknown(callee, input, *args, **kwargs)

    def is_frozen_norm(self, layer: nn.Module, input: Any, *state: Any) -> bool:
        """Whether `frozen_norm` gives what the layer's own arithmetic would."""
        if conversion_of(layer) is None or not self.may_use_kernels(layer, False, input, *state[:4]):
            return False
        if layer_calls.suits_frozen_norm(input, *state):
            return True
        self.note_stock(layer, "its input or its buffers do not suit the kernels")
        return False

    def frozen_norm(self, layer: nn.Module, input: Any, *state: Any) -> Waiting:
        mean, variance, weight, bias, eps = state
        call = layer_calls.FunctionalCall(mean, variance, weight, bias, eps=eps)
        return self.start(layer, call.local, input.to(mean.dtype))  # As its arithmetic promotes it.

    def inherited(self, child: Any, module: Any, name: str) -> Any:
        """`super(child, module).name`, from the class, as torch.compile cannot look into a `super`."""
        if isinstance(module, nn.Module):
            place = find_function(type(module), name, child)
            if place >= 0:
                return Inherited(getattr(type(module).__mro__[place], name), module)
        return lambda *args, **kwargs: getattr(super(child, module), name)(*args, **kwargs)

    def member(self, owner: Any, name: str) -> Any:
        """`owner.name`, about to be called."""
        member = getattr(owner, name)
        return member if isinstance(owner, nn.Module) else lambda *args, **kwargs: member(*args, **kwargs)

    def add(self, left: Any, right: Any, in_place: bool, cause: str) -> Any:
        """`left + right`, or `left += right`."""
        if self.waiting is not None and (patch := replaced_part("add")) is not None:
            self.flush(f"{patch}, which is patched")
        if self.takes_residual(left):
            other = right.output if type(right) is Waiting else right
            if self.is_residual(other, left.input, False):
                left.residual = other
                return left
        elif self.takes_residual(right):
            other = left.output if type(left) is Waiting else left
            # `left += right` has to change `left`, unless nobody else can hold it.
            unseen = type(left) is Waiting and not left.shared
            if (unseen or not in_place) and self.is_residual(other, right.input, True):
                right.residual = other
                return right
        left, right = self.inert(self.value(left, cause), cause), self.inert(self.value(right, cause), cause)
        if in_place:
            left += right
            return left
        return left + right

    def value(self, value: Any, cause: Any = None) -> Any:
        """`value` as the model's own code expects it."""
        if type(value) is not Waiting:
            return value
        if value.output is None:
            self.flush(cause)
        value.shared = True
        return value.output

    def values(self, values: tuple[Any, ...], cause: Any) -> tuple[Any, ...]:
        """Arguments, of which only the first can be deferred."""
        return (self.value(values[0], cause), *values[1:]) if values else values

    def inert(self, value: Any, cause: Any) -> Any:
        """`value`, ready to be compared, indexed or iterated over."""
        if self.waiting is not None and type(value) not in stock_callables.INERT_TYPES:
            self.flush(cause)
        return value

    def condition(self, value: Any, cause: Any) -> Any:
        """`value`, ready to be tested for truth."""
        if self.waiting is not None and isinstance(value, nn.Module):
            kind = type(value)
            if not hasattr(kind, "__bool__") and not hasattr(kind, "__len__"):
                return value
        return self.inert(value, cause)

    def shaped(self, value: Any, cause: Any) -> Any:
        """Something that has the shape of `value`."""
        if type(value) is Waiting:
            value = value.input if value.output is None else value.output
        return value if type(value) is self.tensor_type else self.inert(value, cause)

    def question(self, callee: Any, cause: Any) -> Any:
        """`callee`, ready to be called with inert arguments."""
        if self.waiting is not None and not stock_callables.is_question(callee):
            self.flush(cause)
        return callee

    def finish(self, value: Any, cause: Any = None) -> Any:
        self.flush(cause)
        return self.value(value)

    def flush(self, cause: Any = None) -> None:
        """Runs the waiting layer, if there is one, without an activation."""
        if self.waiting is not None:
            self.evaluate(self.waiting, None, cause)

    # Following a call. These return a function whose first argument, and whose result, may be deferred.

    def follow(self, callee: Any, input: Any) -> Callable[..., Any] | None:
        kind = type(callee)
        is_layer = kind in stock_callables.FUSED_LAYERS and kind.forward is stock_callables.BATCH_NORM_FORWARD
        if is_layer and type(input) is self.tensor_type:
            return functools.partial(self.call_layer, callee, kind.forward)  # A shortcut for the usual layer.
        if isinstance(callee, nn.Module):
            if type(input) is Waiting:  # Any module may turn out to be an activation, or to do nothing.
                return self.method(callee, "forward") if find_function(kind, "forward") >= 0 else None
            is_known = kind is nn.Sequential or isinstance(callee, stock_callables.NORM_CLASSES)
            may_normalise = is_known or conversion_of(callee) is not None
            is_followed = may_normalise and type(input) is self.tensor_type
            return self.method(callee, "forward") if is_followed else None
        if isinstance(callee, Entry):
            return self.method(callee.conversion.module(), callee.name)
        # What is rewritten is kept, so a function that is made anew for a call or an instance must not be.
        if kind is Inherited or (kind is MethodType and is_method_of(type(callee.__self__), callee.__func__)):
            return self.bind(callee.__self__, callee.__func__)
        if kind is FunctionType and type(input) is Waiting and not callee.__code__.co_flags & CO_NESTED:
            function = rewritten(None, callee).function
            return None if function is None else functools.partial(function, _fusedbn_run=self)
        return None

    def method(self, module: nn.Module, name: str) -> Callable[..., Any]:
        """The method that the module's class has now."""
        kind = type(module)
        function = getattr(kind, name) if find_function(kind, name) >= 0 else None
        if function is None:
            target: Any = functools.partial(self.call_opaque, module, class_attribute(module, name))
        else:
            target = self.bind(module, function)
        conversion = conversion_of(module)
        if conversion is not None and name == "forward":
            if not torch.compiler.is_compiling():
                conversion.claim(module)
            if conversion.synchronised and function not in stock_callables.LAYER_FORWARDS:
                return synchronise.pooling(self, module, target)
        return target

    def bind(self, module: nn.Module, function: Any) -> Callable[..., Any]:
        if function in stock_callables.LAYER_FORWARDS:
            return functools.partial(self.call_layer, module, function)
        followed = rewritten(type(module), function).function
        if followed is not None:
            return functools.partial(followed, module, _fusedbn_run=self)
        return functools.partial(self.call_opaque, module, functools.partial(function, module))

    # The calls themselves.

    def call_layer(self, layer: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call of a BatchNorm's `forward` as PyTorch or fusedbn wrote it."""
        args = self.values(args, ANOTHER_NORM)
        conversion = conversion_of(layer)
        stands_in = conversion is not None and conversion.acts_as is not None
        is_own = function in stock_callables.OWN_FORWARDS
        if not stands_in and not is_own:
            synchronise.warn_if_replaced(layer)
            return self.call_opaque(ANOTHER_NORM, functools.partial(function, layer), *args, **kwargs)

        input, residual, activation = layer_calls.arguments(*args, **kwargs)
        is_fx_leaf = is_own and isinstance(input, Proxy) and self.tensor_type is not Proxy
        if stands_in and not is_fx_leaf:
            syncs = conversion.synchronised or function in stock_callables.SYNC_FORWARDS
            pools = syncs and synchronise.pools(layer)  # Every rank must then take the same path.
            if not pools and not self.may_use_kernels(layer, layer.training, input, layer.running_mean):
                stock = functools.partial(layer_calls.stock_forward, layer, function)
                return self.call_opaque(ANOTHER_NORM, stock, input, residual, activation)
            function = (SyncBatchNorm if syncs else BatchNorm2d).forward  # for any class and any rank
        return self.start(layer, functools.partial(function, layer), input, residual, activation)

    def call_harmless(self, module: nn.Module, input: Any) -> Any:
        return module(input)

    def call_unknown(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_opaque(callee, callee, *args, **kwargs)

    def call_opaque(self, cause: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.flush(cause)
        return function(*self.values(args, cause), **kwargs)

    def may_use_kernels(self, layer: nn.Module, training: bool, input: Any, *state: Any) -> bool:
        if not training and torch.compiler.is_dynamo_compiling():
            return False  # Inductor needs no input for backward, and the backend fuses the rest itself.
        reason = layer_calls.why_stock(self.tensor_type, input, *state)
        if reason is not None:
            self.note_stock(layer, reason)
        return reason is None

    def note_stock(self, layer: nn.Module, reason: str) -> None:
        """Called when a layer runs as its own code has it, and not on the kernels."""

    def start(
        self, layer: nn.Module, function: Any, input: Any, residual: Any = None, activation: Any = None
    ) -> Waiting:
        """Lets `function(input, residual, activation)` wait, unless there is nothing to wait for."""
        self.flush(ANOTHER_NORM)
        self.layer_calls += 1
        deferred = self.waiting = Waiting(layer, function, input)
        if residual is not None or activation is not None:
            deferred.residual = residual
            self.evaluate(deferred, activation, "nothing: the call names its own residual")
        elif type(input) is not self.tensor_type or active_mode() is not None:
            self.flush("operations that a tensor subclass or a TorchFunctionMode has to see")
        return deferred

    def evaluate(self, deferred: Waiting, activation: Any, cause: Any) -> Any:
        input, residual = deferred.input, deferred.residual
        self.waiting = deferred.input = deferred.residual = None
        deferred.output = deferred.function(input, residual, activation)
        return deferred.output

    def takes_residual(self, value: Any) -> bool:
        return type(value) is Waiting and value.output is None and value.residual is None

    def is_residual(self, other: Any, input: Tensor, comes_first: bool) -> bool:
        """Whether the sum neither broadcasts nor promotes, and has the layout of `input`."""
        if type(other) is not Tensor or other.layout != input.layout:
            return False
        is_alike = other.shape == input.shape and other.dtype == input.dtype and other.device == input.device
        return is_alike and (not comes_first or other.stride() == input.stride())
