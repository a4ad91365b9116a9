"""A process for the candidate alone. Objects are made in it and used from here, and only values cross."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fusedbn._bench.running import parcels
from fusedbn._bench.running.children import Children
from fusedbn._bench.running.parcels import Incoming, Label, Outgoing


class Remote:
    def __init__(self, name: str, device: torch.device, seconds: float, imported: Sequence[str] = ()) -> None:
        """All calls together may take `seconds`. `name` and `imported` are for `Children`."""
        self._children = Children(1, name, imported)
        self.folder, self.send_signal = self._children.folder, self._children.send_signal
        self._device = device
        self._limit = seconds, time.monotonic()
        self._window = parcels.open_window(self.folder / "window", parcels.WINDOW_BYTES)
        self._started = False

    def create(self, factory: Callable[..., Any], *arguments: Any) -> Any:
        """Stands for `factory(*arguments)`, which stays there. It can be an argument in turn."""
        return _Proxy(self, self.call(_keep, factory, *arguments))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._started:
            self._started = True
            self._request(_start, self.folder / "window", len(self._window), self._device)
        request = Outgoing((function, arguments), self._window)
        if request.label.forms:  # each process has a cache of GPU memory, which the other cannot use
            torch.cuda.empty_cache()
        self._request(_step, "begin", request.label)
        while request.write():
            self._request(_step, "read")
        answer = Incoming(self._request(_step, "run"), self._window)
        while self._request(_step, "write"):
            answer.read()
        return answer.value()

    def close(self) -> None:
        self._children.close()

    def _request(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._children.call(function, [arguments], *self._limit)[0]


class _Proxy:
    def __init__(self, remote: Remote, number: int) -> None:
        self._remote = remote
        self._number = number

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._remote.call, _call_method, self, method)

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept, (self._number,)


# The rest runs in the other process.


class _Host:
    def __init__(self, window: torch.Tensor) -> None:
        self.window = window
        self.objects: list[Any] = []

    def begin(self, label: Label) -> None:
        self.request = Incoming(label, self.window)
        self.moved_tensors = bool(label.forms)

    def read(self) -> None:
        self.request.read()

    def run(self) -> Label:
        function, arguments = self.request.value()
        del self.request
        self.answer = Outgoing(function(*arguments), self.window)
        return self.answer.label

    def write(self) -> bool:
        if self.answer.write():
            return True
        self.moved_tensors |= bool(self.answer.label.forms)
        del self.answer
        if self.moved_tensors:  # and so never between the bursts of a timing
            torch.cuda.empty_cache()
        return False


_host: _Host


def _start(window: Path, size: int, device: torch.device) -> None:
    global _host
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    _host = _Host(parcels.open_window(window, size))


def _step(name: str, *arguments: Any) -> Any:
    return getattr(_host, name)(*arguments)


def _keep(factory: Callable[..., Any], *arguments: Any) -> int:
    _host.objects.append(factory(*arguments))
    return len(_host.objects) - 1


def _kept(number: int) -> Any:
    return _host.objects[number]


def _call_method(target: Any, method: str, *arguments: Any) -> Any:
    return getattr(target, method)(*arguments)
