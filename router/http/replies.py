"""JSON bodies, in and out."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import fastapi
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from baton.errors import AuthenticationError, BatonError, InvalidRequestError, NotFoundError, OverloadedError
from baton.requests.builder import ContextLengthError
from baton.validation.checks import FieldError
from baton.validation.limits import MAX_BODY_BYTES

Json = dict[str, Any]

_SLICE = 256  # items of a list
_CODES: dict[type[BatonError], str] = {
    ContextLengthError: "context_length_exceeded",
    NotFoundError: "model_not_found",
    AuthenticationError: "invalid_api_key",
    OverloadedError: "rate_limit_exceeded",
}

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def encode_in_parts(value: Any) -> Iterator[str]:
    """As `encode`, for a thread. `encode` never lets go of the GIL, and would make all of a lazy list at once."""
    if isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield f"{',' if at else '{'}{encode(key)}:"
            yield from encode_in_parts(item)
        yield "}" if value else "{}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for at, item in enumerate(value):
            yield "," if at else "["
            yield from encode_in_parts(item)
        yield "]"
    elif isinstance(value, list | Iterator):
        items = iter(value)
        yield "["
        for at, part in enumerate(iter(lambda: list(islice(items, _SLICE)), [])):
            yield "," * bool(at) + encode(part)[1:-1]
        yield "]"
    else:
        yield encode(value)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


def error_body(error: BatonError) -> Json:
    field = error.field if isinstance(error, FieldError) else None
    return {
        "error": {"message": str(error), "type": error.openai_type, "param": field, "code": _CODES.get(type(error))}
    }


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
