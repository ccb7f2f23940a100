"""Watching actors, giving up on them, and calling many at once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from typing import Any, TypeVar

from baton.concurrency import OpenCalls
from baton.deploy.control.runtime import Actor
from baton.deploy.hosts.host import READY
from baton.errors import UnavailableError

logger = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 3  # a process is replaced after this many times the silence that makes the routers avoid it
_CHECK_S = 0.25
_REST_S = 1  # between checks of a process that serves: each takes processor time from the model
_LOADING_S = 60  # more patience while a process imports or loads, which can hold the GIL for long
_LONGEST_BACKOFF_S = 30


class WatchedActor:
    """Once it is lost, its calls raise `UnavailableError`, even if the runtime has yet to notice."""

    def __init__(self, actor: Actor, worker_timeout_s: float, is_up: bool = False) -> None:
        self._actor = actor
        self.name = actor.name
        self._patience_s = PATIENCE * worker_timeout_s
        self._calls = OpenCalls()
        self._loss: str | None = None
        self.silent = False  # its node may be what is wrong
        self.stage = READY if is_up else ("starting", 0, 1)
        self._watching = asyncio.create_task(self._watch())

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._loss:
            raise UnavailableError(self._loss)
        async with self._calls.new():
            return await self._actor.call(method, *arguments)

    async def lost(self) -> str:
        await asyncio.wait([self._watching])
        return self._loss or ""

    def end(self, reason: str) -> None:
        if self._loss is None:
            self._loss = reason
            self._watching.cancel()
            self._actor.kill()
            self._calls.interrupt(reason)

    async def _watch(self) -> None:
        try:
            while True:
                self.stage = await self._check()
                await asyncio.sleep(_REST_S if self.stage[0] == "ready" else _CHECK_S)
        except Exception as error:
            self.end(str(error))

    async def _check(self) -> Any:
        """It counts ticks, so that a pause of the controller itself loses no process."""
        checking = asyncio.ensure_future(self.call("check"))
        checking.add_done_callback(lambda task: task.cancelled() or task.exception())
        patience_s = self._patience_s + _LOADING_S * (self.stage[0] != "ready")
        for _ in range(round(patience_s / _CHECK_S)):
            if (await asyncio.wait([checking], timeout=_CHECK_S))[0]:
                return checking.result()
        self.silent = True
        raise UnavailableError(f"it has been silent for {patience_s:g} s")


async def all_or_first_error(works: Iterable[Awaitable[T]]) -> list[T]:
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def keep_trying(name: str, start: Callable[[], Awaitable[None]]) -> None:
    for attempt in count():
        try:
            return await start()
        except Exception as error:  # the runtime's own too
            pause_s = min(2 ** min(attempt, 10), _LONGEST_BACKOFF_S)
            logger.error("%s did not start, and is tried again in %d s: %s", name, pause_s, error)
            await asyncio.sleep(pause_s)


async def answers_of_the_living(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Waits for all of them, then raises the first failure that is not a death."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException) and not isinstance(result, UnavailableError):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
