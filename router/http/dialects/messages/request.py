"""Reads the body of a Messages request, and translates it to a chat.

Anthropic's clients add fields from one release to the next, so a field that Baton does not know is ignored.
"""

from typing import Any

from baton import checks, params
from baton.chat import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, Content, function_name
from baton.checks import FieldError, boolean, ignored, many, one_of, string_or
from baton.params import JSON_SCHEMA, GuidedDecoding
from baton.router.http.dialects import chat_completions
from baton.router.http.dialects.completions import HINTS
from baton.router.http.dialects.content import history_text, only_text, part_content
from baton.router.http.dialects.messages.history import TOOL, final_tools, message, messages_of
from baton.router.http.dialects.requests import (
    OWN_SETTINGS,
    Translated,
    by_type,
    function_tool,
    open_record,
    unsupported,
)
from baton.router.http.replies import Json

# Claude Code opens its system prompt with this block. It changes with each request, and is not meant for a model.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SEND_ALL = "Baton stores no conversation, so send all earlier messages"

_tool_choice = by_type(
    dict.fromkeys(["auto", "any", "none"], open_record({"disable_parallel_tool_use": boolean}))
    | {"tool": open_record({"disable_parallel_tool_use": boolean, "name": function_name}, "name")}
)
_thinking = by_type({"enabled": open_record({"budget_tokens": checks.integer(1)}, "budget_tokens")}, others=ignored)
_format = open_record({"type": one_of("json_schema"), "schema": JSON_SCHEMA}, "schema")
# To ignore a setting of chat completions would give another answer than the one that was asked for.
_CHAT_SETTINGS = [
    name for name in chat_completions.REQUEST.schema["properties"] if name not in (*HINTS, "stream_options")
]
REQUEST = open_record(
    {
        **dict.fromkeys(_CHAT_SETTINGS, unsupported("use /v1/chat/completions")),  # apart from the fields below
        **OWN_SETTINGS,
        "messages": many(message, MAX_MESSAGES, 1),
        "system": string_or(history_text, many(part_content, MAX_PARTS)),
        "stop_sequences": params.CHECKS["stop"],
        "tools": many(TOOL, MAX_TOOLS),
        "tool_choice": _tool_choice,
        "thinking": _thinking,
        "output_config": open_record({"effort": checks.text(32), "format": _format}),
        "output_format": _format,
        "thread": open_record({"previous_message_id": unsupported(_SEND_ALL)}),
        "resumption": open_record({"token": unsupported(_SEND_ALL)}),
        "mm_processor_kwargs": unsupported("start the server with --mm-processor-kwargs"),
        "compaction": unsupported("ask the model for a summary in a message"),
    },
    "messages",
)


def parse(content: Any) -> Translated:
    given = REQUEST("", content)
    messages = messages_of(_system_text(given.get("system", "")), given["messages"])
    if not messages:
        raise FieldError("messages needs a message with content", "messages")
    tools = final_tools(given.get("tools", ()), given["messages"])
    chat = {
        "messages": messages,
        "continue_final_message": messages[-1]["role"] == given["messages"][-1]["role"] == "assistant",
        "tools": [function_tool(tool, tool.get("input_schema")) for tool in tools],
        **_thoughts(given),
        **_choice(given),
    }
    form = given.get("output_config", {}).get("format") or given.get("output_format")
    guide = GuidedDecoding(json=form["schema"]) if form else None
    settings = {"stop": given.get("stop_sequences"), "guided_decoding": guide}
    return Translated.of(given, chat, settings)


def _system_text(system: str | tuple[Content, ...]) -> str:
    if isinstance(system, str):
        return system
    return "\n".join(text for text in map(only_text, system) if not text.startswith(_BILLING_HEADER))


def _thoughts(given: Json) -> Json:
    thinking = given.get("thinking", {})
    if thinking.get("type") == "disabled":
        return {"thinking_token_budget": 0}
    effort = "medium" if thinking.get("type") == "adaptive" else None
    for source in (given, *given["messages"]):  # a system message can change the effort
        effort = source.get("output_config", {}).get("effort", effort)
    return {"reasoning_effort": effort, "thinking_token_budget": thinking.get("budget_tokens")}


def _choice(given: Json) -> Json:
    choice = given.get("tool_choice", {"type": "auto"})
    name = choice.get("name")
    if name and any(tool.get("name") == name and tool["type"] != "custom" for tool in given.get("tools", ())):
        raise FieldError(f"tool_choice forces {name}, but Baton has no built-in tools", "tool_choice")
    return {
        "tool_choice": {"any": "required", "tool": {"function": {"name": name}}}.get(choice["type"], choice["type"]),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }
