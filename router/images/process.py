"""The router's end of a preparing process."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from baton.errors import BatonError, StartupError, UnavailableError
from baton.images.messages import ImageError, Setup, Task, receive, send

T = TypeVar("T")

logger = logging.getLogger(__name__)

_START_TIMEOUT_S = 120
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # each of NumPy's threads would reserve memory under the cap
    "OMP_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


class ProcessLost(ImageError):
    """The process crashed or hung while it had an image. The image may not be to blame, so no cache keeps this."""


class Child:
    """One life of a preparing process. Its calls block."""

    def __init__(self) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.setblocking(True)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.images", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.pid = self._process.pid
        self.has_timed_out = False

    def set_up(self, setup: Setup) -> None:
        """Wait until the process is ready. A `StartupError` means that the settings are wrong."""
        try:
            with self._deadline(_START_TIMEOUT_S):
                send(self._connection, setup)
                answer, _ = receive(self._connection)
        except OSError:
            raise UnavailableError("the process that prepares images did not start") from None
        if "refusal" in answer:
            raise StartupError(f"the settings of the model's image processor cannot be used: {answer['refusal']}")

    def ask(self, task: Task, source: bytes, timeout_s: float) -> tuple[Any, bytes]:
        """Return a task's result and payload. An `OSError` means that the process had gone before it got the task."""
        with self._deadline(timeout_s):
            send(self._connection, task, source)
            receive(self._connection)
            try:
                answer, payload = receive(self._connection)
            except (OSError, ValueError):
                reason = f"took more than {timeout_s:g} s to prepare" if self.has_timed_out else "crashed its decoder"
                raise ProcessLost(reason) from None
        if "refusal" in answer:
            raise ImageError(answer["refusal"])
        return answer["result"], payload

    def kill(self) -> None:
        """End the process, and with it any call that waits for it. Any thread may do this."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.communicate()
        self._connection.close()

    @contextmanager
    def _deadline(self, timeout_s: float) -> Iterator[None]:
        def give_up() -> None:
            self.has_timed_out = True
            self.kill()

        timer = threading.Timer(timeout_s, give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


class PreparingProcess:
    """Owns a preparing process, which it replaces when that is lost, and the one thread that talks to it.

    Work waits for that thread in the order of its arrival. A request has only one image waiting at a time, so requests
    take turns, however many images each has.
    """

    def __init__(self, setup: Setup, timeout_s: float) -> None:
        self._setup = setup
        self.timeout_s = timeout_s
        self._thread = ThreadPoolExecutor(1, "baton-images")
        self._child: Child | None = None
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.pid if child else None

    def start(self) -> None:
        """Start the process in the background. If that fails, the next task tries again, and reports the error."""
        with suppress(RuntimeError):  # the router is closing
            self._thread.submit(self._running_child)

    async def in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` in the process's thread, where it may call `ask`. Work that has begun outlives a cancel."""
        if self._is_closed:
            raise UnavailableError("the router is shutting down")
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def ask(self, task: Task, source: bytes) -> tuple[Any, bytes]:
        """Return a task's result and payload. If the process dies, a new one tries the task once more.

        The image is seldom the cause: Linux ends this process first when the machine runs out of memory.
        """
        for is_last_try in False, True:
            child = self._running_child()
            try:
                return child.ask(task, source, self.timeout_s)
            except OSError:  # the process died while it was idle
                self._drop_child()
            except ProcessLost as loss:
                self._drop_child()
                if self._is_closed:
                    raise UnavailableError("the router is shutting down") from None
                logger.warning("an image %s, so the process that prepares images is replaced", loss)
                if is_last_try or child.has_timed_out:
                    self.start()
                    raise
        raise UnavailableError("the process that prepares images keeps dying")

    async def close(self) -> None:
        self._is_closed = True
        if child := self._child:
            child.kill()
        await asyncio.to_thread(self._thread.shutdown)
        self._drop_child()

    def _running_child(self) -> Child:
        if self._is_closed:
            raise UnavailableError("the router is shutting down")
        if self._child is None:
            try:
                self._child = Child()
                self._child.set_up(self._setup)
            except (BatonError, OSError) as error:
                self._drop_child()
                if not self._is_closed:
                    logger.warning("images cannot be prepared: %s", error)
                raise UnavailableError(f"images cannot be prepared now: {error}") from None
        return self._child

    def _drop_child(self) -> None:
        if self._child:
            self._child.close()
        self._child = None
