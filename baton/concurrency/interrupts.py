"""Ending a block of another task with an error, where a cancel would end the whole task without a cause."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

from baton.errors import UnavailableError

_POLL_S = 0.01


class Interruptible:
    """An async context, for one use."""

    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._error: Exception | None = None

    def interrupt(self, error: Exception) -> None:
        """The first error counts, even before the block is entered. After the block, nothing happens."""
        if self._error is None:
            self._error = error
            if self._timeout:
                self._timeout.reschedule(0)

    async def __aenter__(self) -> Self:
        if self._error:
            raise self._error
        self._timeout = await asyncio.timeout(None).__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        timeout = self._timeout
        self._timeout = None
        assert timeout
        try:
            await timeout.__aexit__(*exception)
        except TimeoutError:
            assert self._error
            raise self._error from None


class OpenCalls:
    """The blocks that wait for one thing, and would hang if it went away."""

    def __init__(self) -> None:
        self._calls: dict[object, Interruptible] = {}  # a block can be in it more than once

    def __len__(self) -> int:
        return len(self._calls)

    @contextmanager
    def including(self, call: Interruptible) -> Iterator[None]:
        self._calls[key := object()] = call
        try:
            yield
        finally:
            del self._calls[key]

    @asynccontextmanager
    async def new(self) -> AsyncIterator[None]:
        async with Interruptible() as call:
            with self.including(call):
                yield

    def interrupt(self, reason: str) -> None:
        for call in self._calls.values():
            call.interrupt(UnavailableError(reason))


async def until(condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    """Returns whether it came true in time. It polls, so it is for rare events such as a drain."""
    loop = asyncio.get_running_loop()
    start = loop.time()
    while not condition():
        if timeout_s is not None and loop.time() - start >= timeout_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True
