"""The OpenAPI description of the inference routes. A body's schema is that of the very check which reads it."""

from collections.abc import Mapping

from baton.checks import Schema
from baton.router.http.replies import ANTHROPIC_PATH

_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_NULL = {"type": "null"}


def _object(**required: Schema) -> Schema:
    return {"type": "object", "properties": required, "required": list(required)}


def _array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _generated(kind: str, **choice: Schema) -> Schema:
    finish_reason = {"enum": ["stop", "length", "abort", "tool_calls"]}
    return _object(
        id=_STRING,
        object={"const": kind},
        created=_INTEGER,
        model=_STRING,
        weights_version=_STRING,
        choices=_array(_object(index=_INTEGER, finish_reason=finish_reason, seed=_INTEGER, **choice)),
        usage=_object(prompt_tokens=_INTEGER, completion_tokens=_INTEGER, total_tokens=_INTEGER),
    )


_MAYBE_STRING = {"anyOf": [_STRING, _NULL]}
_ERROR = _object(error=_object(message=_STRING, type=_STRING, param=_MAYBE_STRING, code=_MAYBE_STRING))
_ANTHROPIC_ERROR = _object(type={"const": "error"}, error=_object(message=_STRING, type=_STRING))
_BLOCKS = _array(_object(type=_STRING))
_USAGE = _object(input_tokens=_INTEGER, output_tokens=_INTEGER)
_STREAMING = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
_STREAMED_REPLY = "The reply. A stream that is quiet gets pings, and one that fails ends with an error event."
_REPLIES = {
    "/v1/responses": _object(id=_STRING, object={"const": "response"}, status=_STRING, output=_BLOCKS, usage=_USAGE),
    "/v1/messages": _object(id=_STRING, type={"const": "message"}, stop_reason=_STRING, content=_BLOCKS, usage=_USAGE),
    "/v1/messages/count_tokens": _object(input_tokens=_INTEGER),
    "/v1/completions": _generated("text_completion", text=_STRING),
    "/v1/chat/completions": _generated("chat.completion", message=_object(role=_STRING, content=_MAYBE_STRING)),
    "/tokenize": _object(count=_INTEGER, max_model_len=_INTEGER, tokens=_array(_INTEGER)),
    "/detokenize": _object(prompt=_STRING),
    "/v1/models": _object(object={"const": "list"}, data=_array(_object(id=_STRING, max_model_len=_INTEGER))),
}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(path: str, summary: str) -> Schema:
    is_streamed = path in _STREAMING
    events: Schema = {"text/event-stream": {}} if is_streamed else {}
    responses = {
        "200": {
            "description": _STREAMED_REPLY if is_streamed else "The reply.",
            "content": _json(_REPLIES[path]) | events,
        },
        "default": {
            "description": "An error.",
            "content": _json(_ANTHROPIC_ERROR if path.startswith(ANTHROPIC_PATH) else _ERROR),
        },
    }
    return {"summary": summary, "responses": responses}


def describe_api(posts: Mapping[str, tuple[str, Schema]], models: list[str]) -> Schema:
    """Return the body of /openapi.json. `posts` has each path's summary and the schema of its body."""
    paths = {"/v1/models": {"get": _operation("/v1/models", "List the served model's names, and its adapters.")}}
    for path, (summary, body) in posts.items():
        served = body | {"properties": body["properties"] | {"model": {"enum": [*models, None]}}}
        paths[path] = {
            "post": _operation(path, summary) | {"requestBody": {"required": True, "content": _json(served)}}
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": "1"},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }
