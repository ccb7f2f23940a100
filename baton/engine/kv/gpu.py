"""How blocks leave and enter a pool on GPUs, on streams of their own, while steps go on.

Rank 0 maps every rank's pool and does all copies. On one host it maps its peer's pools too, and copies
from device to device. Otherwise blocks pass through pinned memory and gRPC, with all their heads together.
"""

import asyncio
import logging
import math
import uuid
import weakref
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
import torch

from baton.engine.kv.regions import RANK_LAYOUT, Regions
from baton.engine.kv.transfer import Received, to_the_end
from baton.engine.torch.gpu.driver import Copy, DriverError, Mapping, start_copies
from baton.engine.torch.runner import TorchRunner
from baton.errors import StartupError, TransferError
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import Shard, dtype_name, overlaps
from baton.worker.backend import KvOffer, RemoteKv

logger = logging.getLogger(__name__)

KV_LAYOUT = RANK_LAYOUT
_STAGED_BYTES = 2**24  # of pinned memory, for each transfer
_LINGER_S = 2.0  # mapping a pool is slow, but a mapping keeps a stopped peer's memory from being freed
_HOST = Path("/proc/sys/kernel/random/boot_id")

_in_this_process: "weakref.WeakValueDictionary[str, GpuMover]" = weakref.WeakValueDictionary()


class _PoolHandles(NamedTuple):
    """The opaque part of a KV source."""

    host: str
    pool_id: str
    handles: list[bytes]  # by rank
    block_ids: list[int]


class _Lane(NamedTuple):
    """Where one rank's pool is, and the stream that copies its blocks."""

    shard: Shard
    gpu: int
    address: int
    stream: torch.cuda.Stream


class GpuMover:
    """Owns the copy streams of one cache, and its mappings of other processes' pools. It is a `KvMover`."""

    def __init__(self, runner: TorchRunner, index: int) -> None:
        spec = runner.spec
        self._handles = runner.pool_handles(index)
        self._num_heads = spec.caches[index].layers[0].kept.num_heads
        self._dtype = numpy_dtype(dtype_name(spec.caches[index], spec.config))
        self._head_shape = spec.pool_shape(index)[2:]
        self._head_bytes = math.prod(self._head_shape) * self._dtype.itemsize
        self._direct = spec.config.kv_transport == "auto"
        self._host = _HOST.read_text()
        self._id = uuid.uuid4().hex
        self._ranks: list[Mapping] = []
        self._lanes: list[_Lane] = []
        for rank, (device, handle) in enumerate(zip(spec.devices, self._handles, strict=True)):
            gpu = torch.device(device).index
            if rank and handle is None:
                raise StartupError("--tensor-parallel-size needs GPUs whose memory processes can share")
            if rank and handle:
                self._ranks.append(Mapping(gpu, handle))
            address = self._ranks[-1].address if rank else runner.rank.pools[index].data_ptr()
            self._lanes.append(_Lane(Shard(rank, len(spec.devices)), gpu, address, torch.cuda.Stream(gpu)))
        self.regions = Regions(
            layout=RANK_LAYOUT,
            addresses=[lane.address for lane in self._lanes],
            gpus=[lane.gpu for lane in self._lanes],
            num_blocks=spec.caches[index].num_blocks,
            num_heads=self._num_heads,
            head_bytes=self._head_bytes,
        )
        self._peers: dict[tuple[int, bytes], Mapping] = {}
        self._unreachable: set[str] = set()
        self._forgetting: asyncio.TimerHandle | None = None
        _in_this_process[self._id] = self

    def close(self) -> None:
        _in_this_process.pop(self._id, None)
        self._peers.clear()
        self._ranks.clear()

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            staged = self._stage(stop - first)
            for start in range(first, stop, len(staged)):
                some = block_ids[start : min(start + len(staged), stop)]
                inward = self._from_host(staged, some)
                copies = [[(source, target, size) for target, source, size in each] for each in inward]
                await to_the_end(partial(self._copy, copies, inward=False))
                for block in staged[: len(some)]:
                    yield block

        handles = [handle for handle in self._handles if handle]
        opaque = b""
        if self._direct and handles:
            opaque = msgpack.packb(_PoolHandles(self._host, self._id, handles, block_ids))
        return KvOffer(opaque, len(block_ids), KV_LAYOUT, read)

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        source = _PoolHandles(*msgpack.unpackb(kv.opaque)) if self._direct and kv.opaque else None
        num_bytes = len(block_ids) * self.regions.block_bytes
        if source and source.host == self._host and source.pool_id not in self._unreachable:
            try:
                async with kv.held():
                    await to_the_end(partial(self._pull, source, first_block, block_ids))
                return Received(num_bytes, shared=True)
            except (DriverError, MemoryError) as error:
                logger.warning("cannot read the context worker's GPU directly, so its KV comes over gRPC: %s", error)
                self._unreachable.add(source.pool_id)
            finally:
                self._forget_peers_later()
        staged = self._stage(len(block_ids))
        for start in range(0, len(block_ids), len(staged)):
            some = block_ids[start : start + len(staged)]
            await kv.fetch(first_block + start, list(staged[: len(some)]), KV_LAYOUT)
            await to_the_end(partial(self._copy, self._from_host(staged, some), inward=True))
        return Received(num_bytes, shared=False)

    def _stage(self, num_blocks: int) -> np.ndarray:
        """Return pinned memory for as many of the blocks as `_STAGED_BYTES` hold, and for at least one."""
        block_bytes = self.regions.block_bytes
        count = max(min(num_blocks, _STAGED_BYTES // block_bytes), 1)
        memory = torch.empty(count * block_bytes, dtype=torch.uint8, pin_memory=True)
        return memory.numpy().view(self._dtype).reshape(count, self._num_heads, *self._head_shape)

    def _from_host(self, staged: np.ndarray, block_ids: list[int]) -> list[list[Copy]]:
        """Return each rank's copies from staged blocks, which lie like the pool of a worker with one rank."""
        pairs = list(enumerate(block_ids))
        return [self.regions.copies(lane.shard.rank, {0: staged.ctypes.data}, 1, pairs) for lane in self._lanes]

    def _pull(self, source: _PoolHandles, first_block: int, block_ids: list[int]) -> None:
        """Copy blocks straight from a peer's GPUs on this host. This blocks, so it runs in a thread."""
        theirs = source.block_ids[first_block:][: len(block_ids)]
        degree = len(source.handles)
        if len(theirs) != len(block_ids):
            raise TransferError("the KV source has fewer blocks than the prompt")
        block_bytes = Shard(0, degree).count(self._num_heads) * self._head_bytes
        neighbour = _in_this_process.get(source.pool_id)
        pairs = list(zip(theirs, block_ids, strict=True))
        copies = []
        in_use = []  # this keeps the mappings until the copy is done
        for lane in self._lanes:
            addresses = {}
            for rank, *_ in overlaps(self._num_heads, lane.shard, degree):
                if neighbour:  # CUDA maps no memory of the same process
                    addresses[rank] = neighbour._lanes[rank].address
                    continue
                key = lane.gpu, source.handles[rank]
                in_use.append(mapping := self._peers.get(key) or self._peers.setdefault(key, Mapping(*key)))
                if not 0 <= min(theirs) <= max(theirs) < mapping.num_bytes // block_bytes:
                    raise TransferError("a block lies outside the context worker's pool")
                addresses[rank] = mapping.address
            copies.append(self.regions.copies(lane.shard.rank, addresses, degree, pairs))
        self._copy(copies, inward=True)

    def _copy(self, copies: list[list[Copy]], inward: bool) -> None:
        """Make each rank's copies, and wait for them."""
        if inward:  # a step that was launched before the blocks were freed may still use them
            for lane in self._lanes:
                lane.stream.wait_stream(torch.cuda.default_stream(self._lanes[0].gpu))
        try:
            for lane, each in zip(self._lanes, copies, strict=True):
                start_copies(lane.gpu, lane.stream.cuda_stream, each)
        finally:
            for lane in self._lanes:
                lane.stream.synchronize()

    def _forget_peers_later(self) -> None:
        """Unmap the peers' pools after a pause in the transfers. A copy that is under way keeps its own mappings."""
        loop = asyncio.get_running_loop()
        if self._forgetting:
            self._forgetting.cancel()
        self._forgetting = loop.call_later(_LINGER_S, loop.run_in_executor, None, self._peers.clear)
