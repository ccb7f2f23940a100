"""What the backend asks of a mover, on any device."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from baton.worker.backend import KvOffer, RemoteKv


@dataclass(frozen=True)
class Received:
    num_bytes: int
    shared: bool  # read from the peer's memory, and not through a socket


class KvMover(Protocol):
    """Its methods run on the event loop, while the engine leaves the blocks alone."""

    def offer(self, block_ids: list[int]) -> KvOffer: ...

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        """Fill the blocks, or raise a `BatonError`. Nothing writes to them after this ends, even by a cancel."""


async def to_the_end(copy: Callable[[], None]) -> None:
    """Run a copy in a thread. Even a cancel waits for it, because its target is freed next."""
    running = asyncio.get_running_loop().run_in_executor(None, copy)
    try:
        await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
