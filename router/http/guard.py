"""Gives every HTTP request its id, and checks its host, origin and key before its route runs or its body is read."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.errors import AuthenticationError, BatonError, ForbiddenError
from baton.router.access import Gatekeeper, Level, is_loopback
from baton.router.http import admin
from baton.router.http.replies import ANTHROPIC_PATH, error_response
from baton.router.service import Router, call_id_of


class Guard:
    def __init__(self, app: ASGIApp, router: Router, gatekeeper: Gatekeeper, open_paths: set[str]) -> None:
        self._app = app
        self._router = router
        self._gatekeeper = gatekeeper
        self._levels = dict.fromkeys(open_paths, Level.OPEN) | dict.fromkeys(admin.CALLS, Level.ADMIN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["call_id"] = call_id_of(headers.get("x-request-id"))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", scope["call_id"].encode())]
                if scope["path"].startswith(ANTHROPIC_PATH):
                    message["headers"].append((b"request-id", scope["call_id"].encode()))
            await send(message)

        # A route's pattern also matches its path with a line feed after it.
        level = self._levels.get(scope["path"].rstrip("\n"), Level.USER)
        try:
            if "host" in headers:
                self._gatekeeper.check_host(headers["host"], self._authorization(headers))
            if "origin" in headers and level is not Level.OPEN:
                self._check_origin(level, headers)
            self._gatekeeper.check(level, self._authorization(headers))
        except BatonError as error:
            self._router.refused(error, scope["call_id"])
            response = error_response(error, scope["path"])
            if isinstance(error, AuthenticationError):
                response.headers["www-authenticate"] = "Bearer"
            await response(scope, receive, send_with_id)
            return
        await self._app(scope, receive, send_with_id)

    def _authorization(self, headers: Headers) -> str:
        """Anthropic's clients send their key as x-api-key, and may send something else beside it."""
        usual = headers.get("authorization", "")
        return (
            usual if self._gatekeeper.knows(usual) or "x-api-key" not in headers else f"Bearer {headers['x-api-key']}"
        )

    def _check_origin(self, level: Level, headers: Headers) -> None:
        """Any site can have a browser post to loopback, and only the Origin tells."""
        if level is Level.ADMIN:
            raise ForbiddenError("a web page may not change the cluster")
        origin = headers["origin"]
        if not (self._gatekeeper.allows(origin, self._authorization(headers)) or _is_local(origin, headers)):
            raise foreign(origin)


def foreign(origin: str) -> ForbiddenError:
    return ForbiddenError(f"the origin {origin!a:.200} is not allowed: name it in --allowed-origins")


def _is_local(origin: str, headers: Headers) -> bool:
    """Whether the page is on loopback or is this router's own, under whatever name a proxy gives it."""
    # A page of another origin can set neither header without a preflight, which only allowed origins pass.
    if headers.get("sec-fetch-site") == "same-origin" or "x-baton-page" in headers:
        return True
    try:
        parts = urlsplit(origin)
    except ValueError:
        return False
    return is_loopback(parts.hostname or "") or parts.netloc in {headers.get("host"), headers.get("x-forwarded-host")}
