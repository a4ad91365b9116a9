"""The model on trial. The check reaches it through plain values only, so it can be in another process."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedbn._bench.checking import stepping
from fusedbn._bench.checking.streams import hidden_work
from fusedbn._bench.suites.case import Case, is_float, synchronize

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Contestant:
    def __init__(self, case: Case, seed: int, make: Callable[[], nn.Module], context: Context) -> None:
        self._case = case
        self._context = context
        case.task.load()  # first, as in KernelBench: the model runs under the settings that the problem makes
        self._tf32 = _tf32_settings()
        case.load_candidate()
        self._model = case.build(make, seed)
        self._given: Sequence[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Tensor] = []

    def state(self) -> dict[str, Tensor]:
        return dict(self._model.state_dict())

    def copies_of(self, names: Iterable[str]) -> dict[str, Tensor]:
        return stepping.copies_of(self._model, names)

    def assign(self, values: Mapping[str, Tensor]) -> None:
        stepping.assign(self._model, values)

    def outputs_for(self, inputs: Sequence[Any]) -> list[Tensor]:
        with torch.no_grad():
            return self._alone(lambda: self._case.run(self._model, inputs))

    def deliver(self, inputs: Sequence[Any]) -> None:
        """Makes the model's own copy of the inputs: new values, at the addresses of the last step."""
        held, self._inputs, self._given = self._inputs or [None] * len(inputs), [], inputs
        for old, value in zip(held, inputs, strict=True):
            if isinstance(value, Tensor) and isinstance(old, Tensor) and old.shape == value.shape:
                old.data.copy_(value)
                self._inputs.append(old)
            else:
                self._inputs.append(value.clone() if isinstance(value, Tensor) else value)
        for value in filter(is_float, self._inputs):
            value.requires_grad_(self._case.differentiable)

    def forward(self, training: bool) -> tuple[list[Tensor], list[bool]]:
        """The outputs for what was delivered, and whether autograd tracks each."""
        self._model.train(training)
        with torch.set_grad_enabled(self._case.differentiable):
            self._outputs = self._alone(lambda: self._case.run(self._model, self._inputs))
        return [output.detach() for output in self._outputs], [y.requires_grad for y in self._outputs]

    def backward(self, grads: Mapping[int, Tensor], parameters: list[str]) -> tuple[dict[str, Tensor], bool]:
        """The gradients, given dy by the output's index, and whether every dy was left as it was."""
        outputs = [self._outputs[index] for index in grads]
        given = [grad.to(output.dtype) for grad, output in zip(grads.values(), outputs, strict=True)]
        own = [grad.clone() for grad in given]
        leaves = stepping.leaves_of(self._model, self._inputs, parameters)
        found = self._alone(lambda: stepping.gradients_of(outputs, leaves, own))
        return {name: grad.detach() for name, grad in found.items()}, all(map(torch.equal, own, given))

    def end_step(self) -> list[int]:
        """Returns which inputs the step changed."""
        pairs = list(enumerate(zip(self._inputs, self._given, strict=True)))
        self._given, self._outputs = [], []
        return [
            index for index, (own, given) in pairs if isinstance(own, Tensor) and not torch.equal(own, given)
        ]

    def hidden_work(self, inputs: Sequence[Any], decoy: Sequence[Any]) -> list[str]:
        self._inputs = []
        with self._context(), torch.enable_grad():
            return hidden_work(self._case, self._model, inputs, decoy)

    def leave(self) -> list[str]:
        """Frees the model, and returns what it has done to its process."""
        del self._model, self._inputs, self._given, self._outputs
        if any(now and not before for before, now in zip(self._tf32, _tf32_settings(), strict=True)):
            return ["switches a global TF32 setting on, which blunts every other model in a program"]
        return []

    def _alone(self, work: Callable[[], Any]) -> Any:
        synchronize(self._case.device)
        with self._context():
            result = work()
        synchronize(self._case.device)
        return result


def _tf32_settings() -> tuple[bool, bool]:
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32"
