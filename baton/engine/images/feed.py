"""Brings one job the tiles that it wants."""

import asyncio
from collections.abc import Callable

import numpy as np

from baton.concurrency import BackgroundTasks
from baton.engine.images.encoding import TileEncoding
from baton.engine.images.turns import Claimant
from baton.errors import BatonError
from baton.requests.builder import Request
from baton.transport.rpc import as_baton_error

Deliver = Callable[[int, np.ndarray | BatonError], object]  # takes a tile, and its embeddings or why it has none


class TileFeed:
    """Owns a task for each tile that a job wants. Use it on the event loop."""

    def __init__(self, encoding: TileEncoding, request: Request, job_id: int, deliver: Deliver) -> None:
        self._encoding = encoding
        self._request = request
        self._job_id = job_id
        self._deliver: Deliver | None = deliver  # None once it is closed
        self._claimant: Claimant | None = None
        self._tasks = BackgroundTasks()
        self._wanted: dict[int, asyncio.Task[None]] = {}  # by tile, also once it has been delivered

    def follow(self, wanted: frozenset[int]) -> None:
        """Start on the tiles that are newly wanted, and give up those that no longer are.

        A tile that is with the encoder goes on into the cache. A preempted job will want it again, and it may have
        taken minutes already.
        """
        if self._deliver is None:
            return
        for tile in self._wanted.keys() - wanted:
            task = self._wanted.pop(tile)
            if not self._encoding.is_with_encoder(self._request, self._request.image_spans[tile]):
                task.cancel()
        for tile in sorted(wanted - self._wanted.keys()):
            if self._claimant is None:  # the tiles before this one are in the prefix cache
                num_tiles = len(self._request.image_spans) - tile
                self._claimant = Claimant(self._request.params.priority, self._job_id, num_tiles)
            self._wanted[tile] = self._tasks.spawn(self._bring(tile, self._claimant, self._deliver))

    def close(self) -> None:
        """Give up every tile, even those that the engine asks for before it hears of the job's end."""
        for task in self._tasks:
            task.cancel()
        self._wanted.clear()
        self._deliver = None  # it refers to the job, which refers to this feed

    async def _bring(self, tile: int, claimant: Claimant, deliver: Deliver) -> None:
        request = self._request
        try:
            deliver(tile, await self._encoding.embeddings_of(request, request.image_spans[tile], claimant))
        except Exception as error:
            deliver(tile, as_baton_error(error, f"an image of request {request.id}"))
