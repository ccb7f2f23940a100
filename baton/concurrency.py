"""The few things that Baton adds to asyncio: cancel scopes, mailboxes, a pacer and work off the loop."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar

from baton.errors import OverloadedError, UnavailableError

T = TypeVar("T")

_POLL_S = 0.01

# Sizes are in characters, ids or bytes. Work of up to `SHORT` takes about a millisecond.
SHORT = 4096
LONG = 2**18
# Tokenizing a long text takes much memory, so few run at once, and ordinary prompts never wait behind them.
_ORDINARY_WORK = ThreadPoolExecutor(4, "ordinary-work")
_LONG_WORK = ThreadPoolExecutor(2, "long-work")


class CancelScope:
    """An `async with` block that can be ended early. Its task goes on after the block, where a cancel would end it.

    The scope can be entered again afterwards.
    """

    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None

    def cancel(self) -> None:
        """End the block at its next wait. Outside the block, nothing happens."""
        if self._timeout and self._timeout.when() is None:
            self._timeout.reschedule(0)

    async def __aenter__(self) -> Self:
        self._timeout = await asyncio.timeout(None).__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> bool:
        timeout = self._timeout
        self._timeout = None
        assert timeout
        try:
            await timeout.__aexit__(*exception)
        except TimeoutError:
            return True
        return False


class OpenCalls:
    """The calls that wait for one thing, and would hang if it went away."""

    def __init__(self) -> None:
        self._reasons: dict[CancelScope, str] = {}  # why each call was interrupted, if it was

    def __len__(self) -> int:
        return len(self._reasons)

    @asynccontextmanager
    async def new(self) -> AsyncIterator[None]:
        """Surround one call. If it is interrupted, it ends with an `UnavailableError`."""
        scope = CancelScope()
        self._reasons[scope] = ""
        try:
            async with scope:
                yield
                return
            raise UnavailableError(self._reasons[scope])
        finally:
            del self._reasons[scope]

    def interrupt(self, reason: str) -> None:
        for scope, earlier_reason in self._reasons.items():
            self._reasons[scope] = earlier_reason or reason
            scope.cancel()


async def until(condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    """Wait for a condition, and return whether it came true in time. This polls, so it is for rare events."""
    loop = asyncio.get_running_loop()
    start = loop.time()
    while not condition():
        if timeout_s is not None and loop.time() - start >= timeout_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True


class Mailbox(Generic[T]):
    """A queue for one reader, who takes all that has piled up. So a busy stream sends fewer, larger messages."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._closed = False
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, items: Iterable[T]) -> None:
        self._items += items
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self, error: BaseException | None = None) -> None:
        """The reader gets what is left, and then the error, if any."""
        if not self._closed:
            self._closed = True
            self._error = error
            self.put(())

    def __aiter__(self) -> "Mailbox[T]":
        return self

    async def __anext__(self) -> list[T]:
        while not self._items:
            if self._closed:
                raise self._error or StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        items = self._items
        self._items = []
        return items


class BackgroundTasks:
    """Keeps tasks that outlive the call which started them, since the event loop holds its tasks only weakly."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(list(self._tasks))


DEFAULT_CONCURRENCY = 256  # enough to fill a worker's steps, and well below a router's queue


class Pacer:
    """Sends a batch of any size without having a request refused."""

    def __init__(self, concurrency: int = DEFAULT_CONCURRENCY) -> None:
        self._open = asyncio.Semaphore(concurrency)

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        """Wait for a turn. If other clients have filled the queue, wait as long as the server asks."""
        async with self._open:
            while True:
                try:
                    return await call()
                except OverloadedError as error:
                    await asyncio.sleep(error.retry_after_s * random.uniform(0.5, 1.5))  # or all would return at once


async def run_sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do work whose cost grows with `size`: at once if it is short, and else in a thread, where no stream waits."""
    if size <= SHORT:
        return work(*arguments)
    threads = _LONG_WORK if size > LONG else _ORDINARY_WORK
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
