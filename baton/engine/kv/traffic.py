"""All KV that enters or leaves a worker's pools: to and from its peers, and its tiers."""

import logging
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.engine.core.tables import Wanted
from baton.engine.kv.mover import KvMover, Movers
from baton.engine.kv.nixl import Link, NixlMover
from baton.engine.kv.tiers.stack import Tiers
from baton.engine.runner import Runner
from baton.errors import BatonError
from baton.requests.builder import Request
from baton.worker.backend import PeerKv, RemoteKv

logger = logging.getLogger(__name__)

_COUNTERS = (
    *("kv_bytes_received", "kv_bytes_shared", "kv_bytes_nixl", "kv_bytes_early"),
    *("failed_transfers", "broken_early_transfers"),
)


class Source(NamedTuple):
    """The KV of a sequence's first tokens. `fill` returns whether it came; if not, the engine computes it."""

    num_tokens: int
    fill: Callable[[list[Wanted]], Awaitable[bool]]


class Traffic:
    """Owns the movers, the tiers, NIXL's link and their counters. Only `close` is not for the event loop."""

    def __init__(
        self, runner: Runner, movers: list[KvMover], config: EngineConfig, arithmetic: Arithmetic, host: str
    ) -> None:
        self.arithmetic = arithmetic
        has_tiers = config.kv_offloading_size or config.kv_cache_dir
        self._new_tiers = partial(Tiers, config, caches=runner.caches, movers=movers)
        self.tiers = self._new_tiers(arithmetic.storage_key) if has_tiers else None
        self._link = Link([mover.regions for mover in movers], host) if config.kv_transport == "nixl" else None
        if self._link:
            movers = [NixlMover(mover, self._link, runner.fence) for mover in movers]
        self._movers = Movers(movers, runner.caches, config.kv_transport)
        self.offer = self._movers.offer
        self._counters = Counter(dict.fromkeys(_COUNTERS, 0))

    def rename(self, arithmetic: Arithmetic) -> None:
        """For new weights, with empty pools. The caller closes the old tiers, and starts the new ones."""
        self.arithmetic = arithmetic
        if old := self.tiers:
            self.tiers = self._new_tiers(arithmetic.storage_key)
            self.tiers.counters = old.counters

    def close(self) -> None:
        if self._link:
            self._link.close()

    def stats(self) -> dict[str, int]:
        return {**self._counters, **(self.tiers.counters if self.tiers else {})}

    def from_peer(self, request: Request, kv: PeerKv, num_tokens: int) -> Source:
        self._check_arithmetic(kv)
        return Source(num_tokens, partial(self._fill, request, kv, num_tokens))

    async def receive_parts(self, kv: PeerKv, wanted: Wanted, came: Callable[[range], object]) -> None:
        """Fill the first cache's blocks from an early source, as far as it gets."""
        self._check_arithmetic(kv)
        try:
            await self._receive_parts(kv, wanted, came)
        except BatonError as error:
            logger.info("an early transfer broke off, so the handoff brings the rest: %s", error)
            self._counters["broken_early_transfers"] += 1
            raise

    async def _receive_parts(self, kv: PeerKv, wanted: Wanted, came: Callable[[range], object]) -> None:
        start = 0
        async with aclosing(kv.parts()) as parts:
            async for part, num_blocks in parts:
                places = range(max(start, wanted.first), start + num_blocks)
                if places and (block_ids := wanted.block_ids[places.start - wanted.first :][: len(places)]):
                    num_bytes = await self._receive(part, 0, [Wanted(0, places.start - start, block_ids)])
                    self._counters["kv_bytes_early"] += num_bytes
                    came(places[: len(block_ids)])
                start += num_blocks

    def _check_arithmetic(self, kv: PeerKv) -> None:
        if kv.arithmetic != self.arithmetic:
            self.arithmetic = replace(self.arithmetic, foreign_kv=uuid.uuid4().hex)
            if self.tiers:
                self.tiers.stop_writing()

    async def _fill(self, request: Request, kv: RemoteKv, num_tokens: int, wanted: list[Wanted]) -> bool:
        try:
            await self._receive(kv, num_tokens, wanted)
        except BatonError as error:
            logger.warning("request %s: a KV transfer failed, so the prompt is computed again: %s", request.id, error)
            self._counters["failed_transfers"] += 1
            return False
        return True

    async def _receive(self, kv: RemoteKv, num_tokens: int, wanted: list[Wanted]) -> int:
        received = await self._movers.receive(kv, num_tokens, wanted)
        for each in received:
            size = each.num_bytes
            self._counters.update(
                kv_bytes_received=size, kv_bytes_shared=size * each.shared, kv_bytes_nixl=size * each.by_nixl
            )
        return sum(each.num_bytes for each in received)
