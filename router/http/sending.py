"""Send a reply, whole or as events, for as long as its client stays. A large one is rendered as it leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import chain

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.router.http.rendering import NumberedPieces, Renderer
from baton.router.http.replies import PART_BYTES, Json, encode, encode_in_parts, error_body, error_response
from baton.router.intake.sizes import SHORT, run_sized, weight
from baton.router.reply import Reply
from baton.router.service import Router

_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"

Encode = Callable[[Json], Iterable[str]]


def _at_once(body: Json) -> Iterable[str]:
    return (encode(body),)


def _event(body: Json) -> bytes:
    return f"data: {encode(body)}\n\n".encode()


class GeneratedResponse(Response):
    """The status waits for the first token, so a request that a worker refuses is an error even when streamed."""

    def __init__(self, router: Router, renderer: Renderer) -> None:
        super().__init__()
        self._router = router
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._router.generate(self._renderer.requests, call_id=scope["call_id"]) as reply:
                disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
                disconnect.add_done_callback(lambda _: reply.close(UnavailableError("the client left")))
                try:
                    if self._renderer.call.stream:
                        await self._stream(await anext(reply), reply, send)
                        return
                    parts = await self._whole(reply)
                finally:
                    disconnect.cancel()
        except BatonError as error:
            await error_response(error)(scope, receive, send)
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
        if self._renderer.call.stream:
            raise InvalidRequestError("a row cannot ask for a stream")
        async with self._router.generate(self._renderer.requests, timeout_s, call_id) as reply:
            return await self._whole(reply)

    async def _whole(self, reply: Reply) -> AsyncIterator[bytes]:
        batch = [piece async for more in reply for piece in more]

        def render(write: Encode) -> Iterator[str]:
            choices = self._renderer.choices(batch)
            yield from write(self._renderer.envelope(choices, reply.weights_versions, with_usage=True, last=True))

        return _written(render, weight(piece for _, piece in batch))

    async def _stream(self, batch: NumberedPieces | None, reply: Reply, send: Send) -> None:
        renderer = self._renderer
        call = renderer.call

        def render(write: Encode) -> Iterator[str]:
            for choice in renderer.choices(batch or []):
                chunk = renderer.envelope([choice], reply.weights_versions, call.continuous_usage)
                yield from chain(["data: "], write(chunk), ["\n\n"])

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = b""
        try:
            while batch:
                async for events in _written(render, weight(piece for _, piece in batch)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                batch = await anext(reply, None)
            if call.include_usage or call.params.return_timeline:
                last = _event(renderer.envelope([], reply.weights_versions, call.include_usage, last=True))
        except BatonError as error:
            last = _event(error_body(error))
        await send({"type": "http.response.body", "body": last + _DONE})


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
