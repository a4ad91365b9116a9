"""Subprocesses whose crash or hang becomes an exception that says what happened."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusedbn._bench.reporting.results import Failure
from fusedbn._bench.suites.case import UsageError

# Waits for the end of its input, which comes when the parent ends, however it does. Then it ends its own
# process group. A thread could not do this while a hung call holds Python's lock.
_WATCHDOG = 'read -r _; rm -rf -- "$1"; kill -s KILL 0'


class Children:
    """`count` processes that run one function each on request. They end at `close`, or with this process."""

    def __init__(self, count: int, name: str = "", imported: Sequence[str] = ()) -> None:
        """`name` is that of the user's file which they run, for messages.

        With `imported`, they are forked from a process that has imported these, and has not used CUDA.
        """
        self._subject = f"the process of {name}" if name else "the process"
        self._folder = tempfile.TemporaryDirectory(prefix="fusedbn-bench-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name).absolute()
        self._pipes, self._processes = [], []
        context: Any = multiprocessing.get_context("forkserver" if imported else "spawn")
        if imported:
            context.set_forkserver_preload(list(imported))
        for index in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._log(index)))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        seconds: float,
        since: float | None = None,
    ) -> list[Any]:
        """Calls `function` in every process, each with its own arguments. Raises `Failure` if one fails."""
        deadline = (time.monotonic() if since is None else since) + seconds
        answers: dict[int, Any] = {}
        for pipe, values in zip(self._pipes, arguments, strict=True):
            with contextlib.suppress(OSError):  # a process that has died is reported below
                pipe.send((function, values))
        while waiting := [index for index in range(len(self._pipes)) if index not in answers]:
            if time.monotonic() > deadline:
                silence = f"no result within {seconds:g} s from {self._subject}"
                raise Failure(f"hangs: {silence} (see --timeout){self._tail(waiting[0])}")
            multiprocessing.connection.wait([self._pipes[index] for index in waiting], 0.2)
            for index in waiting:
                # A process of its own may outlive it and keep the pipe open.
                alive = self._processes[index].is_alive()
                if self._pipes[index].poll():
                    answers[index] = self._receive(index)
                elif not alive:
                    raise self._death(index)
        return [answers[index] for index in sorted(answers)]

    def send_signal(self, number: int) -> None:
        """To them and to what they have started. Their watchdogs are never left stopped."""
        for index, process in enumerate(self._processes):
            assert process.pid is not None
            for send in (os.kill, os.killpg):  # It has no group until it has started.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    send(process.pid, number)
            if number == signal.SIGSTOP:
                with contextlib.suppress(OSError, ValueError):
                    os.kill(int(self._log(index).with_suffix(".pid").read_text()), signal.SIGCONT)

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            assert process.pid is not None
            # The whole group, so that no compiler that it started runs on.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            pipe.close()
        self._folder.cleanup()

    def _receive(self, index: int) -> Any:
        try:
            answer = self._pipes[index].recv()
        except (EOFError, OSError):
            raise self._death(index) from None
        if isinstance(answer, Failure | UsageError):
            raise answer
        return answer

    def _death(self, index: int) -> Failure:
        process = self._processes[index]
        process.join(10)
        code = process.exitcode or 0
        names = {number.value: number.name for number in signal.Signals}
        how = f"is killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exits with code {code}"
        return Failure(f"crashes: {self._subject} {how}{self._tail(index)}")

    def _log(self, index: int) -> Path:
        return self.folder / f"{index}.log"

    def _tail(self, index: int) -> str:
        log = self._log(index)
        lines = log.read_bytes()[-4000:].decode(errors="replace").strip().splitlines() if log.exists() else []
        return "".join(f"\n  {line}" for line in lines[-8:])


def _serve(pipe: multiprocessing.connection.Connection, log: Path) -> None:
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    sys.stdout = sys.stderr
    parent = multiprocessing.parent_process()
    assert parent is not None
    # In the background, so that it is no child of this process: the user's code may wait for all of those.
    script = f'exec 3<&0; ({_WATCHDOG}) <&3 & echo $! > "$2"'
    subprocess.run(
        ["sh", "-c", script, "sh", log.parent, log.with_suffix(".pid")], stdin=parent.sentinel, check=True
    )
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            answer = function(*arguments)
        except Exception as error:
            answer = error if isinstance(error, UsageError) else Failure.of(error)
        pipe.send(answer)
