"""A worker's pulls of pixels from a router, on a request's stream. `router/pixels.py` answers them."""

import asyncio
from collections.abc import Callable
from itertools import count

from baton.concurrency import Mailbox
from baton.v1 import workers_pb2 as pb


class PixelPulls:
    """The `PixelSource` of one stream's request. It owns the pulls that are under way."""

    def __init__(self, ask: Callable[[pb.PixelsWanted], None]) -> None:
        self._ask = ask
        self._pull_ids = count()
        self._pieces: dict[int, Mailbox[bytes]] = {}  # by pull

    async def read(self, digest: bytes) -> bytes:
        """Return a tile's pixels. If the router cannot send them, it cancels the stream."""
        pull_id = next(self._pull_ids)
        mailbox = self._pieces[pull_id] = Mailbox()
        try:
            self._ask(pb.PixelsWanted(pull_id=pull_id, digest=digest))
            pieces = [piece async for some in mailbox for piece in some]
        finally:
            del self._pieces[pull_id]
        return pieces[0] if len(pieces) == 1 else await asyncio.to_thread(b"".join, pieces)

    def receive(self, piece: pb.PixelPiece) -> None:
        """Take a piece from the router. That of a pull which has been given up is dropped."""
        if mailbox := self._pieces.get(piece.pull_id):
            mailbox.put([piece.data])
            if piece.is_last:
                mailbox.close()
