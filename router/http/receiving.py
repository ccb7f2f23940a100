"""A request on its way in. No client holds a connection or memory for long by sending slowly, or not at all."""

import asyncio
from collections.abc import Callable
from typing import Any

import fastapi
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.checks import MAX_BODY_BYTES
from baton.errors import DeadlineError, EncodingError, InvalidRequestError

PATIENCE_S = 20.0  # for the headers, and for each next part of a body
MIN_BYTES_PER_S = 2**14  # a body may fall that patience behind this rate; being early earns nothing
MAX_HEADER_BYTES = 2**20


async def read_body(request: fastapi.Request, count: Callable[[int], None]) -> bytes:
    """`count` hears of the bytes as they arrive, and may refuse them."""
    if (encoding := request.headers.get("content-encoding", "")).strip().lower() not in ("", "identity"):
        raise EncodingError(f"Content-Encoding {encoding!a:.100} is not supported: send the body uncompressed")
    parts = []
    size = 0
    loop = asyncio.get_running_loop()
    start = on_time_until = loop.time()
    try:
        async with asyncio.timeout(PATIENCE_S) as deadline:
            async for part in request.stream():
                size += len(part)
                if size > MAX_BODY_BYTES:
                    raise InvalidRequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
                count(len(part))
                parts.append(part)
                on_time_until = min(loop.time(), on_time_until + len(part) / MIN_BYTES_PER_S)
                deadline.reschedule(on_time_until + PATIENCE_S)
        return b"".join(parts)
    except ClientDisconnect:
        raise InvalidRequestError("the body was cut off") from None
    except TimeoutError:
        raise DeadlineError(f"the body came too slowly: {size} bytes in {loop.time() - start:.0f} s") from None
    finally:
        parts.clear()  # an error's traceback would keep them


class ImpatientProtocol(HttpToolsProtocol):
    """Closes a connection whose next headers do not come in time. uvicorn's own timer stops at the first byte."""

    _deadline: asyncio.TimerHandle | None = None
    _num_open = 0  # requests whose headers have come, and whose reply has not ended
    _header_bytes: int | None = None  # while they are coming

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clear_deadline()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._num_open += 1
        self._clear_deadline()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._num_open -= 1
        if not self._num_open and not self.transport.is_closing():
            self._set_deadline()

    def _set_deadline(self) -> None:
        self._deadline = self.loop.call_later(PATIENCE_S, self.transport.close)

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
