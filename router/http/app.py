"""The HTTP server's routes, put together."""

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.router.access import Gatekeeper
from baton.router.admin import AdminService
from baton.router.http import admin, page, routes
from baton.router.http.guard import Guard, foreign
from baton.router.http.replies import error_body, error_response, json_response
from baton.router.service import Router
from baton.version import __version__


class _Cors(CORSMiddleware):
    def __init__(self, app: ASGIApp, origins: tuple[str, ...]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        if self.is_allowed_origin(origin := request_headers["origin"]):
            return super().preflight_response(request_headers)
        return error_response(foreign(origin))


def make_app(router: Router, changes: AdminService, gatekeeper: Gatekeeper) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="Baton", openapi_url=None)

    @app.exception_handler(BatonError)
    async def refuse(request: fastapi.Request, error: BatonError) -> Response:
        if request.method == "POST":
            router.refused(error, request.scope["call_id"])
        return error_response(error, request.url.path)

    @app.exception_handler(HTTPException)
    async def no_route(request: fastapi.Request, error: HTTPException) -> Response:
        body = error_body(InvalidRequestError(f"{request.method} {request.url.path}: {error.detail}"), request.url.path)
        return JSONResponse(body, error.status_code, error.headers)

    app.include_router(routes.inference(router))
    app.include_router(admin.routes(changes, router.intake.unread))
    app.include_router(page.routes(router))
    app.add_middleware(Guard, router=router, gatekeeper=gatekeeper, open_paths={"/health", "/ready", *page.OPEN_PATHS})
    app.add_middleware(_Cors, origins=gatekeeper.allowed_origins)

    @app.get("/health")
    async def health() -> Response:
        if not router.healthy:
            draining = router.view.state == "draining"
            raise UnavailableError("the cluster is shutting down" if draining else "no generation worker is ready")
        return json_response({"status": "ok", "state": router.view.state})

    @app.get("/ready")
    async def ready() -> Response:
        if refusal := router.refusal or (not router.healthy and "no generation worker is ready"):
            raise UnavailableError(refusal)
        return json_response({"status": "ok", "state": router.view.state})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": router.view.state == "asleep"})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/cluster_info")
    async def cluster_info() -> Response:
        return json_response(await router.describe())

    return app
