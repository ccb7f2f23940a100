"""Send a reply, whole or as events, for as long as its client stays. A large one is rendered as it leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.requests.builder import Request
from baton.router.http.replies import PART_BYTES, Json, NumberedPieces, encode, encode_in_parts, error_response
from baton.router.intake.sizes import SHORT, run_sized, weight
from baton.router.reply import Reply
from baton.router.service import Router

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"
_PING_COMMENT = b": ping\n\n"
# It is long enough for most refusals to keep their status, and below the 5 s for which httpx waits by default.
PING_INTERVAL_S = 4.0

Encode = Callable[[Json], Iterable[str]]


def _at_once(body: Json) -> Iterable[str]:
    return (encode(body),)


class Renderer(Protocol):
    """One reply in one dialect. `versions` names the weights of each of its requests."""

    streams: bool
    names_events: bool  # after their `type`; else a stream ends with [DONE]

    @property
    def requests(self) -> Sequence[Request]: ...

    def whole(self, batch: NumberedPieces, versions: Sequence[str]) -> Json: ...

    def events(self, batch: NumberedPieces, versions: Sequence[str]) -> Iterator[Json]: ...

    def last_events(self, versions: Sequence[str]) -> Iterator[Json]: ...

    def ping(self) -> Iterator[Json]:
        """Yield the events that show that a quiet stream is alive. Without `names_events`, a comment does that."""

    def failure(self, error: BatonError) -> Iterator[Json]: ...


class GeneratedResponse(Response):
    """Runs a call's requests while it sends their reply."""

    def __init__(self, router: Router, renderer: Renderer) -> None:
        super().__init__()
        self._router = router
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        traceparent = Headers(scope=scope).get("traceparent", "")
        try:
            async with self._router.generate(self._renderer.requests, None, scope["call_id"], traceparent) as reply:
                disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
                disconnect.add_done_callback(lambda _: reply.close(UnavailableError("the client left")))
                try:
                    if self._renderer.streams:
                        await _EventStream(self._renderer, send).relay(reply)
                        return
                    parts = await self._whole(reply)
                finally:
                    disconnect.cancel()
        except BatonError as error:
            await error_response(error, scope["path"])(scope, receive, send)
            return
        first = await anext(parts)
        if len(first) < PART_BYTES:
            await Response(first, media_type="application/json")(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        async for part in parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    async def unstreamed(self, timeout_s: float | None, call_id: str) -> AsyncIterator[bytes]:
        """Its body, for a caller that has no HTTP connection. Errors are raised before any part."""
        if self._renderer.streams:
            raise InvalidRequestError("a row cannot ask for a stream")
        async with self._router.generate(self._renderer.requests, timeout_s, call_id) as reply:
            return await self._whole(reply)

    async def _whole(self, reply: Reply) -> AsyncIterator[bytes]:
        batch = [piece async for more in reply for piece in more]

        def render(write: Encode) -> Iterator[str]:
            yield from write(self._renderer.whole(batch, reply.weights_versions))

        return _written(render, weight(piece for _, piece in batch))


class _EventStream:
    """Writes one reply's events, and pings whenever it has been quiet.

    The headers wait for the first token or the first ping. Until then a refusal has its own status.
    """

    def __init__(self, renderer: Renderer, send: Send) -> None:
        self._renderer = renderer
        self._send = send
        self._writing = asyncio.Lock()  # a ping must not fall between the parts of a large event
        self._has_headers = False
        self._written_at = time.monotonic()
        self._num_pieces = 0

    async def relay(self, reply: Reply) -> None:
        """Raise the reply's error if no headers have been sent, and otherwise end the stream with it."""
        renderer = self._renderer
        pinging = asyncio.create_task(self._ping_while_quiet())
        try:
            async for batch in reply:
                self._num_pieces += len(batch)
                size = weight(piece for _, piece in batch)
                async with self._writing:
                    await self._write_events(partial(renderer.events, batch, reply.weights_versions), size)
            last = partial(renderer.last_events, reply.weights_versions)
        except BatonError as error:
            if not self._has_headers:
                raise
            last = partial(renderer.failure, error)
        finally:
            async with self._writing:
                pinging.cancel()
        await self._write_events(last, self._size_of_whole)
        await self._write(b"" if renderer.names_events else _DONE, is_last=True)

    @property
    def _size_of_whole(self) -> int:
        """Named events may repeat the whole reply."""
        return self._num_pieces if self._renderer.names_events else 0

    async def _ping_while_quiet(self) -> None:
        while True:
            await asyncio.sleep(self._written_at + PING_INTERVAL_S - time.monotonic())
            async with self._writing:
                if time.monotonic() < self._written_at + PING_INTERVAL_S:
                    continue
                if self._renderer.names_events:
                    await self._write_events(self._renderer.ping, self._size_of_whole)
                else:
                    await self._write(_PING_COMMENT)

    async def _write_events(self, events: Callable[[], Iterator[Json]], size: int) -> None:
        def render(write: Encode) -> Iterator[str]:
            for event in events():
                yield f"event: {event['type']}\ndata: " if self._renderer.names_events else "data: "
                yield from write(event)
                yield "\n\n"

        await self._start()
        async for part in _written(render, size):
            await self._write(part)

    async def _write(self, body: bytes, is_last: bool = False) -> None:
        await self._start()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._written_at = time.monotonic()

    async def _start(self) -> None:
        if not self._has_headers:
            self._has_headers = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})


async def _written(render: Callable[[Encode], Iterator[str]], size: int) -> AsyncIterator[bytes]:
    """Only the last part can be shorter than `PART_BYTES`."""
    texts = render(encode_in_parts if size > SHORT else _at_once)
    while part := await run_sized(size, _next_part, texts):
        yield part
        if len(part) < PART_BYTES:
            return


def _next_part(texts: Iterator[str]) -> bytes:
    part = bytearray()
    for text in texts:
        part += text.encode()
        if len(part) >= PART_BYTES:
            break
    return bytes(part)
