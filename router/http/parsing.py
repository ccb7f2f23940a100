"""Read the bodies of requests. Sampling fields go to `SamplingParams` under their own names."""

import json
from dataclasses import dataclass, replace
from typing import Any

from baton import chat, checks, params
from baton.chat import Chat
from baton.checks import MAX_PROMPT_LENGTH, Check, allowing, boolean, ignored, integer, one_of, record, text
from baton.errors import InvalidRequestError
from baton.params import MAX_TOP_LOGPROBS, SamplingParams
from baton.requests.builder import MAX_TOKENIZED
from baton.router.http.dialects import custom_chat
from baton.router.intake.sizes import check_brackets

MAX_SEQUENCES = 1024  # prompts times choices
MAX_STRINGS = 2**20  # no stream moves while a run of them is parsed
# Python's parser keeps the GIL until it has finished, unless it calls Python on its way. That is slower.
_PAUSING_BYTES = 2**18
_PAUSES: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
    "object_hook": lambda value: value,
}

_GUIDES = "json", "regex", "choice", "grammar"
ALIASES = {
    "bad_words": "bad",
    "max_completion_tokens": "max_tokens",
    "structured_outputs": "guided_decoding",
    "response_format": "guided_decoding",
    **{f"guided_{kind}": "guided_decoding" for kind in _GUIDES},
}
HINTS = (
    "prediction",
    "verbosity",
    "prompt_cache_options",
    "request_id",
    "guided_decoding_backend",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)

_format_fields = record(
    {
        "type": one_of("text", "json_object", "json_schema"),
        "json_schema": record(
            {"name": ignored, "description": ignored, "schema": params.JSON_SCHEMA, "strict": boolean}, ("schema",)
        ),
    },
    ("type",),
)


@allowing(**_format_fields.schema)
def _response_format(name: str, value: Any) -> params.GuidedDecoding | None:
    form = _format_fields(name, value)
    if (form["type"] == "json_schema") != ("json_schema" in form):
        raise InvalidRequestError(f"{name}.json_schema and the type json_schema go together")
    if form["type"] == "json_schema":
        given = form["json_schema"]
        return params.GuidedDecoding(json=given["schema"], strict=given.get("strict", False))
    return params.GuidedDecoding(json_object=True) if form["type"] == "json_object" else None


def _guided(kind: str) -> Check[params.GuidedDecoding]:
    """vLLM's older fields, such as guided_json."""
    check = params.GUIDE_CHECKS[kind]
    return Check(lambda name, value: params.GuidedDecoding(**{kind: check(name, value)}), check.schema)


_text = text(MAX_PROMPT_LENGTH)
_one_prompt = checks.string_or(_text, checks.token_ids(MAX_PROMPT_LENGTH, 1)).schema


@allowing(anyOf=[_one_prompt, {"type": "array", "items": _one_prompt, "minItems": 1, "maxItems": MAX_SEQUENCES}])
def _prompts(name: str, value: Any) -> list[Any]:
    """Each prompt is checked when its request is built."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if several else [value]


_model = text(4096)
_SHARED: dict[str, Check[Any]] = {
    **params.CHECKS,
    **{alias: params.CHECKS[name] for alias, name in ALIASES.items()},
    **dict.fromkeys(HINTS, ignored),
    "response_format": _response_format,
    **{f"guided_{kind}": _guided(kind) for kind in _GUIDES},
    "model": _model,
    "stream": boolean,
    "stream_options": record(
        {"include_usage": boolean, "continuous_usage_stats": boolean, "include_obfuscation": ignored}
    ),
    "return_token_ids": boolean,
    "return_tokens_as_token_ids": boolean,
}
COMPLETION = record({"prompt": _prompts, **_SHARED, "max_tokens": integer(0)}, ("prompt",))
_CHAT_ONLY: dict[str, Check[Any]] = {
    "logprobs": boolean,
    "top_logprobs": integer(0, MAX_TOP_LOGPROBS),
    "enable_thinking": boolean,
    "modalities": checks.many(one_of("text"), 1, 1),
}
CHAT = record(chat.CHECKS | custom_chat.CHECKS | _SHARED | _CHAT_ONLY, ("messages",))
TOKENIZE = record(
    {
        "model": _model,
        "prompt": text(MAX_PROMPT_LENGTH, 0),
        **{name: check for name, check in chat.CHECKS.items() if name != "return_token_ids"},
        **custom_chat.CHECKS,
        "add_special_tokens": boolean,
        "enable_thinking": boolean,
        "return_token_strs": boolean,
    }
)
DETOKENIZE = record({"model": _model, "tokens": checks.token_ids(MAX_TOKENIZED)}, ("tokens",))


@dataclass(frozen=True)
class Call:
    """What completions and chats have in common."""

    model: str | None
    params: SamplingParams
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    prompt_only: bool  # `max_tokens` was 0: the one token that is generated is dropped
    names_tokens_by_id: bool = False
    custom_tools: frozenset[str] = frozenset()  # the names of a chat's


def load(body: bytes) -> Any:
    check_brackets(body)
    if len(body) > MAX_STRINGS and body.count(b'"') - body.count(b'\\"') > 2 * MAX_STRINGS:
        raise InvalidRequestError(f"the body has more than {MAX_STRINGS} strings")
    try:
        return json.loads(body, **(_PAUSES if len(body) > _PAUSING_BYTES else {}))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None


def parse_completion(content: Any) -> tuple[Call, list[Any]]:
    given = COMPLETION("", content)
    if prompt_only := given.get("max_tokens") == 0:
        if not given.get("echo") or given.get("return_generation_logits"):
            raise checks.FieldError("max_tokens may be 0 only with echo, and without generation logits", "max_tokens")
        given["max_tokens"] = 1
    call = _call(given, prompt_only)
    prompts = given["prompt"]
    if len(prompts) * call.params.width > MAX_SEQUENCES:
        raise InvalidRequestError(f"the number of prompts times n or best_of must be at most {MAX_SEQUENCES}")
    return call, prompts


def parse_chat(content: Any) -> tuple[Call, Chat]:
    given = CHAT("", content)
    if given.pop("logprobs", False):
        given["logprobs"] = given.get("top_logprobs", 0)
    elif given.get("top_logprobs"):
        raise checks.FieldError("top_logprobs needs logprobs", "top_logprobs")
    return replace(_call(given), custom_tools=custom_chat.custom_names(content)), _chat(given)


def parse_tokenize(content: Any) -> tuple[dict[str, Any], str | Chat]:
    given = TOKENIZE("", content)
    if "prompt" in given and (for_chats := [name for name in given if name in (*chat.CHECKS, "enable_thinking")]):
        raise InvalidRequestError(f"prompt and {for_chats[0]} cannot go together")
    if "prompt" not in given and "messages" not in given:
        raise InvalidRequestError("the request needs prompt or messages")
    return given, given["prompt"] if "prompt" in given else _chat(given)


def _chat(given: dict[str, Any]) -> Chat:
    if "enable_thinking" in given:
        variables = {"enable_thinking": given["enable_thinking"]} | given.get("chat_template_kwargs", {})
        given = given | {"chat_template_kwargs": variables}
    return Chat.of_checked({name: value for name, value in given.items() if name in chat.CHECKS})


def _call(given: dict[str, Any], prompt_only: bool = False) -> Call:
    fields = {name: value for name, value in given.items() if name in params.FIELD_NAMES}
    for alias, name in ALIASES.items():
        if alias in given and fields.setdefault(name, given[alias]) != given[alias]:
            raise checks.FieldError(f"{alias} and {name} disagree", alias)
    stream = given.get("stream", False)
    options = given.get("stream_options", {})
    return Call(
        model=given.get("model"),
        params=SamplingParams(**fields),
        stream=stream,
        include_usage=options.get("include_usage", False),
        continuous_usage=options.get("continuous_usage_stats", False),
        return_token_ids=given.get("return_token_ids", False),
        prompt_only=prompt_only,
        names_tokens_by_id=given.get("return_tokens_as_token_ids", False),
    )
