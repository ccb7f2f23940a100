"""How KV enters a worker's pools, and how it is offered from them.

All KV comes in as a `KvImport`, whether it is a handoff, a prefix from a generation worker, or a load from a tier:

1. The job is submitted with the number of tokens to import. The engine reserves their blocks, and leaves them alone.
2. If the source is still computing the prompt, `Transfers.follow` brings the blocks as they are ready, and moves the
   import's mark.
3. `KvImport.finish` brings all that is past the mark. If that fails, the engine computes the tokens.

All KV goes out under a lease: see `ctx_worker/service.py`. A mover does the copying, for one cache on one device.
"""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import msgpack
import numpy as np

from baton.config.arithmetic import Arithmetic
from baton.engine.core.tables import Wanted
from baton.engine.kv.regions import Regions
from baton.errors import BatonError
from baton.models.caches import Cache
from baton.requests.builder import Request
from baton.worker.backend import KvOffer, PeerKv, RemoteKv

logger = logging.getLogger(__name__)

_COUNTERS = (
    "kv_bytes_received",
    "kv_bytes_shared",
    "kv_bytes_nixl",
    "kv_bytes_early",
    "failed_transfers",
    "broken_early_transfers",
)
_BATCH_BYTES = 2**22  # copying this much holds up the event loop for about a millisecond

Fill = Callable[[list[Wanted]], Awaitable[bool]]  # writes blocks from one source, and returns whether all came


@dataclass
class KvImport:
    """The KV of a job's first `num_tokens` tokens, on its way into the blocks that the engine has reserved."""

    num_tokens: int
    fill: Fill | None = None  # an early import gets it with the handoff
    wanted: list[Wanted] = field(default_factory=list)  # the reserved blocks, by cache
    num_ready: int = 0  # the mark: so many blocks at the start of the first cache are here

    def missing_before(self, stop: int) -> Wanted:
        """Return the first cache's wanted blocks from the mark up to place `stop`.

        Say that places 0 and 1 were cached, and so places 2 to 9 are wanted. With the mark at 5, the blocks that are
        missing before place 8 are those of 5, 6 and 7.
        """
        cache, first, block_ids = self.wanted[0]
        start = max(first, self.num_ready)
        return Wanted(cache, start, block_ids[start - first : max(stop - first, 0)])

    async def finish(self) -> bool:
        """Bring every block that is still missing. Return whether all came."""
        assert self.fill
        of_first_cache, *others = self.wanted
        return await self.fill([self.missing_before(of_first_cache.first + len(of_first_cache.block_ids)), *others])


@dataclass(frozen=True)
class Received:
    num_bytes: int
    shared: bool  # read from the peer's memory, and not through a socket
    by_nixl: bool = False


class KvMover(Protocol):
    """Copies the blocks of one cache's pool. Its methods run on the event loop, while the engine leaves those alone."""

    regions: Regions

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
        """Describe blocks for a reader. The offer can have a `stage` only if it `may_copy`."""

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        """Fill the blocks, or raise a `BatonError`. Nothing writes to them after this ends, even by a cancel."""


class Transfers:
    """Owns the imports from other workers, their counters, and the record of which bits the pools hold.

    The backend calls it, on the event loop.
    """

    def __init__(self, movers: "Movers", arithmetic: Arithmetic, on_foreign_kv: Callable[[], None]) -> None:
        self.movers = movers
        self.arithmetic = arithmetic
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self._on_foreign_kv = on_foreign_kv

    def fill_from(self, request: Request, kv: PeerKv, num_tokens: int) -> Fill:
        """Return what brings blocks from a peer that has computed `num_tokens` of the request's tokens."""
        self._note_source(kv)
        return partial(self._fill, request, kv, num_tokens)

    async def follow(self, kv_import: KvImport, kv: PeerKv, on_mark: Callable[[int, int], None]) -> bool:
        """Bring the first cache's blocks while a peer computes them. Return whether its prompt was completed.

        `on_mark` hears the old and the new mark, each time that blocks have come.
        """
        self._note_source(kv)
        try:
            async with aclosing(kv.progress()) as progress:
                async for ready, num_blocks in progress:
                    missing = kv_import.missing_before(num_blocks)
                    if missing.block_ids:
                        num_bytes = await self._receive(ready, kv_import.num_tokens, [missing])
                        self.counters["kv_bytes_early"] += num_bytes
                        kv_import.num_ready = missing.first + len(missing.block_ids)
                        on_mark(missing.first, kv_import.num_ready)
        except BatonError as error:
            logger.info("an early transfer broke off, so the handoff brings the rest: %s", error)
            self.counters["broken_early_transfers"] += 1
            return False
        return True

    def _note_source(self, kv: PeerKv) -> None:
        if kv.arithmetic != self.arithmetic:
            self.arithmetic = replace(self.arithmetic, foreign_kv=uuid.uuid4().hex)
            self._on_foreign_kv()

    async def _fill(self, request: Request, kv: RemoteKv, num_tokens: int, wanted: list[Wanted]) -> bool:
        try:
            await self._receive(kv, num_tokens, wanted)
        except BatonError as error:
            logger.warning("request %s: a KV transfer failed, so the prompt is computed again: %s", request.id, error)
            self.counters["failed_transfers"] += 1
            return False
        return True

    async def _receive(self, kv: RemoteKv, num_tokens: int, wanted: list[Wanted]) -> int:
        """Bring blocks, and return their size in bytes."""
        received = await self.movers.receive(kv, num_tokens, wanted)
        for each in received:
            self.counters["kv_bytes_received"] += each.num_bytes
            if each.shared:
                self.counters["kv_bytes_shared"] += each.num_bytes
            if each.by_nixl:
                self.counters["kv_bytes_nixl"] += each.num_bytes
        return sum(each.num_bytes for each in received)


class Movers:
    """Joins the movers of a worker's caches. An offer numbers the live blocks of one cache after those of another.

    With 5 live blocks in the first cache and 2 in the second, the second cache's are blocks 5 and 6 of the offer.
    """

    def __init__(self, movers: list[KvMover], caches: tuple[Cache, ...], transport: str) -> None:
        self._movers = movers
        self._caches = caches
        self._transport = transport

    def offer(self, block_ids: list[list[int]], may_copy: bool) -> KvOffer:
        """Describe blocks of every cache, or of only the first ones."""
        offers = [mover.offer(each, may_copy) for mover, each in zip(self._movers, block_ids, strict=False)]

        async def read(first: int, stop: int) -> AsyncGenerator[np.ndarray, None]:
            for offer in offers:
                if offer.read and max(first, 0) < min(stop, offer.num_blocks):
                    async with aclosing(offer.read(max(first, 0), min(stop, offer.num_blocks))) as blocks:
                        async for block in blocks:
                            yield block
                first -= offer.num_blocks
                stop -= offer.num_blocks

        def stage() -> None:
            for each in stages:
                each()

        stages = [offer.stage for offer in offers if offer.stage]
        opaque = msgpack.packb([self._transport, [offer.opaque for offer in offers]])
        num_blocks = sum(map(len, block_ids))
        return replace(offers[0], opaque=opaque, num_blocks=num_blocks, read=read, stage=stage if stages else None)

    async def receive(self, kv: RemoteKv, num_tokens: int, wanted: list[Wanted]) -> list[Received]:
        """Fill blocks from the offer of a prompt of `num_tokens`. Workers with different transports use gRPC."""
        transport, opaques = msgpack.unpackb(kv.opaque)
        received = []
        for index, first, block_ids in wanted:
            if block_ids:
                opaque = opaques[index] if transport == self._transport else b""
                part = _OneCache(kv, opaque, sum(len(each.live(num_tokens)) for each in self._caches[:index]))
                received.append(await self._movers[index].receive(part, first, block_ids))
        return received


@dataclass(frozen=True)
class _OneCache:
    """One cache's part of an offer."""

    whole: RemoteKv
    opaque: bytes
    first_block: int

    async def fetch(self, first_block: int, targets: list[np.ndarray], layout: str) -> None:
        await self.whole.fetch(self.first_block + first_block, targets, layout)

    def held(self) -> AbstractAsyncContextManager[None]:
        return self.whole.held()


def batches_of(block_ids: list[int], block_bytes: int) -> Iterator[tuple[int, list[int]]]:
    """Yield as many blocks at a time as a mover should hold outside its pool, with the index of the first."""
    count = max(_BATCH_BYTES // block_bytes, 1)
    for start in range(0, len(block_ids), count):
        yield start, block_ids[start : start + count]


async def to_the_end(copy: Callable[[], object], executor: Executor | None = None) -> None:
    """Run a copy in a thread. Even a cancel waits for it, because its target is freed next."""
    await outlast_cancels(asyncio.get_running_loop().run_in_executor(executor, copy))


async def outlast_cancels(running: asyncio.Future[Any]) -> None:
    """Wait for a future. A cancel takes effect only once the future is done."""
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        running.exception()  # nobody wants it any more
        raise
