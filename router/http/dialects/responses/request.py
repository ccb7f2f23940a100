"""Reads the body of a Responses request, and translates it to a chat."""

from dataclasses import dataclass
from typing import Any

from baton import checks
from baton.chat import MAX_PARTS, MAX_TOOLS
from baton.checks import FieldError, boolean, ignored, many, one_of, record, string_or
from baton.errors import InvalidRequestError
from baton.params import GuidedDecoding
from baton.router.http.dialects.content import history_text
from baton.router.http.dialects.requests import OWN_SETTINGS, Translated, by_type, label, open_record, unsupported
from baton.router.http.dialects.responses.history import EFFORT, ITEM, SEND_ALL, TEXT, final_tools, messages_of
from baton.router.http.dialects.responses.tools import TOOLS, Toolbox
from baton.router.http.replies import Json

_NO_EFFECT = (
    *("store", "user", "metadata", "client_metadata", "safety_identifier", "service_tier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "max_tool_calls"),
    *("access_programs", "storage_routing", "background_options", "image"),
    *("truncation", "context_management"),  # a prompt that is too long is refused all the same
)
_REASONING_HINTS = "summary", "generate_summary", "context", "mode", "experimental"
_LOGPROBS = "message.output_text.logprobs"

_NAMED = dict.fromkeys(["function", "custom"], open_record({"name": label, "namespace": label}, "name"))
_allowed_tool = by_type({**_NAMED, "namespace": open_record({"name": label, "tools": TOOLS}, "name")}, others=ignored)
_allowed_tools = open_record(
    {"mode": one_of("auto", "required"), "tools": many(_allowed_tool, MAX_TOOLS)}, "mode", "tools"
)
_tool_choice = by_type(
    {**_NAMED, "allowed_tools": _allowed_tools},
    others=unsupported("Baton runs no tools itself, so only a function or a custom tool can be forced"),
)
REQUEST = record(
    {
        **OWN_SETTINGS,
        **dict.fromkeys(_NO_EFFECT, ignored),
        "input": string_or(history_text, many(ITEM, MAX_PARTS, 1)),
        "instructions": history_text,
        "tools": TOOLS,
        "tool_choice": string_or(one_of("auto", "none", "required"), _tool_choice),
        "parallel_tool_calls": boolean,
        "max_output_tokens": checks.integer(1),
        "text": TEXT,
        "reasoning": record({"effort": EFFORT, **dict.fromkeys(_REASONING_HINTS, ignored)}),
        "include": many(label, 64),
        "top_logprobs": checks.integer(0, 20),
        "background": one_of(False),
        **dict.fromkeys(["previous_response_id", "conversation"], unsupported(SEND_ALL)),
        "prompt": unsupported("Baton stores no prompts, so send `instructions` and `input`"),
        "moderation": unsupported("Baton runs no moderation model"),
    },
    ("input",),
)


@dataclass(frozen=True)
class ResponseRequest(Translated):
    toolbox: Toolbox
    text_format: Json


def parse(content: Any) -> ResponseRequest:
    given = REQUEST("", content)
    if given.get("top_logprobs") or _LOGPROBS in given.get("include", ()):
        raise InvalidRequestError("logprobs are not supported in responses: use /v1/chat/completions")
    items = given["input"]
    if isinstance(items, str):
        items = ({"type": "message", "role": "user", "content": items},)
    if items[-1]["type"] == "compaction_trigger":
        raise FieldError("compaction_trigger is not supported: ask the model for a summary in a message", "input")
    toolbox = final_tools(given.get("tools", ()), items)
    messages = messages_of(given.get("instructions", ""), items, toolbox)
    if not messages:
        raise FieldError("input needs a message", "input")
    configurations = [given, *(item for item in items if item["type"] == "configuration_update")]
    text_format = _latest(configurations, "text", "format") or {"type": "text"}
    chat = {
        "messages": messages,
        "tools": toolbox.functions(),
        "parallel_tool_calls": given.get("parallel_tool_calls"),
        "reasoning_effort": _latest(configurations, "reasoning", "effort"),
        **_choice(given.get("tool_choice"), toolbox),
    }
    settings = {"max_tokens": given.get("max_output_tokens"), "guided_decoding": _guide(text_format)}
    translated = Translated.of(given, chat, settings)
    return ResponseRequest(given, translated.chat, translated.params, toolbox=toolbox, text_format=text_format)


def _latest(configurations: list[Json], group: str, key: str) -> Any:
    """Give a setting's last value. An update in the history overrides the request's own field."""
    values = (each.get(group, {}).get(key) for each in reversed(configurations))
    return next(filter(None, values), None)


def _choice(choice: str | Json | None, toolbox: Toolbox) -> Json:
    if not isinstance(choice, dict):
        return {"tool_choice": choice}
    if choice["type"] in _NAMED:
        return {"tool_choice": {"function": {"name": toolbox.chosen(choice)}}}
    if names := {name for tool in choice["tools"] for name in toolbox.allowed_by(tool)}:
        return {"tool_choice": choice["mode"], "allowed_tools": sorted(names)}
    if choice["mode"] == "required":
        raise FieldError("tool_choice requires a tool, but allows no function", "tool_choice")
    return {"tool_choice": "none"}


def _guide(form: Json) -> GuidedDecoding | None:
    if form["type"] == "json_schema":
        return GuidedDecoding(json=form["schema"], strict=form.get("strict", False))
    return GuidedDecoding(json_object=True) if form["type"] == "json_object" else None
