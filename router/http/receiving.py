"""An HTTP request on its way in, from its first byte until its body is parsed.

1. `ImpatientProtocol` closes a connection whose headers come too slowly.
2. `Guard` gives the request an id, and checks its host, its origin and its key.
3. The route calls `read_body`, which limits the body's size and the time that it may take.
4. `parse_body` parses the JSON, in a thread if it is long. The images of a huge body are lifted out of it first.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.checks import MAX_BODY_BYTES, check_brackets, check_text_bytes
from baton.concurrency import run_sized
from baton.errors import AuthenticationError, BatonError, EncodingError, ForbiddenError, InvalidRequestError
from baton.router.access import Gatekeeper, Level, is_loopback
from baton.router.http.dialects.content import parse_for_model
from baton.router.http.lifting import LiftedImages
from baton.router.http.replies import ANTHROPIC_PATH, error_response
from baton.router.intake import bodies
from baton.router.service import Router, call_id_of

T = TypeVar("T")

# docs/api.md lists these limits.
MAX_HEADER_BYTES = 2**20
MAX_STRINGS = 2**20  # the parser keeps the GIL through a run of strings, so no stream moves meanwhile

# Python's JSON parser keeps the GIL until it has finished, unless it calls Python code on its way. These hooks change
# no value, and only let other threads run. They are slow, so only a long body is parsed with them.
_LONG_BODY_BYTES = 2**18
_YIELDING_HOOKS: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
    "object_hook": lambda value: value,
}


class ImpatientProtocol(HttpToolsProtocol):
    """Closes a connection whose next headers do not come in time. uvicorn's own timer stops at the first byte."""

    _deadline: asyncio.TimerHandle | None = None
    _num_open = 0  # requests whose headers have come, and whose reply has not ended
    _header_bytes: int | None = None  # None unless headers are arriving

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
        self._deadline = self.loop.call_later(bodies.PATIENCE_S, self.transport.close)

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


class Guard:
    """The application that uvicorn calls. No route runs, and no body is read, until the guard has admitted the request.

    `levels` has the paths that need another key than a user's. A POST to one of the paths in `streaming` goes straight
    to its endpoint and not through `app`, because each of FastAPI's layers would cost time for every chunk of a stream.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        streaming: Mapping[str, ASGIApp],
        levels: Mapping[str, Level],
        router: Router,
        gatekeeper: Gatekeeper,
    ) -> None:
        self.app = app
        self._streaming = streaming
        self._levels = levels
        self._router = router
        self._gatekeeper = gatekeeper
        self._admit_with_cors = _Cors(self._admit, gatekeeper.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if any(name == b"origin" for name, _ in scope["headers"]):
            await self._admit_with_cors(scope, receive, send)
        else:
            await self._admit(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        # If a header comes twice, the first counts.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        path = scope["path"]
        call_id = call_id_of(headers.get("x-request-id"))
        scope["call_id"] = call_id

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", call_id.encode())]
                if "origin" not in headers:  # `_Cors` has not run, and a cache must not give this reply to a page
                    message["headers"].append((b"vary", b"Origin"))
                if path.startswith(ANTHROPIC_PATH):
                    message["headers"].append((b"request-id", call_id.encode()))
            return send(message)

        try:
            self._check(path, headers)
        except BatonError as error:
            self._router.refused(error, call_id)
            response = error_response(error, path)
            if isinstance(error, AuthenticationError):
                response.headers["www-authenticate"] = "Bearer"
            await response(scope, receive, send_with_headers)
            return
        if scope["method"] == "POST" and path in self._streaming:
            await self._streaming[path](scope, receive, send_with_headers)
        else:
            await self.app(scope, receive, send_with_headers)

    def _check(self, path: str, headers: dict[str, str]) -> None:
        # A route's pattern also matches its path with a line feed after it.
        level = self._levels.get(path.rstrip("\n"), Level.USER)
        authorization = headers.get("authorization", "")
        # Anthropic's clients send their key as x-api-key, and may send something else as their authorization.
        if "x-api-key" in headers and not self._gatekeeper.knows(authorization):
            authorization = f"Bearer {headers['x-api-key']}"
        if "host" in headers:
            self._gatekeeper.check_host(headers["host"], authorization)
        # Any site can make a browser post to loopback. Only the Origin header shows that a site did.
        if "origin" in headers and level is Level.ADMIN:
            raise ForbiddenError("a web page may not change the cluster")
        if "origin" in headers and level is Level.USER:
            origin = headers["origin"]
            if not (self._gatekeeper.allows_origin(origin, authorization) or _is_local_page(origin, headers)):
                raise _origin_error(origin)
        self._gatekeeper.check(level, authorization)


class _Cors(CORSMiddleware):
    """Lets the pages of allowed origins read replies. It tells any other origin which option would allow it."""

    def __init__(self, app: ASGIApp, origins: tuple[str, ...]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        origin = request_headers["origin"]
        if self.is_allowed_origin(origin):
            return super().preflight_response(request_headers)
        return error_response(_origin_error(origin))


def _origin_error(origin: str) -> ForbiddenError:
    return ForbiddenError(f"the origin {origin!a:.200} is not allowed: name it in --allowed-origins")


def _is_local_page(origin: str, headers: dict[str, str]) -> bool:
    """Return whether the page is on loopback or is this router's own, under whatever name a proxy gives it."""
    # A page of another origin can set neither header without a preflight, which only allowed origins pass.
    if headers.get("sec-fetch-site") == "same-origin" or "x-baton-page" in headers:
        return True
    try:
        parts = urlsplit(origin)
    except ValueError:
        return False
    return is_loopback(parts.hostname or "") or parts.netloc in {headers.get("host"), headers.get("x-forwarded-host")}


async def read_body(request: Request, count: bodies.Count, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    encoding = request.headers.get("content-encoding", "")
    if encoding.strip().lower() not in ("", "identity"):
        raise EncodingError(f"Content-Encoding {encoding!a:.100} is not supported: send the body uncompressed")

    async def next_part() -> tuple[bytes, bool]:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise InvalidRequestError("the body was cut off")
        return message.get("body", b""), message.get("more_body", False)

    return await bodies.collect_body(next_part, count, max_bytes)


async def parse_body(body: bytes, parse: Callable[[Any], T], takes_images: bool = False) -> T:
    """Load the body's JSON, and return what `parse` makes of it."""
    return await run_sized(len(body), lambda: parse_for_model(parse, takes_images, load_json(body, takes_images)))


def load_json(body: bytes, takes_images: bool = False) -> Any:
    try:
        if takes_images and len(body) > bodies.HUGE_BODY_BYTES and json.detect_encoding(body).startswith("utf-8"):
            images = LiftedImages(body)
            return _load_text(images.rest, _YIELDING_HOOKS | {"object_hook": images.put_back})
        return _load_text(body, _YIELDING_HOOKS if len(body) > _LONG_BODY_BYTES else {})
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None


def _load_text(body: bytes, hooks: dict[str, Any]) -> Any:
    check_text_bytes(len(body))
    check_brackets(body)
    if len(body) > MAX_STRINGS:
        num_quotes = body.count(b'"') - body.count(b'\\"')
        if num_quotes > 2 * MAX_STRINGS:
            raise InvalidRequestError(f"the body has more than {MAX_STRINGS} strings")
    return json.loads(body, **hooks)
