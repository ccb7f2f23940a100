"""How blocks leave and enter a worker with stages.

They travel whole, in the layout of a worker with one rank, so any two layouts can pair and share tiers. The worker's
own process joins each block from its stages' layers, and splits it again.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.layout import block_shape
from baton.engine.cpu.runner import CpuRunner
from baton.engine.kv.cpu import fill
from baton.engine.kv.regions import Regions
from baton.engine.kv.transfer import KvMover, Received, batches_of, outlast_cancels
from baton.engine.runner import Fence
from baton.errors import TransferError
from baton.models.caches import Cache
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import dtype_name, rank_block_shape
from baton.v1.stages_pb2 import StageBlocks
from baton.worker.backend import KvOffer, RemoteKv


class StagePool(Protocol):
    """One stage's layers of a cache. The contents are those of each block, one after another."""

    async def read(self, block_ids: list[int]) -> bytes: ...

    async def write(self, block_ids: list[int], contents: bytes) -> None: ...


@dataclass(frozen=True)
class LocalPool:
    """A `StagePool` in this process."""

    mover: KvMover

    async def read(self, block_ids: list[int]) -> bytes:
        read = self.mover.offer(block_ids, may_copy=False).read
        assert read
        async with aclosing(read(0, len(block_ids))) as blocks:
            return b"".join([block.tobytes() async for block in blocks])

    async def write(self, block_ids: list[int], contents: bytes) -> None:
        await self.mover.receive(_Contents(np.frombuffer(contents, np.uint8).reshape(len(block_ids), -1)), 0, block_ids)


@dataclass(frozen=True)
class _Contents:
    """Blocks that have come already. It is a `RemoteKv`, so a mover reads it as it reads a peer."""

    blocks: np.ndarray  # [blocks, bytes]
    opaque: bytes = b""

    async def fetch(self, first_block: int, targets: list[np.ndarray], layout: str) -> None:
        for target, block in zip(targets, self.blocks[first_block:], strict=False):
            target.reshape(-1).view(np.uint8)[:] = block

    def held(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class RemotePool:
    """A `StagePool` in another stage's process."""

    stub: Any
    cache: int  # among that stage's

    async def read(self, block_ids: list[int]) -> bytes:
        return await self._call(self.stub.ReadBlocks, StageBlocks(cache=self.cache, block_ids=block_ids))

    async def write(self, block_ids: list[int], contents: bytes) -> None:
        await self._call(self.stub.WriteBlocks, StageBlocks(cache=self.cache, block_ids=block_ids, contents=contents))

    async def _call(self, method: Any, request: StageBlocks) -> bytes:
        try:
            contents: bytes = (await asyncio.to_thread(method, request)).contents
        except (grpc.RpcError, ValueError) as error:  # a closed channel raises the second
            raise TransferError("a stage of the worker does not answer") from error
        return contents


class CachePart(NamedTuple):
    layers: list[int]  # of the whole cache
    pool: StagePool


class StagesMover:
    """Copies the blocks of one cache between whole blocks and the stages that have its layers. It is a `KvMover`."""

    def __init__(
        self, cache: Cache, config: EngineConfig, layout: str, parts: list[CachePart], fence: Callable[[], Fence]
    ) -> None:
        self._config = config
        self._layout = layout
        self._parts = parts
        self._fence = fence
        # The layers are the second axis of a block in both layouts.
        self._shape = block_shape(cache) if layout == CpuRunner.kv_layout else rank_block_shape(cache, 1)
        self._dtype = numpy_dtype(dtype_name(cache, config))
        block_bytes = math.prod(self._shape) * self._dtype.itemsize
        self.regions = Regions(layout, [], [], cache.num_blocks, 1, block_bytes)  # no peer can read it directly

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            for _, some in batches_of(block_ids[first:stop], self.regions.block_bytes):
                blocks = np.empty((len(some), *self._shape), self._dtype)
                await _all(self._read_part(part, some, blocks) for part in self._parts)
                for block in blocks:
                    yield block

        return KvOffer(b"", len(block_ids), self._layout, read)

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        await asyncio.to_thread(self._fence())  # a step that was sent before the blocks were freed may still use them
        is_shared = False
        for start, some in batches_of(block_ids, self.regions.block_bytes):
            blocks = np.empty((len(some), *self._shape), self._dtype)
            if self._layout == CpuRunner.kv_layout:
                is_shared = (await fill(kv, first_block + start, list(blocks), self._config)).shared
            else:
                await kv.fetch(first_block + start, list(blocks), self._layout)
            await _all(pool.write(some, blocks[:, :, layers].tobytes()) for layers, pool in self._parts)
        return Received(len(block_ids) * self.regions.block_bytes, is_shared)

    async def _read_part(self, part: CachePart, block_ids: list[int], blocks: np.ndarray) -> None:
        shape = len(block_ids), self._shape[0], len(part.layers), *self._shape[2:]
        blocks[:, :, part.layers] = np.frombuffer(await part.pool.read(block_ids), self._dtype).reshape(shape)


async def _all(calls: Iterable[Awaitable[None]]) -> None:
    """Make the calls at once. Even after an error or a cancel, this ends only when none can write any more."""
    ended = asyncio.gather(*calls, return_exceptions=True)
    await outlast_cancels(ended)
    for error in ended.result():
        if error:
            raise error
