"""The items of a Responses request. An item of any type has a meaning here, so that none ends a conversation."""

from typing import Any

from baton import checks
from baton.chat import MAX_TOOLS
from baton.checks import Check, allowing, boolean, ignored, many, one_of, record
from baton.params import JSON_SCHEMA
from baton.requests.replies.forms import as_json
from baton.router.http.dialects.content import (
    IMAGE_TYPES,
    history_content,
    history_text,
    lines,
    only_text,
    read_image,
    spell,
    stand_in,
)
from baton.router.http.dialects.conversation import FAILED, Conversation
from baton.router.http.dialects.custom_tools import INPUT_KEY
from baton.router.http.dialects.requests import any_id, by_type, label, open_record, unsupported
from baton.router.http.dialects.responses.tools import REFERENCE, TOOL, TOOL_SEARCH, TOOLS, Toolbox, ToolChanges
from baton.router.http.replies import Json

SEND_ALL = "Baton stores no conversation, so send all earlier input and output items in `input`"

_BOOKKEEPING = {"type", "id", "call_id", "status", "caller", "created_by", "execution", "container_id"}
_RESULT_KEYS = {"result", "results", "output", "outputs", "error"}  # of a hosted tool's call
_COMPACTED = "[Another server compacted the earlier conversation. Its summary is encrypted, and was left out here.]"

_format = by_type(
    {
        "text": record({"type": ignored}),
        "json_object": record({"type": ignored}),
        "json_schema": record(
            {"type": ignored, "name": label, "description": ignored, "schema": JSON_SCHEMA, "strict": boolean},
            ("schema",),
        ),
    }
)
# The request has these two settings, and an item can update them.
TEXT = record({"format": _format, "verbosity": ignored})
EFFORT = checks.text(32)

_CALL = {"call_id": any_id, "name": label, "namespace": label}
_output = open_record({**_CALL, "output": history_content, "status": label}, "output")
_tool_entries = many(open_record({"definition": TOOL, "reference": REFERENCE}), MAX_TOOLS)
_tool_update = open_record({"replace": _tool_entries, "add": _tool_entries, "remove": many(REFERENCE, MAX_TOOLS)})
_ids = open_record({"id": any_id, "call_id": any_id, "status": label})


@allowing(type="object")
def _other_item(name: str, value: Any) -> Json:
    """Keep an item of a built-in tool, or of a type that is newer than Baton, with all that it says."""
    fields = {key: item for key, item in checks.mapping(name, value).items() if key not in _BOOKKEEPING}
    item = _ids(name, value) | {"fields": fields}
    output = fields.get("output")
    if isinstance(output, dict) and output.get("type") in IMAGE_TYPES:  # such as a computer's screenshot
        item["images"] = [read_image(f"{name}.output", output)]
    return item


ITEM = by_type(
    {
        "message": open_record(
            {"role": one_of("system", "developer", "user", "assistant"), "content": history_content}, "role", "content"
        ),
        "agent_message": open_record({"author": label, "content": history_content}, "content"),
        "reasoning": open_record({"content": history_content, "summary": history_content}),
        "function_call": open_record({**_CALL, "arguments": history_text}, "call_id", "name"),
        "custom_tool_call": open_record({**_CALL, "input": history_text}, "call_id", "name"),
        "function_call_output": _output,
        "custom_tool_call_output": _output,
        "additional_tools": open_record({"tools": TOOLS}, "tools"),
        "tool_search_output": open_record({"call_id": any_id, "tools": TOOLS}, "tools"),
        "configuration_update": open_record(
            {"reasoning": open_record({"effort": EFFORT}), "text": TEXT, "tools": _tool_update}
        ),
        "item_reference": Check(lambda name, value: unsupported(SEND_ALL)(f"{name}, a reference,", value) or {}, {}),
    },
    default="message",
    others=_other_item,
)


def final_tools(tools: tuple[Json, ...], items: tuple[Json, ...]) -> Toolbox:
    """Give the tools that are offered at the end of the history. A template lists them all at the prompt's start."""
    changes = ToolChanges(tools)
    for item in items:
        if item["type"] in ("additional_tools", "tool_search_output"):
            changes.define(item["tools"])
        elif item["type"] == "configuration_update":
            _update_tools(changes, item.get("tools", {}))
    return changes.toolbox()


def _update_tools(changes: ToolChanges, update: Json) -> None:
    if "replace" in update:
        changes.withdraw_all()
    for reference in update.get("remove", ()):
        changes.switch(reference, is_on=False)
    for entry in (*update.get("replace", ()), *update.get("add", ())):
        if "definition" in entry:
            changes.define([entry["definition"]])
        elif "reference" in entry:
            changes.switch(entry["reference"], is_on=True)


def messages_of(instructions: str, items: tuple[Json, ...], toolbox: Toolbox) -> list[Json]:
    conversation = Conversation()
    if instructions:
        conversation.say("system", instructions)
    for at, item in enumerate(items):
        _add(conversation, item, toolbox, spare_id=f"item{at}")
    return conversation.messages()


def _add(conversation: Conversation, item: Json, toolbox: Toolbox, spare_id: str) -> None:
    """Add one item. `spare_id` pairs a call with its result where the item has no id for them."""
    match item["type"]:
        case "message":
            conversation.say(item["role"], item["content"])
        case "agent_message":
            conversation.say("user", lines([f"[A message from the agent {item.get('author', '')}]", item["content"]]))
        case "reasoning":
            conversation.think(only_text(item.get("content") or item.get("summary", "")))
        case "function_call":
            conversation.call(item["call_id"], toolbox.name_of(item), item.get("arguments", ""))
        case "custom_tool_call":
            conversation.call(item["call_id"], toolbox.name_of(item), as_json({INPUT_KEY: item.get("input", "")}))
        case "function_call_output" | "custom_tool_call_output":
            if "call_id" not in item:  # templates take no result without a call
                conversation.call(spare_id, toolbox.name_of({"name": "tool"} | item), "{}")
            conversation.result(item.get("call_id", spare_id), item["output"], item.get("status") in FAILED)
        case "tool_search_call":
            if "call_id" in item:
                conversation.call(item["call_id"], TOOL_SEARCH, spell(item["fields"].get("arguments", {})))
        case "tool_search_output":
            if "call_id" in item:
                found = ", ".join(toolbox.names_in(item["tools"]))
                conversation.result(item["call_id"], f"These tools are available: {found}" if found else "No tools.")
        case "compaction" | "compaction_summary" | "context_compaction":
            conversation.say("user", _COMPACTED)
        case "additional_tools" | "configuration_update" | "compaction_trigger" | "mcp_list_tools":
            pass  # they say nothing to the model
        case _:
            _add_other(conversation, item, spare_id)


def _add_other(conversation: Conversation, item: Json, spare_id: str) -> None:
    """Show a built-in tool's item as a call of a function, or as its result. Any other item becomes a note."""
    kind = item["type"]
    fields = item["fields"]
    has_failed = item.get("status") in FAILED
    if kind.endswith("_output"):
        # local_shell_call_output names its call by `id`.
        call_id = item.get("call_id") or item.get("id", spare_id)
        conversation.result(call_id, item.get("images") or spell(fields.get("output", fields)), has_failed)
    elif "call_id" in item:
        conversation.call(item["call_id"], kind.removesuffix("_call"), spell(fields))
    elif kind.endswith("_call"):
        # The server ran this tool, so the one item has both the call and the result.
        arguments = {key: value for key, value in fields.items() if key not in _RESULT_KEYS}
        results = {key: value for key, value in fields.items() if key in _RESULT_KEYS}
        if kind == "image_generation_call" and "result" in results:
            results["result"] = stand_in("An image")
        conversation.call(spare_id, kind.removesuffix("_call"), spell(arguments))
        conversation.result(spare_id, spell(results or item.get("status", "completed")), has_failed)
    else:
        conversation.say("user", f"[{kind}: {spell(fields)}]")
