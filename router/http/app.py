"""The HTTP server's application: all of its routes, behind the guard."""

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.router.access import Gatekeeper, Level
from baton.router.admin import AdminService
from baton.router.http import admin, page, routes
from baton.router.http.receiving import Guard
from baton.router.http.replies import error_body, error_response, json_response
from baton.router.http.sending import GenerationEndpoint
from baton.router.service import Router
from baton.version import __version__

_NO_WORKER = "no generation worker is ready"


def make_app(router: Router, changes: AdminService, gatekeeper: Gatekeeper) -> Guard:
    streaming = {path: GenerationEndpoint(router, dialect) for path, dialect in routes.DIALECTS.items()}
    app = fastapi.FastAPI(title="Baton", openapi_url=None)
    # The guard calls these endpoints itself. FastAPI has them too, to answer a wrong method or a trailing slash.
    app.router.routes += [Route(path, endpoint, methods=["POST"]) for path, endpoint in streaming.items()]
    app.include_router(routes.tokenizer_routes(router))
    app.include_router(routes.model_routes(router))
    app.include_router(admin.routes(changes, router.intake.unread))
    app.include_router(page.routes(router))
    app.include_router(_status_routes(router))

    @app.exception_handler(BatonError)
    async def refuse(request: fastapi.Request, error: BatonError) -> Response:
        if request.method == "POST":
            router.refused(error, request.scope["call_id"])
        return error_response(error, request.url.path)

    @app.exception_handler(HTTPException)
    async def no_route(request: fastapi.Request, error: HTTPException) -> Response:
        body = error_body(InvalidRequestError(f"{request.method} {request.url.path}: {error.detail}"), request.url.path)
        return JSONResponse(body, error.status_code, error.headers)

    levels = dict.fromkeys(["/health", "/ready", *page.OPEN_PATHS], Level.OPEN)
    levels |= dict.fromkeys(admin.CALLS, Level.ADMIN)
    return Guard(app, streaming=streaming, levels=levels, router=router, gatekeeper=gatekeeper)


def _status_routes(router: Router) -> fastapi.APIRouter:
    app = fastapi.APIRouter()

    @app.get("/health")
    async def health() -> Response:
        if not router.healthy:
            is_draining = router.view.state == "draining"
            raise UnavailableError("the cluster is shutting down" if is_draining else _NO_WORKER)
        return json_response({"status": "ok", "state": router.view.state})

    @app.get("/ready")
    async def ready() -> Response:
        if router.refusal:
            raise UnavailableError(router.refusal)
        if not router.healthy:
            raise UnavailableError(_NO_WORKER)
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
