"""The routes, and how a reply is sent for as long as its client stays."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.requests import Request
from router.http.parsing import CompletionCall, parse_completion
from router.http.rendering import CompletionRenderer, Json, error_body
from router.service import Reply, Router

MAX_BODY_BYTES = 32 * 2**20

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _json(body: Json, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def _event(body: Json) -> str:
    return f"data: {_encode(body)}\n\n"


class CompletionResponse(Response):
    """The status waits for the first token, so a request that a worker refuses is an error even when streamed."""

    def __init__(self, router: Router, call: CompletionCall, requests: Sequence[Request]) -> None:
        super().__init__()
        self._router, self._call, self._requests = router, call, requests
        self._renderer = CompletionRenderer(call, requests, router.info.model, router.tokenizer)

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
                response = _json(self._renderer.envelope(self._renderer.choices(batch), with_usage=True))
            except BatonError as error:
                response = _json(error_body(error), error.http_status)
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


async def _read_body(request: fastapi.Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise InvalidRequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise InvalidRequestError("the body was cut off") from None
    return bytes(body)


def make_app(router: Router) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="Baton", openapi_url=None)
    started = int(time.time())

    @app.exception_handler(BatonError)
    async def refuse(request: fastapi.Request, error: BatonError) -> Response:
        return _json(error_body(error), error.http_status)

    @app.exception_handler(HTTPException)
    async def no_route(request: fastapi.Request, error: HTTPException) -> Response:
        body = error_body(InvalidRequestError(f"{request.method} {request.url.path}: {error.detail}"))
        body["error"]["code"] = error.status_code
        return JSONResponse(body, error.status_code, error.headers)

    @app.post("/v1/completions")
    async def completions(request: fastapi.Request) -> Response:
        call = parse_completion(await _read_body(request))
        router.check_model(call.model)
        requests = [await router.build(prompt, call.params, call.stream) for prompt in call.prompts]
        return CompletionResponse(router, call, requests)

    @app.get("/v1/models")
    async def models() -> Response:
        info = router.info
        model = {"id": info.model, "object": "model", "created": started, "owned_by": "baton"}
        return _json({"object": "list", "data": [model | {"max_model_len": info.max_model_len}]})

    @app.get("/health")
    async def health() -> Response:
        if not router.healthy:
            raise UnavailableError("no generation worker is ready")
        return _json({"status": "ok"})

    @app.get("/cluster_info")
    async def cluster_info() -> Response:
        return _json({"workers": await asyncio.gather(*(worker.describe() for worker in router.workers))})

    return app
