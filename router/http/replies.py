"""JSON bodies on their way out."""

import base64
import json
import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from fastapi.responses import Response

from baton.checks import FieldError
from baton.errors import (
    AuthenticationError,
    BatonError,
    ContextLengthError,
    NotFoundError,
    OverloadedError,
)
from baton.outputs import Piece

Json = dict[str, Any]
NumberedPieces = list[tuple[int, Piece]]  # each piece with the number of its prompt

ANTHROPIC_PATH = "/v1/messages"
PART_BYTES = 2**20
_SLICE = 256  # items of a list
_CODES: dict[type[BatonError], str] = {
    ContextLengthError: "context_length_exceeded",
    NotFoundError: "model_not_found",
    AuthenticationError: "invalid_api_key",
    OverloadedError: "rate_limit_exceeded",
}
_ANTHROPIC_TYPES = {404: "not_found_error", 500: "api_error", 503: "overloaded_error"}  # the others are OpenAI's


class Base64:
    """A string of JSON that is made a slice at a time, so that a tensor is never copied whole."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays

    def parts(self) -> Iterator[str]:
        left = b""  # three bytes make four letters
        for array in self._arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            for start in range(0, len(data), PART_BYTES):
                part = left + data[start : start + PART_BYTES]
                whole = len(part) - len(part) % 3
                left = part[whole:]
                yield base64.b64encode(part[:whole]).decode()
        yield base64.b64encode(left).decode()


def _lazy(value: Any) -> Any:
    return "".join(value.parts()) if isinstance(value, Base64) else list(value)


encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_lazy).encode


def encode_in_parts(value: Any) -> Iterator[str]:
    """As `encode`, for a thread. `encode` never lets go of the GIL, and would make all of a lazy list at once."""
    if isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield f"{',' if at else '{'}{encode(key)}:"
            yield from encode_in_parts(item)
        yield "}" if value else "{}"
    elif isinstance(value, Base64):
        yield from chain('"', value.parts(), '"')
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


def error_body(error: BatonError, path: str = "") -> Json:
    """In the dialect of the route."""
    if path.startswith(ANTHROPIC_PATH):
        kind = _ANTHROPIC_TYPES.get(error.http_status, error.openai_type)
        return {"type": "error", "error": {"type": kind, "message": str(error)}}
    field = error.field if isinstance(error, FieldError) else None
    return {
        "error": {"message": str(error), "type": error.openai_type, "param": field, "code": _CODES.get(type(error))}
    }


def error_response(error: BatonError, path: str = "") -> Response:
    hint = {"retry-after": str(math.ceil(error.retry_after_s))} if isinstance(error, OverloadedError) else None
    return json_response(error_body(error, path), error.http_status, hint)
