"""The controller's calls to Ray's head (the GCS), which must not hold up its event loop.

With Redis behind it, the head can be away for minutes and come back with all that it knew. Calls to actors do not pass
through it. But Ray's functions for keys, nodes, placement groups and the lives of actors block until it is back.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_S = 2  # the head answers in milliseconds, and workers wait several times as long for the controller's checks


class Head:
    """Makes the calls one after another in a thread of its own, so they take effect in the order they were asked for.

    Only the controller's event loop calls it.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._open_since: deque[float] = deque()  # when each call that has not ended was asked for, oldest first
        threading.Thread(target=self._make_calls, name="baton-head", daemon=True).start()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Wait for the call, but only until the oldest open call is `_PATIENCE_S` old. The call goes on after that.

        So however long the head is away, and however many calls pile up, the caller loses that time only once.
        """
        future = self.submit(function)
        wait([future], _PATIENCE_S - self._delay_s)
        return future

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Begin the call, and wait for nothing. It cannot be cancelled, because later calls may rely on it."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._open_since.append(time.monotonic())
        self._calls.put((function, future))
        return future

    def is_away(self) -> bool:
        """Tell whether the head has left a call unanswered. The control loop makes one at least every second."""
        return self._delay_s > _PATIENCE_S

    @property
    def _delay_s(self) -> float:
        try:
            return time.monotonic() - self._open_since[0]
        except IndexError:  # the thread may end the last call at any moment
            return 0

    def _make_calls(self) -> None:
        while True:
            function, future = self._calls.get()
            try:
                result = function()
            except Exception as error:
                logger.warning("a call to Ray's head failed: %s", error)  # its caller may have stopped waiting
                self._open_since.popleft()
                future.set_exception(error)
            else:
                self._open_since.popleft()
                future.set_result(result)


async def result_of(future: Future[T]) -> T:
    """Wait for a call of `Head`. If it has ended, no other task runs meanwhile."""
    return future.result() if future.done() else await asyncio.wrap_future(future)
