"""The run-time half of fusion: a BatchNorm call waits to see whether an add or an activation comes next.

Every decision is taken on the objects of this very call, so a model may be changed freely after conversion.
At most one call waits, and only while code runs that can neither see nor disturb it; the layers therefore
still run in their original order. This is plain Python, which torch.compile traces away.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

from fusedbn._convert import stock_callables
from fusedbn._torch import has_hooks


class Deferred:
    """The result of a BatchNorm call, which stands in for the tensor in a rewritten method's variables."""

    def __init__(self, layer: nn.Module, function: Callable[..., Tensor], input: Tensor) -> None:
        self.layer = layer
        self.function = function
        self.input: Any = input
        self.residual: Any = None
        self.output: Any = None
        self.shared = False  # Whether the model's own code has seen the output, and so may hold an alias.


class Inherited:
    """`super().forward`, with the attributes of a bound method."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.__func__ = function
        self.__self__ = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)


class Run:
    """One call of a rewritten method, together with the converted modules that it calls.

    Arguments named `cause` say what made a layer run unfused. They are there for `explain`.
    """

    tensor_type: Any = Tensor  # Exactly: a subclass may give any operation another meaning.

    def __init__(self) -> None:
        self.waiting: Deferred | None = None

    def call(self, callee: Any, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`callee(input, *args, **kwargs)`."""
        kind = type(callee)
        is_module = isinstance(callee, nn.Module)
        if is_module and not is_unobserved(callee):
            return self.call_unknown(callee, input, args, kwargs)
        alone = not args and not kwargs

        if type(input) is Deferred:
            if alone and stock_callables.returns_its_input(callee):
                return input
            if (
                input.output is None
                and (activation := stock_callables.activation(callee, args, kwargs)) is not None
            ):
                return self.evaluate(input, activation, None)
            input = self.value(input, callee)

        if type(input) is self.tensor_type:
            if kind in stock_callables.HARMLESS_MODULES and alone:
                return self.call_harmless(callee, input)
            if is_module or kind is MethodType or kind is Inherited:
                module = callee if is_module else callee.__self__
                function = kind.forward if is_module else callee.__func__
                if alone and (
                    kind in stock_callables.STOCK_LAYERS or function in stock_callables.LAYER_FORWARDS
                ):
                    return self.defer(module, callee.forward if is_module else callee, input)
                joining = getattr(type(module), "_fusedbn_joining", None)
                if joining is not None and function in joining:
                    return joining[function](module, self, input, *args, **kwargs)
        return self.call_unknown(callee, input, args, kwargs)

    def batch_norm(self, layer: nn.Module, callee: Any, input: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`F.batch_norm(input, *args, **kwargs)`, in a method of `layer`."""
        input = self.value(input, "another BatchNorm")
        function = stock_callables.fused_batch_norm(layer, *args, **kwargs)
        if callee is stock_callables.BATCH_NORM_FUNCTION and type(input) is self.tensor_type:
            return self.defer(layer, function, input)
        if stock_callables.is_synchronised(layer):
            return self.call_unknown(function, input, (), {})
        return self.call_unknown(callee, input, args, kwargs)

    def inherited(self, child: Any, module: Any) -> Callable[..., Any]:
        """`super(child, module).forward`, from a table, as torch.compile cannot look into a `super`."""
        kind = type(module)
        parents = getattr(kind, "_fusedbn_parents", {})
        if kind in parents and child in parents:
            return Inherited(parents[child].forward, module)
        parent: Any = super(child, module)
        return lambda *args, **kwargs: parent.forward(*args, **kwargs)

    def member(self, owner: Any, name: str) -> Any:
        """`owner.name`, about to be called."""
        member = getattr(owner, name)
        return member if isinstance(owner, nn.Module) else lambda *args, **kwargs: member(*args, **kwargs)

    def add(self, left: Any, right: Any, in_place: bool) -> Any:
        """`left + right`, or `left += right`."""
        if self.takes_residual(left):
            other = right.output if type(right) is Deferred else right
            if self.is_residual(other, left.input, False):
                left.residual = other
                return left
        elif self.takes_residual(right):
            other = left.output if type(left) is Deferred else left
            # `left += right` has to change `left`, unless nobody else can hold it.
            unseen = type(left) is Deferred and not left.shared
            if (unseen or not in_place) and self.is_residual(other, right.input, True):
                right.residual = other
                return right
        cause = "an addition that cannot be fused"
        left, right = self.inert(self.value(left, cause), cause), self.inert(self.value(right, cause), cause)
        if in_place:
            left += right
            return left
        return left + right

    def value(self, value: Any, cause: Any = "code that reads its output") -> Any:
        """`value` as the model's own code expects it."""
        if type(value) is not Deferred:
            return value
        if value.output is None:
            self.flush(cause)
        value.shared = True
        return value.output

    def inert(self, value: Any, cause: Any = "a test or a look-up that may run code") -> Any:
        """`value`, ready to be tested, compared, indexed or iterated over."""
        if self.waiting is not None:
            kind = type(value)
            if getattr(kind, "_fusedbn_stock", kind) not in stock_callables.INERT_TYPES:
                self.flush(cause)
        return value

    def finish(self, value: Any) -> Any:
        cause = "code that is not followed"
        self.flush(cause)
        return self.value(value, cause)

    def flush(self, cause: Any) -> None:
        """Runs the waiting layer, if there is one, without an activation."""
        if self.waiting is not None:
            self.evaluate(self.waiting, None, cause)

    def defer(self, layer: nn.Module, function: Callable[..., Any], input: Any) -> Deferred:
        self.flush("another BatchNorm")
        deferred = self.waiting = Deferred(layer, function, input)
        return deferred

    def evaluate(self, deferred: Deferred, activation: Any, cause: Any) -> Any:
        input, residual = deferred.input, deferred.residual
        self.waiting = deferred.input = deferred.residual = None
        deferred.output = deferred.function(input, residual, activation)
        return deferred.output

    def takes_residual(self, value: Any) -> bool:
        return type(value) is Deferred and value.output is None and value.residual is None

    def is_residual(self, other: Any, input: Tensor, comes_first: bool) -> bool:
        """Whether the sum neither broadcasts nor promotes, and has the layout of `input`."""
        return (
            type(other) is Tensor
            and other.shape == input.shape
            and other.dtype == input.dtype
            and other.device == input.device
            and other.layout == input.layout
            and (not comes_first or other.stride() == input.stride())
        )

    def call_harmless(self, module: nn.Module, input: Any) -> Any:
        return module(input)

    def call_unknown(self, callee: Any, input: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.flush(callee)
        return callee(self.value(input), *args, **kwargs)


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but run its class's `forward`."""
    return not (
        has_hooks(module) or "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__
    )
