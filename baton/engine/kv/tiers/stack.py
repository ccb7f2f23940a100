"""Decides what is written to a worker's tiers, and when loading from them beats computing.

The engine reports the blocks that are worth keeping, and `keep` writes them in the background without holding them.
Before a job is submitted, `find` tells how many of its tokens the tiers have. `load` then fills the job's `KvImport`.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import TypeVar

import numpy as np

from baton.concurrency import Mailbox
from baton.config import EngineConfig
from baton.engine.core.blocks import CachedBlock
from baton.engine.core.pace import Pace
from baton.engine.core.tables import Wanted
from baton.engine.kv.tiers.stores import Changed, DiskStore, HostStore, Store
from baton.engine.kv.transfer import KvMover, to_the_end
from baton.engine.runner import Fence
from baton.errors import TransferError
from baton.models.caches import IN_TIER, Cache, block_name, resume_point
from baton.requests.builder import Request, extend_hashes
from baton.requests.images import tiles_in

logger = logging.getLogger(__name__)

T = TypeVar("T")

GIB = 2**30
_WARNING_PAUSE_S = 60
_FIND_TIMEOUT_S = 2  # a folder on a network may hang
_BATCH_BYTES = 2**20  # small blocks are written together, since a folder's lock costs more than a file
_QUICKLY_COPIED_BYTES = 2**20  # a larger block is copied in a thread, so that it does not hold up the event loop
# Each declined load scales its store's measured time by this, so that a store that was slow once is tried again.
_DECLINED_DECAY = 0.95


@dataclass(frozen=True)
class Found:
    """The pools and the tiers together have a sequence's first `num_tokens` tokens."""

    num_tokens: int
    hashes: list[bytes]
    slowest: str  # the kind of store


class Tiers:
    """Owns the stores and their threads. Use it on the event loop. No step ever waits for it."""

    def __init__(self, config: EngineConfig, arithmetic: str, caches: tuple[Cache, ...], movers: list[KvMover]) -> None:
        self._block_size = config.block_size
        self._caches = caches
        self._movers = movers
        self._stores: list[Store] = []  # the quickest first
        self._batch_bytes = _BATCH_BYTES
        if size := config.kv_offloading_size:
            self._stores.append(HostStore(int(size * GIB), partial(self._store_changed, HostStore.kind)))
        if folder := config.kv_cache_dir:
            limit_bytes = int(config.kv_cache_dir_size * GIB)
            self._batch_bytes = min(_BATCH_BYTES, limit_bytes // 100)  # another writer's listing may miss a batch
            self._stores.append(
                DiskStore(folder, arithmetic, limit_bytes, partial(self._store_changed, DiskStore.kind))
            )
        self._names: dict[str, set[bytes]] = {store.kind: set() for store in self._stores}
        self._paces = {kind: Pace() for kind in self._names}  # of loads; a small one is nearly all waiting
        names = [f"{kind}_blocks_{what}" for kind in self._names for what in ("written", "loaded")]
        self.counters = Counter(dict.fromkeys([*names, "tier_misses", "tier_loads_declined", "tier_backlog"], 0))
        self._backlog: Mailbox[tuple[list[tuple[int, CachedBlock]], Fence]] = Mailbox()
        self._writer = ThreadPoolExecutor(1, "baton-tier-writer")
        self._readers = ThreadPoolExecutor(2, "baton-tier-reader")
        self._finder = ThreadPoolExecutor(1, "baton-tier-finder")
        self._writes = True
        self._warned_at = -math.inf

    def start(self, changed: Changed) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed = changed
        self._writing = asyncio.create_task(self._write_behind())

    async def close(self) -> None:
        """Stop the threads. Blocks that have not been written yet are dropped."""
        self._writes = False
        self._backlog.close()
        await self._writing
        for threads in (self._writer, self._readers, self._finder):
            threads.shutdown(wait=False)

    def keep(self, blocks: list[tuple[int, CachedBlock]], written: Fence) -> None:
        """Queue blocks for the tiers, each with its cache. The device has written them once `written` returns."""
        if self._writes:
            self.counters["tier_backlog"] += 1
            self._backlog.put([(blocks, written)])

    def stop_writing(self) -> None:
        """Write no more, because the pool has taken KV from a worker that computes other bits.

        Every block that is computed from that KV differs too, and the pool does not tell those from its own.
        """
        if self._writes:
            logger.warning("KV came from a worker that computes other bits, so this one writes no more to its tiers")
        self._writes = False

    async def find(
        self, tokens: Callable[[], list[int]], request: Request, pooled: Container[bytes], s_per_token: float | None
    ) -> Found | None:
        """Find how far the tiers take a sequence beyond the `pooled` blocks, if that beats computing at this pace."""
        try:
            finding = self._loop.run_in_executor(self._finder, self._find, tokens, request, pooled)
            found, num_pooled, num_bytes = await asyncio.wait_for(finding, _FIND_TIMEOUT_S)
        except TimeoutError:
            self.counters["tier_misses"] += 1
            return None
        if found.num_tokens <= num_pooled:
            return None
        if tiles_in(request.image_spans, num_pooled, found.num_tokens):  # the pace leaves out the cost of encoding
            return found
        pace = self._paces[found.slowest]
        if s_per_token and pace.seconds_for(num_bytes) > (found.num_tokens - num_pooled) * s_per_token:
            pace.scale_time(_DECLINED_DECAY)
            self.counters["tier_loads_declined"] += 1
            return None
        return found

    async def load(self, found: Found, wanted: list[Wanted]) -> bool:
        """Fill the wanted blocks of an import, and return whether all came."""
        start = time.perf_counter()
        num_bytes = 0
        try:
            for index, first, block_ids in wanted:
                if block_ids:
                    names = [self._name(found.hashes, index, at) for at in self._caches[index].live(found.num_tokens)]
                    source = _TierSource(names, self._stores, self._readers, self.counters)
                    num_bytes += (await self._movers[index].receive(source, first, block_ids)).num_bytes
        except TransferError:
            self.counters["tier_misses"] += 1
            return False
        if num_bytes:
            self._paces[found.slowest].note(time.perf_counter() - start, num_bytes)
        return True

    def _name(self, hashes: list[bytes], index: int, place: int) -> bytes:
        """Return the name of the block at a place in a sequence's table for the `index`-th cache."""
        return block_name(index, hashes[(place + 1) * self._caches[index].span // self._block_size - 1])

    def _find(
        self, tokens: Callable[[], list[int]], request: Request, pooled: Container[bytes]
    ) -> tuple[Found, int, int]:
        """Return what the tiers have, how many tokens the pools alone have, and the bytes to load."""
        hashes = extend_hashes([], tokens(), self._block_size, request.salt, request.image_spans)
        store_of: dict[bytes, Store | None] = {}  # the quickest that has each block
        per_block = self._caches[0].span // self._block_size
        num_leading = per_block * sum(1 for _ in takewhile(pooled.__contains__, hashes[per_block - 1 :: per_block]))

        def in_pool(index: int, length: int) -> bool:
            return block_name(index, hashes[length // self._block_size - 1]) in pooled

        def is_found(index: int, length: int) -> bool:
            # An import takes only its leading blocks from the pool.
            if index == 0 and length <= num_leading * self._block_size:
                return True
            name = block_name(index, hashes[length // self._block_size - 1])
            if name not in store_of:
                store_of[name] = next((store for store in self._stores if store.has(name)), None)
            return store_of[name] is not None

        limit = len(hashes) * self._block_size
        num_pooled = resume_point(self._caches, in_pool, 0, limit)
        num_tokens = resume_point(self._caches, is_found, 0, limit)
        num_bytes = 0
        slowest = self._stores[0]
        for index, cache in enumerate(self._caches):
            regions = self._movers[index].regions
            for store in filter(None, (store_of.get(self._name(hashes, index, at)) for at in cache.live(num_tokens))):
                num_bytes += regions.block_bytes
                slowest = max(slowest, store, key=self._stores.index)
        return Found(num_tokens, hashes, slowest.kind), num_pooled, num_bytes

    async def _write_behind(self) -> None:
        for store in self._stores:
            with self._warning():
                await self._in_writer(store.announce)
        async for batches in self._backlog:
            with self._warning():
                await self._write([each for blocks, _ in batches for each in blocks], batches[-1][1])
            self.counters["tier_backlog"] -= len(batches)

    async def _write(self, blocks: list[tuple[int, CachedBlock]], written: Fence) -> None:
        """Write the blocks that a store lacks, unless the pool has evicted them meanwhile. Then mark all as used.

        The pool reports a sequence's start last, so a store keeps the start longest.
        """
        names = [block_name(index, block.hash) for index, block in blocks]
        lacking: list[dict[bytes, CachedBlock]] = [{} for _ in self._caches]

        def find_lacking() -> None:
            written()
            for name, (index, block) in zip(names, blocks, strict=True):
                if self._writes and block.is_intact and not all(store.has(name) for store in self._stores):
                    lacking[index][name] = block

        def touch() -> None:
            for name in names:
                for store in self._stores:
                    store.touch(name)

        await self._in_writer(find_lacking)
        for mover, some in zip(self._movers, lacking, strict=True):
            if some and (read := mover.offer([block.id for block in some.values()], may_copy=False).read):
                async with aclosing(read(0, len(some))) as contents:
                    await self._write_in_batches(some, contents)
        await self._in_writer(touch)

    async def _write_in_batches(self, blocks: dict[bytes, CachedBlock], contents: AsyncIterator[np.ndarray]) -> None:
        batch: dict[bytes, np.ndarray] = {}
        num_bytes = 0  # evicted blocks count too, or copying many of them would hold up the loop
        for name, block in blocks.items():
            if not self._writes:
                return
            content = await anext(contents)
            copy = content.copy() if content.nbytes < _QUICKLY_COPIED_BYTES else await self._in_writer(content.copy)
            if block.is_intact:  # and so it was while it was copied
                batch[name] = copy
            num_bytes += content.nbytes
            if num_bytes >= self._batch_bytes:
                await self._in_writer(partial(self._put, batch))
                batch = {}
                num_bytes = 0
        await self._in_writer(partial(self._put, batch))

    def _put(self, batch: dict[bytes, np.ndarray]) -> None:
        if not batch:
            return
        for store in self._stores:
            with self._warning():
                self.counters[f"{store.kind}_blocks_written"] += store.write(batch)

    async def _in_writer(self, work: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._writer, work)

    @contextmanager
    def _warning(self) -> Iterator[None]:
        """Turn an error into a warning, of which there is at most one a minute."""
        try:
            yield
        except Exception as error:  # a full disk, or a GPU's pinned memory
            if time.monotonic() > self._warned_at + _WARNING_PAUSE_S:
                self._warned_at = time.monotonic()
                logger.warning("cannot keep KV in a tier, and serving goes on without: %s", error)

    def _store_changed(self, kind: str, changes: dict[bytes, bool]) -> None:
        """Tell the backend which blocks are now in some tier. A store calls this from any thread."""

        def note() -> None:
            for name, is_there in changes.items():
                (self._names[kind].add if is_there else self._names[kind].discard)(name)
            self._changed({name + IN_TIER: any(name in each for each in self._names.values()) for name in changes})

        self._loop.call_soon_threadsafe(note)


@dataclass(frozen=True)
class _TierSource:
    """One cache's blocks in the tiers. It is a `RemoteKv`, so a mover reads it as it reads a peer."""

    names: list[bytes]
    stores: list[Store]
    threads: ThreadPoolExecutor
    counters: Counter[str]
    opaque: bytes = b""

    async def fetch(self, first_block: int, targets: list[np.ndarray], layout: str) -> None:
        def read() -> None:
            for name, target in zip(self.names[first_block:], targets, strict=False):
                if (store := next((each for each in self.stores if each.read(name, target)), None)) is None:
                    raise TransferError("a block is gone from its tier, or damaged")
                self.counters[f"{store.kind}_blocks_loaded"] += 1

        await to_the_end(read, self.threads)

    def held(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()
