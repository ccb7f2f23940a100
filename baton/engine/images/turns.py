"""Decides whose tile is pulled and encoded next.

A tile needs a *turn* from when its pixels are asked for until it is encoded, so a worker holds few tiles' pixels.
The turns go alternately to the oldest request and to the one with the fewest tiles, as a step's tokens do. So equal
requests are served in order, a single image passes an album, and a stream of single images does not starve the album.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle
from operator import attrgetter
from typing import NamedTuple

_TURNS_PER_REQUEST = 2  # one tile is encoded while the next one's pixels arrive
_TURNS = _TURNS_PER_REQUEST + 1  # so a request whose pixels are slow to come does not stop the others


class Claimant(NamedTuple):
    """A request that has tiles to encode."""

    priority: int  # a lower one goes first
    job_id: int  # in order of arrival
    num_tiles: int


class Turns:
    """Owns the turns, and the line of tiles that wait for one. Use it on the event loop."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], Claimant] = {}  # in order of arrival
        self._holding: dict[asyncio.Future[None], Claimant] = {}
        self._orders = cycle([attrgetter("priority", "job_id"), attrgetter("priority", "num_tiles", "job_id")])

    @asynccontextmanager
    async def taken_by(self, claimant: Claimant) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = claimant
        try:
            self._hand_out()
            await turn
            yield
        finally:
            self._waiting.pop(turn, None)
            self._holding.pop(turn, None)
            self._hand_out()

    def _hand_out(self) -> None:
        while len(self._holding) < _TURNS and (eligible := self._eligible()):
            first = min(eligible, key=next(self._orders))
            turn = eligible[first]
            self._holding[turn] = self._waiting.pop(turn)
            turn.set_result(None)

    def _eligible(self) -> dict[Claimant, asyncio.Future[None]]:
        """Return the first waiting tile of each request that may have another turn."""
        num_held = Counter(self._holding.values())
        eligible: dict[Claimant, asyncio.Future[None]] = {}
        for turn, claimant in self._waiting.items():
            if num_held[claimant] < _TURNS_PER_REQUEST and not turn.cancelled():
                eligible.setdefault(claimant, turn)
        return eligible
