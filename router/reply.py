"""What a front door reads: the pieces of one call's requests."""

import asyncio

from baton.concurrency import Mailbox
from baton.outputs import ChoiceDelta, LogitRows, Piece
from baton.transport.members import FIRST_VERSION

MAX_BACKLOG_BYTES = 32 * 2**20
# About what Python takes for them:
_PIECE_BYTES = 400
_NUMBER_BYTES = 80


class Reply(Mailbox[tuple[int, Piece]]):
    """Pieces, each with the index of its request."""

    def __init__(self, num_requests: int, call_id: str = "", traceparent: str = "") -> None:
        super().__init__()
        self.call_id = call_id  # its x-request-id
        self.weights_versions = [FIRST_VERSION] * num_requests  # each is final before its request's first piece
        # What draws its next token, for a client that may have to resume:
        self.arithmetic_version = 0
        self.weights_id = ""
        self.weights_changes: dict[int, dict[int, str]] = {}
        self.adapter = ""
        self.traceparent = traceparent
        self.caught_up = asyncio.Event()  # clear while the reader is so far behind that the requests should wait
        self.caught_up.set()
        self._backlog_bytes = 0

    def add(self, index: int, pieces: list[Piece]) -> None:
        if self._items:
            self._backlog_bytes += sum(map(_num_bytes, pieces))
            if self._backlog_bytes > MAX_BACKLOG_BYTES:
                self.caught_up.clear()
        self.put([(index, piece) for piece in pieces])

    async def __anext__(self) -> list[tuple[int, Piece]]:
        batch = await super().__anext__()
        self._backlog_bytes = 0
        self.caught_up.set()
        return batch


def _num_bytes(piece: Piece) -> int:
    if isinstance(piece, ChoiceDelta):
        return _PIECE_BYTES + _NUMBER_BYTES * (len(piece.token_ids) + sum(map(len, piece.top_logprobs)))
    return _PIECE_BYTES + (piece.rows.nbytes if isinstance(piece, LogitRows) else 0)
