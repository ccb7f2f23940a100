"""A queue whose reader takes all that has piled up, so that a busy stream sends fewer, larger messages."""

import asyncio
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """For one reader, on one event loop."""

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
