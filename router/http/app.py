"""The HTTP server's routes, put together."""

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from router.http import openai
from router.http.replies import error_body, error_response, json_response
from router.service import Router


def make_app(router: Router) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="Baton", openapi_url=None)

    @app.exception_handler(BatonError)
    async def refuse(request: fastapi.Request, error: BatonError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: fastapi.Request, error: HTTPException) -> Response:
        body = error_body(InvalidRequestError(f"{request.method} {request.url.path}: {error.detail}"))
        body["error"]["code"] = error.status_code
        return JSONResponse(body, error.status_code, error.headers)

    app.include_router(openai.routes(router))

    @app.get("/health")
    async def health() -> Response:
        if not router.healthy:
            raise UnavailableError("no generation worker is ready")
        return json_response({"status": "ok"})

    @app.get("/cluster_info")
    async def cluster_info() -> Response:
        return json_response(await router.describe())

    return app
