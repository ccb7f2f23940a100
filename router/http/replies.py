"""JSON bodies, in and out."""

import json
import math
from typing import Any

import fastapi
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from baton.errors import BatonError, InvalidRequestError, OverloadedError

Json = dict[str, Any]

MAX_BODY_BYTES = 32 * 2**20

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


def error_body(error: BatonError) -> Json:
    return {"error": {"message": str(error), "type": error.openai_type, "param": None, "code": error.http_status}}


def error_response(error: BatonError) -> Response:
    hint = {"retry-after": str(math.ceil(error.retry_after_s))} if isinstance(error, OverloadedError) else None
    return json_response(error_body(error), error.http_status, hint)


async def read_body(request: fastapi.Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise InvalidRequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise InvalidRequestError("the body was cut off") from None
    return bytes(body)
