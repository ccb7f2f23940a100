"""Receives a request that is too large for one gRPC message. `baton/transport/images/large_requests.py` sends it.

gRPC hands over a message only once all of it is in memory, and copies it while it keeps the GIL. Pieces can be counted
as they arrive, as an HTTP body is, and other streams move between them.
"""

import asyncio
from contextlib import suppress

import grpc

from baton.checks import max_body_bytes
from baton.router.intake.bodies import PATIENCE_S, Count, collect_body
from baton.transport import rpc
from baton.transport.images.large_requests import READY_HEADER


class LargeRequest:
    """The `RequestPiece`s of one call."""

    def __init__(self, context: rpc.Context, takes_images: bool) -> None:
        self._context = context
        self._max_bytes = max_body_bytes(takes_images)
        self._has_more = True
        self.url = ""  # of a batch file's row

    async def read(self, count: Count) -> bytes:
        await self._context.send_initial_metadata([(READY_HEADER, "1")])
        return await collect_body(self._next_part, count, self._max_bytes)

    async def _next_part(self) -> tuple[bytes, bool]:
        self._has_more = False  # gRPC allows no further read after one that was cancelled
        piece = await self._context.read()
        if piece is grpc.aio.EOF:
            return b"", False
        self._has_more = True
        self.url = self.url or piece.url
        return piece.data, True

    async def drop_the_rest(self) -> None:
        """Call this before a refusal is sent, and once the request's bytes are no longer counted.

        If a call ends while gRPC's asyncio client writes, that client reports an internal error for any status.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                while self._has_more:
                    await self._next_part()
