"""From OpenAI's messages to the turns that one template can write.

Templates differ in what they take, and drop or refuse the rest. So each is tried on small conversations first.
"""

import json
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from baton.chat import Message
from baton.errors import InvalidRequestError
from baton.router.chat.forms import QWEN
from baton.router.chat.template import ChatTemplate
from baton.validation import checks
from baton.validation.limits import MAX_PROMPT_LENGTH

Turn = dict[str, Any]  # a message as a template reads it

_TEMPLATE_KEYS = ("role", "content", "reasoning_content", "name", "tool_calls", "tool_call_id")
_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"

_ASKED: Turn = {"role": "user", "content": "question"}
_PROBE_FUNCTION = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}


class _CallStyle(NamedTuple):
    text_arguments: bool = False  # and not an object
    null_content: bool = False  # beside calls


def _probe(count: int) -> list[Turn]:
    ids = [f"abcdefgh{index}" for index in range(count)]
    calls = [{"id": each, "function": {"name": "probe", "arguments": f'{{"key": "argument {each}"}}'}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": f"result {each}"} for each in ids]
    return [_ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


class TurnWriter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._takes_tools = "tools" in template.variables
        styles = (_CallStyle(*each) for each in product((False, True), repeat=2))
        self._style = next((style for style in styles if self._writes_calls(style, 1)), None)
        self._takes_parallel_calls = self._writes_calls(self._style or _CallStyle(), 2)
        probed = self._probed(_CallStyle(), 1)
        self._drops_calls = not self._style and probed is not None and "argument abcdefgh0" not in probed
        self._writes_results = self._takes_tools and "result abcdefgh0" in (probed or "")
        self._takes_system = self._try([{"role": "system", "content": "rules"}, _ASKED]) is not None
        self._must_alternate = self._try([_ASKED, _ASKED]) is None

    def variables(self, messages: Sequence[Message], functions: list[dict[str, Any]]) -> dict[str, Any]:
        """The template's `messages` and `tools`."""
        turns = [self._turn(each) for each in messages]
        tools = [_tool(each) for each in functions]
        lists_tools = bool(tools) and not self._takes_tools
        if lists_tools or self._drops_calls or not (self._style or self._takes_tools):
            turns = _with_calls_as_text(turns)
            if not self._writes_results:
                turns = _with_results_as_text(turns, joined=self._must_alternate)
        else:
            if self._style and not self._takes_parallel_calls:
                turns = _one_call_a_turn(turns)
            turns = _with_calls_in(self._style or _CallStyle(), turns)
        if lists_tools:
            turns = self._with_tools_as_text(turns, tools)
        return {"messages": turns, "tools": tools or None}

    def _turn(self, message: Message) -> Turn:
        given: Turn = {"content": "", **message}
        turn = {key: given[key] for key in _TEMPLATE_KEYS if key in given}
        if turn["role"] == "developer" and "developer" not in self._template.source:
            turn["role"] = "system"
        if "reasoning_content" in turn:
            turn["thinking"] = turn["reasoning_content"]  # as transformers does; templates read one or the other
        return turn

    def _with_tools_as_text(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=QWEN.spell("NAME", "{...}"))
        first, *others = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
        if not self._takes_system:
            return [first | {"content": f"{instructions}\n\n{first['content']}"}, *others]
        return [{"role": "system", "content": instructions}, *turns]

    def _writes_calls(self, style: _CallStyle, count: int) -> bool:
        text = self._probed(style, count) or ""
        return all(f"{part} abcdefgh{index}" in text for part in ("argument", "result") for index in range(count))

    def _probed(self, style: _CallStyle, count: int) -> str | None:
        tools = [_tool(_PROBE_FUNCTION)] if self._takes_tools else None
        return self._try(_with_calls_in(style, _probe(count)), tools)

    def _try(self, turns: list[Turn], tools: list[dict[str, Any]] | None = None) -> str | None:
        try:
            return self._template.render({"messages": turns, "tools": tools, "add_generation_prompt": True})
        except InvalidRequestError:
            return None


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    """With its keys in one order, so that the prompt is the same from every client."""
    keys = ("name", "description", "parameters")
    return {"type": "function", "function": {key: function[key] for key in keys if key in function}}


def _arguments(call: dict[str, Any], as_text: bool = False) -> Any:
    """What is no JSON stays the text that some model wrote."""
    text = call["function"].get("arguments") or "{}"
    try:
        return text if as_text else checks.json_object(MAX_PROMPT_LENGTH)("arguments", text)
    except InvalidRequestError:
        return text


def _with_calls_in(style: _CallStyle, turns: list[Turn]) -> list[Turn]:
    styled = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = [
                {
                    "id": call.get("id", ""),
                    "type": "function",
                    "function": {"name": call["function"]["name"], "arguments": _arguments(call, style.text_arguments)},
                }
                for call in turn["tool_calls"]
            ]
            if style.null_content and turn["content"]:
                styled.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = turn | {"tool_calls": calls} | ({"content": None} if style.null_content else {})
        styled.append(turn)
    return styled


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its result: the one with its id, or else the next."""
    apart = []
    at = 0
    while at < len(turns):
        turn = turns[at]
        at += 1
        if len(turn.get("tool_calls", ())) < 2:
            apart.append(turn)
            continue
        results = []
        while at < len(turns) and turns[at]["role"] == "tool":
            results.append(turns[at])
            at += 1
        ids = {call.get("id") for call in turn["tool_calls"]}
        for index, call in enumerate(turn["tool_calls"]):
            apart.append(({"role": "assistant", "content": ""} if index else turn) | {"tool_calls": [call]})
            own = [each for each in results if each.get("tool_call_id") == call.get("id")]
            if found := own or [each for each in results if each.get("tool_call_id") not in ids]:
                apart.append(found[0])
                results.remove(found[0])
        apart += results
    return apart


def _with_calls_as_text(turns: list[Turn]) -> list[Turn]:
    written = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = [
                QWEN.spell(call["function"]["name"], json.dumps(_arguments(call), ensure_ascii=False))
                for call in turn["tool_calls"]
            ]
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        written.append(turn)
    return written


def _with_results_as_text(turns: list[Turn], joined: bool) -> list[Turn]:
    """If `joined`, results share one turn with each other and with what the user says next."""
    written: list[Turn] = []
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            turn = {"role": "user", "content": f"The function returned: {turn['content']}"}
        if joined and after_result and turn["role"] == "user":
            written[-1]["content"] += "\n" + turn["content"]
        else:
            written.append(turn)
        after_result = is_result
    return written
