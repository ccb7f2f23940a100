"""How a handoff's blocks leave one worker's pool and enter another's."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from baton.config import EngineConfig
from baton.engine.backend import KvOffer, RemoteKv
from baton.engine.models.cpu import CpuRunner
from baton.engine.shared_pool import PoolReader, SharedPool


@dataclass(frozen=True)
class Received:
    num_bytes: int
    shared: bool  # read from the peer's memory, and not through a socket


class KvMover(Protocol):
    """Its methods run on the event loop, while the engine leaves the blocks alone."""

    def offer(self, block_ids: list[int]) -> KvOffer: ...

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        """Fill the blocks, or raise a `BatonError`. Nothing writes to them after this ends, even by a cancel."""


class HostMover:
    """For the compiled CPU model's pool."""

    def __init__(self, runner: CpuRunner, config: EngineConfig, pool: SharedPool | None) -> None:
        self._runner, self._config, self._pool = runner, config, pool

    def offer(self, block_ids: list[int]) -> KvOffer:
        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            for block_id in block_ids[first:stop]:
                yield self._runner.block(block_id)

        opaque = self._pool.describe(block_ids) if self._pool else b""
        return KvOffer(opaque, len(block_ids), self._runner.kv_layout, read)

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        targets = [self._runner.block(block_id) for block_id in block_ids]
        return await fill(kv, first_block, targets, self._config)


async def fill(kv: RemoteKv, first_block: int, targets: list[np.ndarray], config: EngineConfig) -> Received:
    """Read blocks in the compiled model's layout: from the peer's memory where possible, or else over gRPC."""
    reader = PoolReader.find(kv.opaque) if config.kv_transport == "auto" else None
    if reader:
        async with kv.held():
            await to_the_end(partial(reader.read, first_block, targets))
    else:
        await kv.fetch(first_block, targets, CpuRunner.kv_layout)
    return Received(len(targets) * targets[0].nbytes, shared=reader is not None)


async def to_the_end(copy: Callable[[], None]) -> None:
    """Run a copy in a thread. Even a cancel waits for it, because its target is freed next."""
    running = asyncio.get_running_loop().run_in_executor(None, copy)
    try:
        await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
