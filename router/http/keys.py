"""Checks every HTTP request's key before its route runs or its body is read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.errors import AuthenticationError, BatonError, ForbiddenError
from baton.router.access import Gatekeeper, Level
from baton.router.http import admin
from baton.router.http.replies import error_response


class KeyCheck:
    def __init__(self, app: ASGIApp, gatekeeper: Gatekeeper, open_paths: set[str]) -> None:
        self._app = app
        self._gatekeeper = gatekeeper
        self._levels = dict.fromkeys(open_paths, Level.OPEN) | dict.fromkeys(admin.CALLS, Level.ADMIN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A route's pattern also matches its path with a line feed after it.
        level = self._levels.get(scope["path"].rstrip("\n"), Level.USER)
        headers = Headers(scope=scope)
        try:
            if level is Level.ADMIN and "origin" in headers:  # any site could have a browser post to loopback
                raise ForbiddenError("a web page may not change the cluster")
            self._gatekeeper.check(level, headers.get("authorization", ""))
        except BatonError as error:
            response = error_response(error)
            if isinstance(error, AuthenticationError):
                response.headers["www-authenticate"] = "Bearer"
            await response(scope, receive, send)
            return
        await self._app(scope, receive, send)
