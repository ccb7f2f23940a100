"""A worker's child processes, which hold its other ranks or stages. Each serves calls to one object.

They all live or die together.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.storage.temporary import temporary_folder


class WorkerLost(BaseException):
    """A rank, a stage or a GPU is gone. It is no `Exception`, so it ends the engine's loop and not just a step."""


class Children:
    """Each has a pipe for calls, and a lifeline: a pipe that carries nothing, and closes when either end dies."""

    def __init__(self, count: int, files: Sequence[int]) -> None:
        """The children inherit `files`."""
        self._cleanup = ExitStack()
        self.folder = str(self._cleanup.enter_context(temporary_folder(Path(tempfile.gettempdir()))))
        self.on_loss: list[Callable[[WorkerLost], object]] = []  # the last one is called first
        self.processes: list[subprocess.Popen[bytes]] = []
        self._calls: list[Connection] = []
        self._lifelines: list[Connection] = []
        self._closing = False
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        for _ in range(count):
            calls, their_calls = Pipe()
            lifeline, their_lifeline = Pipe()
            with their_calls, their_lifeline:
                ends = their_calls.fileno(), their_lifeline.fileno()
                command = [sys.executable, "-P", "-m", __name__, self.folder, *map(str, ends)]
                self.processes.append(subprocess.Popen(command, env=environment, pass_fds=[*ends, *files]))
            self._calls.append(calls)
            self._lifelines.append(lifeline)
        self._watcher = threading.Thread(target=self._watch, name="baton-ranks", daemon=True)
        self._watcher.start()

    def build(self, kind: type, arguments: list[tuple[Any, ...]]) -> None:
        """Have each child make the object that it will serve, from its own arguments."""
        for calls, each in zip(self._calls, arguments, strict=True):
            calls.send((kind, each))

    def call(self, method: str, *arguments: Any) -> None:
        for calls in self._calls:
            calls.send((method, arguments))

    def results(self) -> list[Any]:
        """Wait for what `build` or `call` began. A `StartupError` in a child is raised here."""
        results = [calls.recv() for calls in self._calls]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def dismiss(self) -> None:
        """End them, and report no loss."""
        self._closing = True
        self.kill()

    def close(self) -> None:
        self.dismiss()
        self._watcher.join()
        for process in self.processes:
            process.wait()
        for connection in self._calls + self._lifelines:
            connection.close()
        self.on_loss.clear()
        self._cleanup.close()

    def _watch(self) -> None:
        closed = wait(self._lifelines)
        if not self._closing:
            self.kill()
            rank = 1 + next(index for index, lifeline in enumerate(self._lifelines) if lifeline in closed)
            for report in reversed(self.on_loss):
                report(WorkerLost(f"rank {rank} died"))


def _serve(folder: str, calls: Connection, lifeline: Connection) -> None:
    def die_with_the_worker() -> None:
        wait([lifeline])
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)  # the main thread may be waiting in a collective

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the worker to handle
    threading.Thread(target=die_with_the_worker).start()
    try:
        kind, arguments = calls.recv()
        served = kind(*arguments)
        calls.send(None)
        while True:
            method, arguments = calls.recv()
            try:
                calls.send(getattr(served, method)(*arguments))
            except StartupError as error:
                calls.send(StartupError(str(error)))
    except (EOFError, ConnectionError):
        pass
    except StartupError as error:
        calls.send(StartupError(str(error)))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])), Connection(int(sys.argv[3])))
