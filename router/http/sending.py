"""The life of an HTTP request that generates text, in any dialect.

1. `GenerationEndpoint` reads the body, and its `Dialect` makes the requests and a `Renderer` of it.
2. The router runs the requests, and puts their pieces into one `Reply`.
3. The renderer turns the pieces into JSON, which is sent as one body or as a stream of server-sent events.

If the client leaves, the reply is closed, and that cancels the requests. A large reply is rendered in a thread, a part
at a time as it leaves, so that it neither holds up other streams nor lies in memory whole.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.checks import max_body_bytes
from baton.concurrency import SHORT, run_sized
from baton.errors import BatonError, UnavailableError
from baton.outputs import ChoiceDelta, NumberedPieces, as_text_delta, estimate_size
from baton.requests.builder import Request
from baton.router.http.receiving import parse_body, read_body
from baton.router.http.replies import PART_BYTES, Json, encode, encode_in_parts, error_response
from baton.router.intake.intake import Intake
from baton.router.reply import Reply
from baton.router.service import Router

Parsed = TypeVar("Parsed")
Encode = Callable[[Json], Iterable[str]]

# This is long enough for most refusals to keep their status, and below the 5 s for which httpx waits by default.
PING_INTERVAL_S = 4.0

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"
_PING_COMMENT = b": ping\n\n"


class Renderer(Protocol):
    """Writes one reply in one dialect. Each `versions` has the name of the weights that serve each of its requests."""

    streams: bool
    names_events: bool  # whether each event has an `event:` line; a stream without them ends with [DONE]

    @property
    def requests(self) -> Sequence[Request]: ...

    def whole(self, batch: NumberedPieces, versions: Sequence[str]) -> Json:
        """Return the body of a reply that is not streamed."""

    def events(self, batch: NumberedPieces, versions: Sequence[str]) -> Iterator[Json]:
        """Yield the events for a stream's next pieces."""

    def text_events(self, delta: ChoiceDelta, version: str) -> str | None:
        """Do what `events` does for a delta that has only text, and return the events as they are sent.

        Nearly every chunk of a stream is such a delta, so renderers write these from strings that they have prepared.
        A renderer returns None if its request asks for more than text. It is then given the same pieces in `events`.
        """

    def last_events(self, versions: Sequence[str]) -> Iterator[Json]:
        """Yield the events that end a complete stream."""

    def ping(self) -> Iterator[Json]:
        """Yield the events that show that a quiet stream is alive. Without `names_events`, a comment does that."""

    def failure(self, error: BatonError) -> Iterator[Json]:
        """Yield the events that end a stream which has failed."""


@dataclass(frozen=True)
class Dialect(Generic[Parsed]):
    """One of the APIs in which a client can ask for text."""

    parse: Callable[[Any], Parsed]  # checks the body's JSON
    build: Callable[[Intake, Parsed, int], Awaitable[Renderer]]  # makes the requests; the number is the body's size

    async def prepare(self, intake: Intake, body: bytes) -> Renderer:
        parsed = await parse_body(body, self.parse, intake.info.takes_images)
        return await self.build(intake, parsed, len(body))


class GenerationEndpoint:
    """The ASGI application that serves one dialect's path."""

    def __init__(self, router: Router, dialect: Dialect[Any]) -> None:
        self._router = router
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive)
        try:
            renderer = await self._prepare(request)
            body = await self._generate(request, renderer, send)
        except BatonError as error:
            await error_response(error, scope["path"])(scope, receive, send)
            return
        if body is not None:
            await _send_body(body, request, send)

    async def _prepare(self, request: HttpRequest) -> Renderer:
        intake = self._router.intake
        try:
            with intake.unread.counting() as count:
                body = await read_body(request, count, max_body_bytes(intake.info.takes_images))
                return await self._dialect.prepare(intake, body)
        except BatonError as error:
            self._router.refused(error, request.scope["call_id"])
            raise

    async def _generate(self, request: HttpRequest, renderer: Renderer, send: Send) -> AsyncIterator[bytes] | None:
        """Run the requests. A stream is sent meanwhile, and the body of any other reply is returned."""
        traceparent = request.headers.get("traceparent", "")
        async with self._router.generate(renderer.requests, None, request.scope["call_id"], traceparent) as reply:
            # The body has been read, so the only message that can still come is that the client has left.
            disconnect = asyncio.ensure_future(request.receive())
            disconnect.add_done_callback(lambda _: reply.close(UnavailableError("the client left")))
            try:
                if not renderer.streams:
                    return await whole_body(renderer, reply)
                await _EventStream(renderer, send).relay(reply)
                return None
            finally:
                disconnect.cancel()


async def whole_body(renderer: Renderer, reply: Reply) -> AsyncIterator[bytes]:
    """Wait for the whole reply, and return the parts of its body. An error is raised before any part exists."""
    pieces: NumberedPieces = []
    async for batch in reply:
        pieces += batch

    def render(write: Encode) -> Iterator[str]:
        yield from write(renderer.whole(pieces, reply.weights_versions))

    return _in_parts(render, estimate_size(piece for _, piece in pieces))


async def _send_body(parts: AsyncIterator[bytes], request: HttpRequest, send: Send) -> None:
    first = await anext(parts)
    if len(first) < PART_BYTES:  # it is the only part, so the response can have a Content-Length
        await Response(first, media_type="application/json")(request.scope, request.receive, send)
        return
    await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
    await send({"type": "http.response.body", "body": first, "more_body": True})
    async for part in parts:
        await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})


class _EventStream:
    """Sends one reply as server-sent events, with a ping whenever it has been quiet for `PING_INTERVAL_S`.

    The headers wait for the first token or the first ping, so that an early refusal still gets its own status.

    A ping must never fall between the parts of an event. So a timer starts a ping only while `relay` waits for pieces,
    and `relay` lets that ping finish before it goes on.
    """

    def __init__(self, renderer: Renderer, send: Send) -> None:
        self._renderer = renderer
        self._send = send
        self._has_headers = False
        self._num_pieces = 0
        self._written_at = time.monotonic()
        self._is_waiting = True
        self._ping: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(PING_INTERVAL_S, self._ping_if_quiet)

    async def relay(self, reply: Reply) -> None:
        """Send the whole stream. If the reply fails before the headers are sent, this raises its error."""
        renderer = self._renderer
        failure = None
        try:
            await self._relay_pieces(reply)
        except BatonError as error:
            failure = error
        finally:
            self._timer.cancel()
            await self._await_ping()
        if failure is None:
            await self._write_events(partial(renderer.last_events, reply.weights_versions), self._size_of_summary())
        elif self._has_headers:
            await self._write_events(partial(renderer.failure, failure), self._size_of_summary())
        else:
            raise failure
        await self._write(b"" if renderer.names_events else _DONE, is_last=True)

    async def _relay_pieces(self, reply: Reply) -> None:
        """This loop runs once for every chunk of every stream, so its usual path calls as little as it can."""
        renderer = self._renderer
        async for batch in reply:
            self._is_waiting = False
            if self._ping:
                await self._await_ping()
            self._num_pieces += len(batch)
            delta = as_text_delta(batch)
            events = renderer.text_events(delta, reply.weights_versions[0]) if delta else None
            if events is None:
                size = estimate_size(piece for _, piece in batch)
                await self._write_events(partial(renderer.events, batch, reply.weights_versions), size)
            elif events:
                await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                self._written_at = time.monotonic()
            self._is_waiting = True

    def _ping_if_quiet(self) -> None:
        delay_s = self._written_at + PING_INTERVAL_S - time.monotonic()
        if delay_s <= 0:
            delay_s = PING_INTERVAL_S
            is_pinging = self._ping is not None and not self._ping.done()
            if self._is_waiting and not is_pinging:
                self._ping = asyncio.create_task(self._write_ping())
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._ping_if_quiet)

    async def _write_ping(self) -> None:
        if self._renderer.names_events:
            await self._write_events(self._renderer.ping, self._size_of_summary())
        else:
            await self._write(_PING_COMMENT)

    async def _await_ping(self) -> None:
        if self._ping:
            await self._ping
            self._ping = None

    def _size_of_summary(self) -> int:
        """Return about how large a ping or a last event is. In a dialect with named events, it may repeat the reply."""
        return self._num_pieces if self._renderer.names_events else 0

    async def _write_events(self, events: Callable[[], Iterator[Json]], size: int) -> None:
        def render(write: Encode) -> Iterator[str]:
            for event in events():
                if self._renderer.names_events:
                    yield f"event: {event['type']}\n"
                yield "data: "
                yield from write(event)
                yield "\n\n"

        await self._send_headers()
        async for part in _in_parts(render, size):
            await self._write(part)

    async def _write(self, body: bytes, is_last: bool = False) -> None:
        await self._send_headers()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._written_at = time.monotonic()

    async def _send_headers(self) -> None:
        if not self._has_headers:
            self._has_headers = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})


async def _in_parts(render: Callable[[Encode], Iterator[str]], size: int) -> AsyncIterator[bytes]:
    """Yield the bytes that `render` writes. Every part but the last has at least `PART_BYTES`."""
    texts = render(encode_in_parts if size > SHORT else _encode_at_once)
    while part := await run_sized(size, _next_part, texts):
        yield part
        if len(part) < PART_BYTES:
            return


def _encode_at_once(body: Json) -> Iterable[str]:
    return (encode(body),)


def _next_part(texts: Iterator[str]) -> bytes:
    part = bytearray()
    for text in texts:
        part += text.encode()
        if len(part) >= PART_BYTES:
            break
    return bytes(part)
