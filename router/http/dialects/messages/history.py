"""The messages of a Messages request. A block of any type has a meaning here, so that none ends a conversation."""

from collections.abc import Iterator
from typing import Any

from baton import checks
from baton.chat import MAX_PARTS, function_name
from baton.checks import FieldError, allowing, boolean, many, one_of, string_or
from baton.requests.replies.forms import as_json
from baton.router.http.dialects.content import history_content, history_text, lines, part_content, spell
from baton.router.http.dialects.conversation import FAILED, Conversation
from baton.router.http.dialects.requests import any_id, by_type, label, open_record, schema_under, unsupported
from baton.router.http.replies import Json

_ROLE_OF = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
_TOOL_CHANGES = ("tool_addition", "tool_removal")

_custom_tool = open_record(
    {"name": function_name, "description": history_text, "strict": boolean, **schema_under("input_schema")}, "name"
)
# A tool in OpenAI's form must not pass for a hosted one, which is left out.
_openais_field = unsupported("send a tool as its name and input_schema, without a type")
_hosted_tool = open_record({"name": label, "function": _openais_field, "parameters": _openais_field})
TOOL = by_type({"custom": _custom_tool}, "custom", others=_hosted_tool)
_tool_change = open_record({"tool": open_record({"type": label, "name": label, "definition": TOOL}, "type")}, "tool")


@allowing()
def _arguments(name: str, value: Any) -> str:
    """Return a call's arguments as text. A model wrote them, and the client keeps even those that are no object."""
    try:
        return history_text(name, value if isinstance(value, str) else as_json(value))
    except RecursionError:
        raise FieldError(f"{name} is nested too deeply", name) from None


_call = open_record({"id": any_id, "name": label, "input": _arguments}, "id", "name")
_result = open_record(
    {"tool_use_id": any_id, "content": history_content, "is_error": boolean, "status": label}, "tool_use_id"
)
_result_id = open_record({"tool_use_id": any_id}, "tool_use_id")


@allowing(type="object")
def _other_block(name: str, value: Any) -> Json:
    """Read a hosted tool's block as a call or a result, and any other block as content: a text, or one with images."""
    kind = value["type"]
    if kind.endswith("_tool_use"):
        return _call(name, value) | {"type": "server_tool_use"}
    if kind == "mcp_tool_result":
        return _result(name, value) | {"type": "server_tool_result"}
    if kind.endswith("_tool_result"):
        content = value.get("content") or ""
        is_error = isinstance(content, dict) and str(content.get("type")).endswith("_error")
        result = {"type": "server_tool_result", "content": spell(content), "is_error": is_error}
        return _result_id(name, value) | result
    return {"type": "text", "text": part_content(name, value)}


_block = by_type(
    {
        "thinking": open_record({"thinking": history_text}, "thinking"),
        "tool_use": _call,
        "tool_result": _result,
        "compaction": open_record(
            {
                "content": history_text,
                "tool_changes": many(by_type(dict.fromkeys(_TOOL_CHANGES, _tool_change)), MAX_PARTS),
            }
        ),
        **dict.fromkeys(_TOOL_CHANGES, _tool_change),
        # These say nothing that the model could read.
        **dict.fromkeys(["redacted_thinking", "fallback", "mcp_tool_listing"], open_record({})),
    },
    others=_other_block,
)
_message_fields = open_record(
    {
        "role": one_of("user", "assistant", "system"),
        "content": string_or(history_text, many(_block, MAX_PARTS)),
        "clear_at": label,
        "output_config": open_record({"effort": checks.text(32)}),
    },
    "role",
)


@allowing(**_message_fields.schema)
def message(name: str, value: Any) -> Json:
    """Check a message, and give its content as blocks."""
    given = _message_fields(name, value)
    role = given["role"]
    if "content" not in given and role != "system":
        raise FieldError(f"{name} needs content", f"{name}.content")
    content = given.get("content", ())
    blocks = ({"type": "text", "text": content},) if isinstance(content, str) else content
    for kind in (block["type"] for block in blocks):
        if _ROLE_OF.get(kind, role) != role:
            raise FieldError(f"{name} has {kind}, which needs the role {_ROLE_OF[kind]}", name)
    return given | {"content": blocks}


def final_tools(tools: tuple[Json, ...], messages: tuple[Json, ...]) -> list[Json]:
    """Give the custom tools that are offered at the end of the history. A template lists them at the prompt's start."""
    redefined: dict[str, Json] = {}
    withdrawn: set[str] = set()
    for change in _tool_changes(messages):
        tool = change["tool"].get("definition", change["tool"])
        if tool["type"] not in ("custom", "tool_reference") or "name" not in tool:
            continue  # it is a hosted tool
        if change["type"] == "tool_removal":
            withdrawn.add(tool["name"])
            continue
        withdrawn.discard(tool["name"])
        if tool["type"] == "custom":
            redefined[tool["name"]] = tool
    kept = [tool for tool in tools if tool["type"] == "custom" and tool["name"] not in redefined]
    return [tool for tool in (*kept, *redefined.values()) if tool["name"] not in withdrawn]


def _tool_changes(messages: tuple[Json, ...]) -> Iterator[Json]:
    for block in (block for each in messages for block in each["content"]):
        if block["type"] in _TOOL_CHANGES:
            yield block
        yield from block.get("tool_changes", ())


def messages_of(system: str, messages: tuple[Json, ...]) -> list[Json]:
    conversation = Conversation()
    if system:
        conversation.say("system", system)
    messages = _since_compaction(messages)
    last_of_user = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
    for at, each in enumerate(messages):
        is_cleared = each.get("clear_at") == "next_user_message" and at < last_of_user
        if not is_cleared:
            _add(conversation, each["role"], each["content"])
    return conversation.messages()


def _since_compaction(messages: tuple[Json, ...]) -> tuple[Json, ...]:
    """Put the last compaction's summary in place of all that came before it."""
    for at in reversed(range(len(messages))):
        blocks = messages[at]["content"]
        for index in reversed(range(len(blocks))):
            if blocks[index]["type"] == "compaction" and (summary := blocks[index].get("content")):
                opening = {"role": "user", "content": ({"type": "text", "text": summary},)}
                after = blocks[index + 1 :]
                rest = [messages[at] | {"content": after}] if after else []
                return (opening, *rest, *messages[at + 1 :])
    return messages


def _add(conversation: Conversation, role: str, blocks: tuple[Json, ...]) -> None:
    """Add one message. A user's text comes after the results, as every template wants it."""
    if role == "assistant" or (role == "user" and not blocks):
        conversation.say(role, "")  # an empty message is a turn too
    for block in blocks:
        match block["type"]:
            case "text" if role == "assistant":
                conversation.say(role, block["text"])
            case "thinking":
                conversation.think(block["thinking"])
            case "tool_use" | "server_tool_use":
                conversation.call(block["id"], block["name"], block.get("input", "{}"))
            case "tool_result" | "server_tool_result":
                has_failed = block.get("is_error", False) or block.get("status") in FAILED
                conversation.result(block["tool_use_id"], block.get("content", ""), has_failed)
    if role != "assistant" and (texts := [block["text"] for block in blocks if block["type"] == "text"]):
        conversation.say(role, lines(texts))
