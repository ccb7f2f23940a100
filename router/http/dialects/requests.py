"""What the requests of Responses and Messages share: Baton's own settings, and the checks of open objects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from baton import chat, checks, params
from baton.chat import Chat
from baton.checks import MAX_PROMPT_LENGTH, Check, FieldError, allowing, one_of
from baton.params import JSON_SCHEMA, SamplingParams
from baton.router.http.replies import Json

# The replies of these dialects have one choice, and no place for logprobs, logits or a timeline.
_WITHOUT_A_PLACE = {
    *("logprobs", "prompt_logprobs", "logprobs_mode", "echo", "return_timeline", "return_routed_experts"),
    *("return_generation_logits", "return_context_logits", "logits_chunk_size"),
}
_CHAT_FIELDS = "chat_template_kwargs", "thinking_token_budget"
OWN_SETTINGS: dict[str, Check[Any]] = {
    **{name: check for name, check in params.CHECKS.items() if name not in _WITHOUT_A_PLACE},
    **{name: chat.CHECKS[name] for name in _CHAT_FIELDS},
    "n": checks.integer(1, 1),
    "model": checks.text(4096),
    "stream": checks.boolean,
}

any_text = checks.text(MAX_PROMPT_LENGTH, 0)
label = checks.text(1024, 0)
any_id = any_text  # some gateways append a signature of any length to the id of a call


@dataclass(frozen=True)
class Translated:
    """A request in one of these dialects, and the chat and the settings that it means."""

    given: Json  # the dialect's own fields, checked
    chat: Chat
    params: SamplingParams

    @classmethod
    def of(cls, given: Json, chat_fields: Json, settings: Json) -> "Translated":
        """`chat_fields` and `settings` are what the dialect's own fields mean. Baton's fields may repeat those."""
        for name, value in (chat_fields | settings).items():
            if name in OWN_SETTINGS and value is not None and given.get(name, value) != value:
                raise FieldError(f"{name} disagrees with the field that means the same", name)
        own = {name: given[name] for name in OWN_SETTINGS if name in given}
        chat_fields = chat_fields | {name: own[name] for name in _CHAT_FIELDS if name in own}
        settings = settings | {name: value for name, value in own.items() if name in params.FIELD_NAMES}
        conversation = replace(Chat.parse(chat_fields), stands_in_for_images=True)
        return cls(given, conversation, SamplingParams(**settings))


def _schema_of_type(kind: str, schema: Json, is_default: bool) -> Json:
    """Narrow an object's schema to one `type`. Only an object of the default type may leave that field out."""
    required = list(schema.get("required", ()))
    if not is_default and "type" not in required:
        required.append("type")
    properties = schema.get("properties", {}) | {"type": {"enum": [kind, None] if is_default else [kind]}}
    return schema | {"type": "object", "properties": properties, "required": required}


def by_type(
    kinds: Mapping[str, Check[Json]], default: str | None = None, others: Check[Any] | None = None
) -> Check[Json]:
    """Return the check of an object whose `type` picks one of `kinds`. Any other type gets `others`, or is refused."""
    cases = [_schema_of_type(kind, each.schema, is_default=kind == default) for kind, each in kinds.items()]
    if others:
        other_type = {"type": "string", "not": {"enum": list(kinds)}}
        cases.append({"type": "object", "properties": {"type": other_type}, "required": ["type"]})

    @allowing(anyOf=cases)
    def check(name: str, value: Any) -> Json:
        kind = checks.mapping(name, value).get("type", default)
        if others and isinstance(kind, str) and kind not in kinds:
            return {"type": label(f"{name}.type", kind)} | (others(name, value) or {})
        return kinds[one_of(*kinds)(f"{name}.type", kind)](name, value) | {"type": kind}

    return check


def open_record(fields: Mapping[str, Check[Any]], *required: str) -> Check[Json]:
    """Return the check of an object whose unknown fields are dropped. Clients and new versions of an API add some."""
    return checks.record(fields, required, drops_unknown=True)


def unsupported(advice: str) -> Check[None]:
    @allowing(type="null")
    def check(name: str, value: Any) -> None:
        raise FieldError(f"{name} is not supported: {advice}", name)

    return check


def schema_under(key: str) -> dict[str, Check[Any]]:
    """Give the checks of a tool's schema. Under another API's key it is refused, since the tool would have none."""
    return dict.fromkeys(["parameters", "input_schema", "inputSchema"], unsupported(f"use {key}")) | {key: JSON_SCHEMA}


def function_tool(tool: Json, parameters: Json | None) -> Json:
    return {"function": {key: tool.get(key) for key in ("name", "description", "strict")} | {"parameters": parameters}}
