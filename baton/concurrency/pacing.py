"""Send a batch of any size without having a request refused."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.errors import OverloadedError

T = TypeVar("T")

DEFAULT_CONCURRENCY = 256  # enough to fill a worker's steps, and well below a router's queue


class Pacer:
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
