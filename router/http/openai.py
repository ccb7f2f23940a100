"""OpenAI's routes, and how a reply is sent for as long as its client stays."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import fastapi
from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from baton.errors import BatonError, UnavailableError
from baton.requests import Request
from router.http.parsing import CompletionCall, parse_completion
from router.http.rendering import CompletionRenderer
from router.http.replies import Json, encode, error_body, error_response, json_response, read_body
from router.service import Reply, Router

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _event(body: Json) -> str:
    return f"data: {encode(body)}\n\n"


class CompletionResponse(Response):
    """The status waits for the first token, so a request that a worker refuses is an error even when streamed."""

    def __init__(self, router: Router, call: CompletionCall, requests: Sequence[Request]) -> None:
        super().__init__()
        self._router, self._call, self._requests = router, call, requests
        self._renderer = CompletionRenderer(call, requests, router.intake.info.model, router.intake.tokenizer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._router.generate(self._requests) as reply:
            disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
            disconnect.add_done_callback(lambda _: reply.close(UnavailableError("the client left")))
            try:
                batch = await anext(reply)
                if self._call.stream:
                    await self._stream(batch, reply, send)
                    return
                batch += [piece async for more in reply for piece in more]
                response = json_response(self._renderer.envelope(self._renderer.choices(batch), with_usage=True))
            except BatonError as error:
                response = error_response(error)
            finally:
                disconnect.cancel()
        await response(scope, receive, send)

    async def _stream(self, batch: Any, reply: Reply, send: Send) -> None:
        call, renderer = self._call, self._renderer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while batch:
                chunks = [_event(renderer.envelope([each], call.continuous_usage)) for each in renderer.choices(batch)]
                if chunks:
                    await send({"type": "http.response.body", "body": "".join(chunks).encode(), "more_body": True})
                batch = await anext(reply, None)
            last = _event(renderer.envelope([], with_usage=True)) if call.include_usage else ""
        except BatonError as error:
            last = _event(error_body(error))
        await send({"type": "http.response.body", "body": f"{last}data: [DONE]\n\n".encode()})


def routes(router: Router) -> fastapi.APIRouter:
    app, started = fastapi.APIRouter(), int(time.time())

    @app.post("/v1/completions")
    async def completions(request: fastapi.Request) -> Response:
        call = parse_completion(await read_body(request))
        router.intake.check_model(call.model)
        requests = [await router.intake.build(prompt, call.params, call.stream) for prompt in call.prompts]
        return CompletionResponse(router, call, requests)

    @app.get("/v1/models")
    async def models() -> Response:
        info = router.intake.info
        model = {"id": info.model, "object": "model", "created": started, "owned_by": "baton"}
        return json_response({"object": "list", "data": [model | {"max_model_len": info.max_model_len}]})

    return app
