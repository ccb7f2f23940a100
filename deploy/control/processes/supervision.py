"""Calling a worker's or a router's process, and noticing when it has died or frozen."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from baton.concurrency import OpenCalls
from baton.deploy.control.processes.runtime import Actor
from baton.deploy.hosts.host import READY, STARTING, Activity, Host
from baton.errors import UnavailableError

H = TypeVar("H", bound=Host)
P = ParamSpec("P")
T = TypeVar("T")

# The routers avoid a worker after one `--worker-timeout` of silence. Replacing it costs more, and so waits for three.
TIMEOUTS_UNTIL_REPLACED = 3
_TICK_S = 0.25
_CHECK_INTERVAL_S = 1  # for a process that serves, because each check takes processor time from the model
_LOADING_PATIENCE_S = 60  # extra, for a process that imports or loads, which can hold the GIL for long
_LONGEST_BACKOFF_S = 30


class Process(Generic[H]):
    """A typed proxy for a host, as in `await process.call(WorkerHost.unload, epoch)`.

    It checks the process all the time. Once that has died or fallen silent, it sets `loss` and calls `on_loss`, and
    every call raises `UnavailableError`, even if the runtime has yet to notice.
    """

    def __init__(
        self, actor: Actor, worker_timeout_s: float, on_loss: Callable[[], None], is_ready: bool = False
    ) -> None:
        self.name = actor.name
        self.activity = READY if is_ready else STARTING
        self.loss: str | None = None  # why it is gone
        self.fell_silent = False  # if so, the fault may be its node's
        self.silent_s = 0.0  # how long the latest check has gone without an answer
        self._actor = actor
        self._patience_s = TIMEOUTS_UNTIL_REPLACED * worker_timeout_s
        self._on_loss = on_loss
        self._calls = OpenCalls()
        self._watching = asyncio.create_task(self._watch())

    async def call(self, method: Callable[Concatenate[H, P], T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        assert not keywords, "a host's methods take their arguments by position"
        if self.loss is not None:
            raise UnavailableError(self.loss)
        async with self._calls.new():
            return await self._actor.call(method, *arguments)

    def end(self, reason: str) -> None:
        """Kill the process, and end its open calls with `reason`."""
        if self.loss is not None:
            return
        self.loss = reason
        self._watching.cancel()
        self._actor.kill()
        self._calls.interrupt(reason)
        self._on_loss()

    async def _watch(self) -> None:
        try:
            while True:
                self.activity = await self._check()
                await asyncio.sleep(_CHECK_INTERVAL_S if self.activity == READY else _TICK_S)
        except Exception as error:
            self.end(str(error))

    async def _check(self) -> Activity:
        """Wait for one answer. Count ticks and not the clock's time, so a pause of the controller loses no process."""
        checking = asyncio.create_task(self._actor.call(Host.check))
        patience_s = self._patience_s
        if self.activity != READY:
            patience_s += _LOADING_PATIENCE_S
        try:
            num_ticks_left = round(patience_s / _TICK_S)
            while num_ticks_left:
                await asyncio.wait([checking], timeout=_TICK_S)
                if checking.done():
                    self.silent_s = 0.0
                    return checking.result()
                if not self._actor.is_held_up():
                    num_ticks_left -= 1
                    self.silent_s += _TICK_S
        finally:
            checking.cancel()
        self.fell_silent = True
        raise UnavailableError(f"it has been silent for {patience_s:g} s")


def backoff_s(num_failures: int) -> int:
    """Return how long to wait before the next try: no time at first, and then 1, 2, 4, 8, 16 and 30 s."""
    if num_failures == 0:
        return 0
    return min(1 << (num_failures - 1), _LONGEST_BACKOFF_S)


async def all_or_first_error(works: Iterable[Awaitable[T]]) -> list[T]:
    """Run all of `works` at once. The first error cancels the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def answers_of_the_living(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Wait for every call, and leave out those whose process was lost. Then raise the first other error."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException) and not isinstance(result, UnavailableError):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
