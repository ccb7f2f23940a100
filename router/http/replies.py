"""Encoding the JSON of replies and of errors."""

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

Json = dict[str, Any]

ANTHROPIC_PATH = "/v1/messages"
PART_BYTES = 2**20  # a long body is rendered and sent in parts of about this size
_ITEMS_PER_SLICE = 256  # so many items of a long list are encoded at once
_CODES: dict[type[BatonError], str] = {
    ContextLengthError: "context_length_exceeded",
    NotFoundError: "model_not_found",
    AuthenticationError: "invalid_api_key",
    OverloadedError: "rate_limit_exceeded",
}
_ANTHROPIC_TYPES = {404: "not_found_error", 500: "api_error", 503: "overloaded_error"}  # the others are OpenAI's


class Base64:
    """The bytes of arrays as one JSON string. It is made a slice at a time, so that a tensor is never copied whole."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays

    def parts(self) -> Iterator[str]:
        left = b""  # Base64 encodes three bytes at a time, so up to two wait for the next slice
        for array in self._arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            for start in range(0, len(data), PART_BYTES):
                part = left + data[start : start + PART_BYTES]
                whole = len(part) - len(part) % 3
                left = part[whole:]
                yield base64.b64encode(part[:whole]).decode()
        yield base64.b64encode(left).decode()


def tensor_json(parts: list[np.ndarray]) -> Json:
    """Return the JSON of the tensor that these arrays make if they are joined along their first axis."""
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return {"dtype": parts[0].dtype.name, "shape": shape, "data": Base64(parts)}


def _expand(value: Any) -> Any:
    """Turn a `Base64` or a generator, which `json` does not know, into a string or a list."""
    return "".join(value.parts()) if isinstance(value, Base64) else list(value)


encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_expand).encode


def encode_in_parts(value: Any) -> Iterator[str]:
    """Yield the text that `encode` would return, in small parts.

    A thread uses this for a large value, because `encode` never lets go of the GIL and expands a generator at once.
    """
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
        separator = ""
        while part := list(islice(items, _ITEMS_PER_SLICE)):
            yield separator + encode(part)[1:-1]
            separator = ","
        yield "]"
    else:
        yield encode(value)


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


def error_body(error: BatonError, path: str = "") -> Json:
    """Return an error in the form that the clients of this path expect: Anthropic's or OpenAI's."""
    if path.startswith(ANTHROPIC_PATH):
        kind = _ANTHROPIC_TYPES.get(error.http_status, error.openai_type)
        return {"type": "error", "error": {"type": kind, "message": str(error)}}
    field = error.field if isinstance(error, FieldError) else None
    return {
        "error": {"message": str(error), "type": error.openai_type, "param": field, "code": _CODES.get(type(error))}
    }


def error_response(error: BatonError, path: str = "") -> Response:
    headers = {}
    if isinstance(error, OverloadedError):
        headers["retry-after"] = str(math.ceil(error.retry_after_s))
    return json_response(error_body(error, path), error.http_status, headers)
