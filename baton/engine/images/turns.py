"""Decides whose tile is pulled and encoded next.

A tile needs a *turn* from when its pixels are asked for until it is encoded, so a worker holds few tiles' pixels.
The turns go alternately to the oldest request and to the one with the fewest tiles, as a step's tokens do. So equal
requests are served in order, a single image passes an album, and a stream of single images does not starve the album.

A turn whose pixels are *late* counts only against its own request. So a frozen router holds up no other's images.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import cycle
from operator import attrgetter
from typing import NamedTuple

_TURNS_PER_REQUEST = 2  # one tile is encoded while the next one's pixels arrive
_TURNS = _TURNS_PER_REQUEST + 1  # so another request's tile is ready too
_LATE_S = 0.5  # most tiles come in milliseconds
_MOST_PIXEL_BYTES = 2**28  # no turn beyond `_TURNS` is given while all turns together have this many


class Claimant(NamedTuple):
    """A request that has tiles to encode."""

    priority: int  # a lower one goes first
    job_id: int  # in order of arrival
    num_tiles: int


@dataclass(eq=False)
class Turn:
    claimant: Claimant
    num_bytes: int  # of the tile's pixels
    given: asyncio.Future[None]
    is_late: bool = False


class Turns:
    """Owns the turns, and the line of tiles that wait for one. Use it on the event loop."""

    def __init__(self) -> None:
        self._waiting: list[Turn] = []  # in order of arrival
        self._held: list[Turn] = []
        self._orders = cycle([attrgetter("priority", "job_id"), attrgetter("priority", "num_tiles", "job_id")])

    @asynccontextmanager
    async def taken_by(self, claimant: Claimant, num_bytes: int) -> AsyncIterator[Turn]:
        turn = Turn(claimant, num_bytes, asyncio.get_running_loop().create_future())
        self._waiting.append(turn)
        try:
            self._hand_out()
            await turn.given
            yield turn
        finally:
            (self._held if turn in self._held else self._waiting).remove(turn)
            self._hand_out()

    @contextmanager
    def pulling(self, turn: Turn) -> Iterator[None]:
        """Surround the wait for a turn's pixels."""

        def pass_over() -> None:
            turn.is_late = True
            self._hand_out()

        timer = asyncio.get_running_loop().call_later(_LATE_S, pass_over)
        try:
            yield
        finally:
            timer.cancel()
            turn.is_late = False

    def _hand_out(self) -> None:
        while self._has_free_turn() and (eligible := self._eligible()):
            turn = eligible[min(eligible, key=next(self._orders))]
            self._waiting.remove(turn)
            self._held.append(turn)
            turn.given.set_result(None)

    def _has_free_turn(self) -> bool:
        if sum(turn.num_bytes for turn in self._held) >= _MOST_PIXEL_BYTES:
            return len(self._held) < _TURNS
        return sum(not turn.is_late for turn in self._held) < _TURNS

    def _eligible(self) -> dict[Claimant, Turn]:
        """Return the first waiting tile of each request that may have another turn."""
        num_held = Counter(turn.claimant for turn in self._held)
        eligible: dict[Claimant, Turn] = {}
        for turn in self._waiting:
            if num_held[turn.claimant] < _TURNS_PER_REQUEST and not turn.given.cancelled():
                eligible.setdefault(turn.claimant, turn)
        return eligible
