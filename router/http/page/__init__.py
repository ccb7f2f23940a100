"""The live page, and the metrics that it and Prometheus read."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

import fastapi
from fastapi.responses import Response

from baton.router.metrics import exposition
from baton.router.service import Router

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    "/" if file.name == "index.html" else f"/assets/{file.name}": (file, _TYPES[suffix])
    for file in (files(__name__) / "static").iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _TYPES
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # so no string can ever be parsed as markup
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}

OPEN_PATHS = frozenset(_FILES)  # the page's files say nothing about the cluster, so they need no key


def _sender(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send


def routes(router: Router) -> fastapi.APIRouter:
    app = fastapi.APIRouter()
    for path, (file, media_type) in _FILES.items():
        app.add_api_route(path, _sender(file.read_bytes(), media_type))

    @app.get("/metrics")
    async def metrics() -> Response:
        body = exposition.render(router.metrics, await router.describe())
        return Response(body, media_type=exposition.CONTENT_TYPE)

    return app
