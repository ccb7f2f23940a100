"""Custom tools in chat completions: the request's become functions, and their calls become custom calls again."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from baton import chat
from baton.chat import MAX_TOOLS, ToolCall, function_name
from baton.checks import Check, allowing, ignored, one_of, record
from baton.outputs import is_object
from baton.router.http.dialects.custom_tools import input_of, parameters_of
from baton.router.http.dialects.requests import any_text, label
from baton.router.http.replies import Json

_grammar = record({"syntax": label, "definition": any_text}, ("definition",))
_format = record({"type": one_of("text", "grammar"), "grammar": _grammar}, ("type",))
_custom = record({"name": function_name, "description": any_text, "format": _format}, ("name",))
_tool = record({"type": one_of("custom"), "custom": _custom, "cache_control": ignored}, ("type", "custom"))
_named = record({"type": one_of("custom"), "custom": record({"name": function_name}, ("name",))}, ("type", "custom"))
_function_tools = chat.CHECKS["tools"]
_function_choice = chat.CHECKS["tool_choice"]


def _has_type(value: Any, kind: str) -> bool:
    return isinstance(value, dict) and value.get("type") == kind


def _as_function(name: str, value: Any) -> Json:
    custom = _tool(name, value)["custom"]
    grammar = custom.pop("format", {}).get("grammar", {})
    return {"function": custom | {"parameters": parameters_of(grammar)}}


def _as_named_function(name: str, value: Any) -> Json:
    return {"function": _named(name, value)["custom"]}


def _with_functions(name: str, tools: Any, translate: Callable[[str, Any], Json]) -> Any:
    """Translate the custom tools in a list. The chat's own check then judges the rest, or whatever is no such list."""
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        return tools
    return [translate(f"{name}[{at}]", each) if _has_type(each, "custom") else each for at, each in enumerate(tools)]


@allowing(**_function_tools.schema | {"items": {"anyOf": [_function_tools.schema["items"], _tool.schema]}})
def _tools(name: str, value: Any) -> Any:
    return _function_tools(name, _with_functions(name, value, _as_function))


@allowing(anyOf=[_function_choice.schema, _named.schema, {"type": "object", "required": ["allowed_tools"]}])
def _tool_choice(name: str, value: Any) -> Any:
    if _has_type(value, "custom"):
        value = _as_named_function(name, value)
    elif _has_type(value, "allowed_tools") and isinstance(allowed := value.get("allowed_tools"), dict):
        tools = _with_functions(f"{name}.allowed_tools.tools", allowed.get("tools"), _as_named_function)
        value = value | {"allowed_tools": allowed | {"tools": tools}}
    return _function_choice(name, value)


CHECKS: dict[str, Check[Any]] = {"tools": _tools, "tool_choice": _tool_choice}


def custom_names(body: Json) -> frozenset[str]:
    """Name the custom tools of a body that has passed `CHECKS`."""
    return frozenset(tool["custom"]["name"] for tool in body.get("tools") or () if _has_type(tool, "custom"))


class CustomCalls:
    """Rewrites one choice's calls of custom tools.

    Plain text has no last brace, so a client cannot tell half an input from a whole one. Therefore a stream gets a
    custom call in one part, once the next call begins or the choice ends, and gets nothing of one that broke off.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held: list[ToolCall] = []  # the parts of the open call, if that is a custom one
        self._num_dropped = 0  # the indices of later calls move up, since clients expect no gap

    def rewrite(self, parts: Sequence[ToolCall], is_last: bool) -> Iterator[Json]:
        for part in parts:
            if "id" in part:  # it begins a call
                yield from self._release()
            if self._held or part["function"].get("name") in self._names:
                self._held.append(part)
            else:
                yield self._renumbered(part)
        if is_last:
            yield from self._release()

    def _release(self) -> Iterator[Json]:
        if not self._held:
            return
        call = self._renumbered(self._held[0])
        name = call.pop("function")["name"]
        arguments = "".join(part["function"]["arguments"] for part in self._held)
        self._held = []
        if (text := input_of(arguments)) is not None:
            yield call | {"type": "custom", "custom": {"name": name, "input": text}}
        elif is_object(arguments):  # as with a function that is not in `tools`, the client can tell the model
            yield call | {"function": {"name": name, "arguments": arguments}}
        else:
            self._num_dropped += 1

    def _renumbered(self, part: ToolCall) -> Json:
        return {**part, "index": part["index"] - self._num_dropped} if "index" in part else dict(part)
