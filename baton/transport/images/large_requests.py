"""Sends a large request to a router in pieces. `router/grpc/large_requests.py` receives it, and says why."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from baton.errors import BatonError, ConnectionLostError
from baton.transport import rpc
from baton.v1 import inference_pb2 as pb

MAX_WHOLE_BYTES = 2**22  # a larger row, or a larger chat with images, goes in pieces
READY_HEADER = "baton-ready"  # the router has admitted the call, and reads its pieces

_PIECE_BYTES = 2**18
_FAILED_WRITE = "Internal error from Core"  # how gRPC's asyncio client reports that a call ended during a write


@contextmanager
def open_large_request(method: Any, data: bytes, is_async: bool, url: str = "") -> Iterator[Any]:
    """Open a call that takes `RequestPiece`s, as `rpc.open_call` does."""
    starts = range(0, len(data), _PIECE_BYTES)
    pieces = (pb.RequestPiece(data=data[start : start + _PIECE_BYTES], url=url) for start in starts)

    async def once_admitted() -> AsyncIterator[pb.RequestPiece]:
        """A failed write would hide why the router refused the call, so write only to a router that reads."""
        if any(name == READY_HEADER for name, _ in await call.initial_metadata()):
            for piece in pieces:
                yield piece
        else:
            await call.code()

    call = method(once_admitted() if is_async else pieces)
    try:
        with rpc.open_call(call):
            yield call
    except BatonError as error:
        if str(error).startswith(_FAILED_WRITE):
            raise ConnectionLostError("the call broke off while its request was being sent") from None
        raise
