"""The OpenAPI description of the inference routes. A body's schema is that of the very check which reads it."""

from collections.abc import Mapping

from baton.validation.checks import Schema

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
_REPLIES = {
    "/v1/completions": _generated("text_completion", text=_STRING),
    "/v1/chat/completions": _generated("chat.completion", message=_object(role=_STRING, content=_MAYBE_STRING)),
    "/tokenize": _object(count=_INTEGER, max_model_len=_INTEGER, tokens=_array(_INTEGER)),
    "/detokenize": _object(prompt=_STRING),
    "/v1/models": _object(object={"const": "list"}, data=_array(_object(id=_STRING, max_model_len=_INTEGER))),
}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(path: str, summary: str) -> Schema:
    events: Schema = {"text/event-stream": {}} if path.endswith("completions") else {}
    responses = {
        "200": {"description": "The reply.", "content": _json(_REPLIES[path]) | events},
        "default": {"description": "An error.", "content": _json(_ERROR)},
    }
    return {"summary": summary, "responses": responses}


def describe_api(posts: Mapping[str, tuple[str, Schema]], model: str) -> Schema:
    """`posts` has each route's summary and body."""
    paths = {"/v1/models": {"get": _operation("/v1/models", "Name the served model.")}}
    for path, (summary, body) in posts.items():
        served = body | {"properties": body["properties"] | {"model": {"enum": [model, None]}}}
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
