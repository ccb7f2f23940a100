"""How blocks leave and enter the compiled CPU model's pools.

On one Linux machine, a context worker with one rank keeps its pool in a memory file, which its peers read without
a socket.
"""

import math
import os
import uuid
import weakref
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

import msgpack
import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.layout import block_shape, head_axis
from baton.engine.cpu.runner import CpuRunner
from baton.engine.kv.regions import Regions
from baton.engine.kv.transfer import Received, batches_of, to_the_end
from baton.errors import TransferError
from baton.models.caches import Cache
from baton.models.tensors.sharding import Shard
from baton.worker.backend import KvOffer, RemoteKv


class CpuMover:
    """Copies the blocks of one cache's pool, which is a numpy array. It is a `KvMover`."""

    def __init__(self, blocks: np.ndarray, config: EngineConfig, pool: "SharedPool | None", head_axis: int = 0) -> None:
        self._blocks = blocks
        self._config = config
        self._pool = pool
        self.regions = _regions([blocks], head_axis, blocks[0].shape[head_axis])

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            for block_id in block_ids[first:stop]:
                yield self._blocks[block_id]

        offer = KvOffer(b"", len(block_ids), CpuRunner.kv_layout, read)
        if self._pool:
            return replace(offer, opaque=self._pool.describe(block_ids))
        if may_copy and self._config.kv_transport == "auto" and SharedPool.available:
            # This worker was loaded for generation, so its pool is no file. It copies the blocks into one.
            blocks = [self._blocks[block_id] for block_id in block_ids]
            copy = SharedPool(sum(block.nbytes for block in blocks))
            return replace(offer, opaque=copy.describe(list(range(len(blocks)))), stage=partial(copy.write, blocks))
        return offer

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        targets = [self._blocks[block_id] for block_id in block_ids]
        return await fill(kv, first_block, targets, self._config)


class CpuRanksMover:
    """Copies the blocks of one cache between the ranks' pools and whole blocks. It is a `KvMover`.

    A block travels with all its heads together, so that any two degrees can pair.
    """

    def __init__(self, pools: list[np.ndarray], cache: Cache, config: EngineConfig) -> None:
        self._pools = pools
        self._config = config
        self._shape = block_shape(cache)
        axis = head_axis(cache)
        num_heads = self._shape[axis]
        # Where each rank's heads lie in a whole block.
        self._heads = [(slice(None),) * axis + (Shard(rank, len(pools)).of(num_heads),) for rank in range(len(pools))]
        self.regions = _regions(pools, axis, num_heads)

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            block = np.empty(self._shape, self._pools[0].dtype)
            for block_id in block_ids[first:stop]:
                for pool, heads in zip(self._pools, self._heads, strict=True):
                    block[heads] = pool[block_id]
                yield block

        return KvOffer(b"", len(block_ids), CpuRunner.kv_layout, read)

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        is_shared = False
        for start, some in batches_of(block_ids, self.regions.block_bytes):
            blocks = list(np.empty((len(some), *self._shape), self._pools[0].dtype))
            is_shared = (await fill(kv, first_block + start, blocks, self._config)).shared
            for block_id, block in zip(some, blocks, strict=True):
                for pool, heads in zip(self._pools, self._heads, strict=True):
                    pool[block_id] = block[heads]
        return Received(len(block_ids) * self.regions.block_bytes, is_shared)


def _regions(pools: list[np.ndarray], axis: int, num_heads: int) -> Regions:
    """`axis` is that of the heads in a block."""
    block = pools[0][0]
    return Regions(
        layout=CpuRunner.kv_layout,
        addresses=[pool.ctypes.data for pool in pools],
        gpus=[],
        num_blocks=len(pools[0]),
        num_heads=num_heads,
        head_bytes=math.prod(block.shape[axis + 1 :]) * block.itemsize,
        num_runs=math.prod(block.shape[:axis]),
    )


async def fill(kv: RemoteKv, first_block: int, targets: list[np.ndarray], config: EngineConfig) -> Received:
    """Read blocks in the compiled model's layout: from the peer's memory where possible, or else over gRPC."""
    reader = PoolReader.find(kv.opaque) if config.kv_transport == "auto" else None
    if reader:
        async with kv.held():
            await to_the_end(partial(reader.read, first_block, targets))
    else:
        await kv.fetch(first_block, targets, CpuRunner.kv_layout)
    return Received(len(targets) * targets[0].nbytes, shared=reader is not None)


class SharedPool:
    """A file in memory. It has no path of its own, so it goes with this object and its mappings."""

    available = hasattr(os, "memfd_create")

    def __init__(self, num_bytes: int) -> None:
        self._name = f"baton-kv-{uuid.uuid4().hex}"
        self.file = os.memfd_create(self._name)
        self._close = weakref.finalize(self, os.close, self.file)
        os.ftruncate(self.file, num_bytes)

    def close(self) -> None:
        self._close()

    def write(self, blocks: list[np.ndarray]) -> None:
        with open(self.file, "wb", closefd=False) as pool:
            pool.writelines(block.reshape(-1).view(np.uint8).data for block in blocks)

    def describe(self, block_ids: list[int]) -> bytes:
        """Return what `PoolReader.find` needs to read these blocks."""
        packed: bytes = msgpack.packb([os.getpid(), self.file, self._name, block_ids])
        return packed


class PoolReader:
    """Reads blocks from another process's `SharedPool`, through that process's descriptor in /proc."""

    def __init__(self, path: str, block_ids: list[int]) -> None:
        self._path = path
        self._block_ids = block_ids

    @classmethod
    def find(cls, description: bytes) -> "PoolReader | None":
        """Return None if the pool is not on this machine, or is not this user's to read."""
        if not description:
            return None
        pid, file, name, block_ids = msgpack.unpackb(description)
        path = f"/proc/{int(pid)}/fd/{int(file)}"
        try:
            is_the_pool = name.startswith("baton-kv-") and os.readlink(path) == f"/memfd:{name} (deleted)"
        except OSError:
            return None
        return cls(path, block_ids) if is_the_pool else None

    def read(self, first_block: int, targets: list[np.ndarray]) -> None:
        try:
            with open(self._path, "rb", buffering=0) as pool:
                for block_id, target in zip(self._block_ids[first_block:][: len(targets)], targets, strict=True):
                    memory = target.reshape(-1).view(np.uint8).data
                    if os.preadv(pool.fileno(), [memory], block_id * target.nbytes) != target.nbytes:
                        raise ValueError("a block lies outside it")
        except (OSError, ValueError) as error:
            raise TransferError(f"cannot read the context worker's pool: {error}") from error
