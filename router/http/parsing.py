"""Read the body of a completions request. Its sampling fields go to `SamplingParams` under their own names."""

import json
from dataclasses import dataclass
from typing import Any

from baton import checks
from baton.errors import InvalidRequestError
from baton.params import FIELD_NAMES, SamplingParams

MAX_SEQUENCES = 1024  # prompts times choices

_ALIASES = {"bad_words": "bad", "max_completion_tokens": "max_tokens", "structured_outputs": "guided_decoding"}
_NO_EFFECT = {"user", "metadata"}
_ENVELOPE = {"model", "prompt", "stream", "stream_options", "return_token_ids", "response_format"}
_KNOWN = FIELD_NAMES | _ALIASES.keys() | _NO_EFFECT | _ENVELOPE


@dataclass(frozen=True)
class CompletionCall:
    model: str | None
    prompts: list[Any]
    params: SamplingParams
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool


def parse_completion(body: bytes) -> CompletionCall:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None
    given = checks.mapping("the request", content, _KNOWN)
    options = checks.mapping(
        "stream_options", given.get("stream_options", {}), ("include_usage", "continuous_usage_stats")
    )

    def flag(source: dict[str, Any], name: str) -> bool:
        return checks.boolean(name, source.get(name, False))

    if options and not flag(given, "stream"):
        raise InvalidRequestError("stream_options needs stream")
    prompts, params = _prompts(given.get("prompt")), _params(given)
    if len(prompts) * params.width > MAX_SEQUENCES:
        raise InvalidRequestError(f"the number of prompts times n or best_of must be at most {MAX_SEQUENCES}")
    return CompletionCall(
        model=checks.text(4096)("model", given["model"]) if "model" in given else None,
        prompts=prompts,
        params=params,
        stream=flag(given, "stream"),
        include_usage=flag(options, "include_usage"),
        continuous_usage=flag(options, "continuous_usage_stats"),
        return_token_ids=flag(given, "return_token_ids"),
    )


def _prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if several else [prompt]


def _params(given: dict[str, Any]) -> SamplingParams:
    fields = {name: value for name, value in given.items() if name in FIELD_NAMES}
    others = [(alias, name, given.get(alias)) for alias, name in _ALIASES.items()]
    others.append(("response_format", "guided_decoding", _guide(given.get("response_format", {"type": "text"}))))
    for alias, name, value in others:
        if value is not None and fields.setdefault(name, value) is not value and fields[name] != value:
            raise InvalidRequestError(f"{alias} and {name} disagree")
    return SamplingParams(**fields)


def _guide(response_format: Any) -> dict[str, Any] | None:
    form = checks.mapping("response_format", response_format, ("type", "json_schema"))
    kind = checks.one_of("text", "json_object", "json_schema")("response_format.type", form.get("type"))
    if kind != "json_schema":
        checks.mapping("response_format", form, ("type",))
        return {"json_object": True} if kind == "json_object" else None
    name = "response_format.json_schema"
    wrapper = checks.mapping(name, form.get("json_schema"), ("name", "description", "schema", "strict"))
    if not isinstance(wrapper.get("schema"), dict):
        raise checks.refuse(f"{name}.schema", "an object", wrapper.get("schema"))
    return {"json": wrapper["schema"]}
