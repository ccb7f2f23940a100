"""Send a reply, whole or as events, for as long as its client stays."""

import asyncio
from collections.abc import Callable, Sequence

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from baton.errors import BatonError, UnavailableError
from baton.router.http.rendering import NumberedPieces, Renderer, weight
from baton.router.http.replies import Json, encode, encode_in_parts, error_body, error_response
from baton.router.intake.sizes import SHORT, run_sized
from baton.router.reply import Reply
from baton.router.service import Router

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"

Encode = Callable[[Json], bytes]


def _at_once(body: Json) -> bytes:
    return encode(body).encode()


def _in_parts(body: Json) -> bytes:
    return b"".join(part.encode() for part in encode_in_parts(body))


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class GeneratedResponse(Response):
    """The status waits for the first token, so a request that a worker refuses is an error even when streamed."""

    def __init__(self, router: Router, renderer: Renderer) -> None:
        super().__init__()
        self._router = router
        self._renderer = renderer
        self.raw_headers = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._router.generate(self._renderer.requests) as reply:
                disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
                disconnect.add_done_callback(lambda _: reply.close(UnavailableError("the client left")))
                try:
                    batch = await anext(reply)
                    if self._renderer.call.stream:
                        await self._stream(batch, reply, send)
                        return
                    batch += [piece async for more in reply for piece in more]
                finally:
                    disconnect.cancel()
            response = Response(await _write(self._whole, batch, reply), media_type="application/json")
        except BatonError as error:
            response = error_response(error)
        response.raw_headers += self.raw_headers
        await response(scope, receive, send)

    async def _stream(self, batch: NumberedPieces | None, reply: Reply, send: Send) -> None:
        call = self._renderer.call
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS + self.raw_headers})
        last = b""
        try:
            while batch:
                if events := await _write(self._events, batch, reply):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                batch = await anext(reply, None)
            if call.include_usage or call.params.return_timeline:
                last = _event(_at_once(self._renderer.envelope([], reply.weights_versions, call.include_usage, True)))
        except BatonError as error:
            last = _event(_at_once(error_body(error)))
        await send({"type": "http.response.body", "body": last + _DONE})

    def _whole(self, batch: NumberedPieces, versions: Sequence[str], write: Encode) -> bytes:
        return write(self._renderer.envelope(self._renderer.choices(batch), versions, with_usage=True, last=True))

    def _events(self, batch: NumberedPieces, versions: Sequence[str], write: Encode) -> bytes:
        renderer = self._renderer
        chunks = (
            renderer.envelope([each], versions, renderer.call.continuous_usage) for each in renderer.choices(batch)
        )
        return b"".join(_event(write(chunk)) for chunk in chunks)


async def _write(
    render: Callable[[NumberedPieces, Sequence[str], Encode], bytes], batch: NumberedPieces, reply: Reply
) -> bytes:
    size = weight(batch)
    return await run_sized(size, render, batch, reply.weights_versions, _in_parts if size > SHORT else _at_once)
