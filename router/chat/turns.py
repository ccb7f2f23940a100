"""Fits OpenAI's messages to what one template can write.

Templates differ in what they take, and drop or refuse the rest. So each is tried on small conversations first.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, product, takewhile
from typing import Any, NamedTuple

from baton.chat import AnyMessage
from baton.errors import InvalidRequestError
from baton.requests.replies import forms
from baton.requests.replies.forms import (
    MISTRAL_THINK,
    QWEN,
    THINK,
    BracedCall,
    CallForm,
    TaggedCall,
    ThoughtForm,
    form_of,
    thoughts_of,
)
from baton.router.chat.history import (
    SYSTEM_ROLES,
    EarlierCall,
    IdForm,
    Turn,
    exchanges,
    match_results,
    result_as_text,
    turns_of,
    with_stray_results_as_text,
)
from baton.router.chat.template import ChatTemplate
from baton.router.chat.typescript import as_typescript

_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"

_ASKED: Turn = {"role": "user", "content": "question"}
_RULES: Turn = {"role": "system", "content": "rules"}
_NOTICE: Turn = {"role": "system", "content": "<notice>"}
_ANSWERED: Turn = {"role": "assistant", "content": "<answer>"}
# These stand in for a function's missing fields, if the template needs them.
_EMPTY_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_PROBE_FUNCTION = {"name": "probe", **_EMPTY_FIELDS}
_PROBE_IDS = ("abcdefgh0", "abcdefgh1")


class _CallStyle(NamedTuple):
    """How a template wants earlier calls."""

    text_arguments: bool = False  # the arguments are JSON text, and not an object
    null_content: bool = False  # a turn with calls has None as its content


def _probe(ids: Sequence[str]) -> list[Turn]:
    """Return a question, a turn with a call for each id, and their results."""
    arguments = [{"key": f"argument {each}"} for each in ids]
    calls = [
        EarlierCall(call_id, "probe", json.dumps(each), each) for call_id, each in zip(ids, arguments, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": f"result {each}"} for each in ids]
    return [_ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


_ONE_CALL = _probe(_PROBE_IDS[:1])


class TurnWriter:
    """Knows what one template takes, and rewrites turns to fit it. It also knows the forms of its calls and thoughts.

    The constructor learns all that by rendering small conversations, and looking at what comes out or is refused.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._takes_tools = "tools" in template.variables
        self.form = form_of(template.source, self._takes_tools)

        # How does it write calls and their results? The style is None if it writes them in none.
        styles = (_CallStyle(*each) for each in product((False, True), repeat=2))
        self._style = next((style for style in styles if self._writes_calls(style, 1)), None)
        self._takes_parallel_calls = self._writes_calls(self._style or _CallStyle(), 2)
        probed = self._probed(_CallStyle(), _ONE_CALL)
        self._drops_calls = not self._style and probed is not None and "argument abcdefgh0" not in probed
        self._writes_results = self._takes_tools and "result abcdefgh0" in (probed or "")
        if self.form == forms.QWEN_XML and "<parameter=key>argument" in (probed or ""):
            self.form = forms.MIMO  # its tags are the same, but it puts no line breaks around a value
        asked, calling, result = _ONE_CALL
        with_text = self._probed(self._style or _CallStyle(), [asked, calling | _ANSWERED, result])
        self._moves_text_after_results = _in_order(with_text, "result abcdefgh0", "<answer>")

        # Which orders of roles does it take?
        self._takes_system = self._try([_RULES, _ASKED]) is not None
        self._must_alternate = self._try([_ASKED, _ASKED]) is None
        self._takes_user_after_result = not self._style or bool(
            self._try([*_with_calls_in(self._style, _ONE_CALL), _ASKED])
        )
        self._takes_second_system = _in_order(self._try([_RULES, _NOTICE, _ASKED]), "rules", "<notice>")
        self._takes_later_system = _in_order(self._try([_ASKED, _ANSWERED, _NOTICE, _ASKED]), "<answer>", "<notice>")

        # What does it need of tools, ids and arguments?
        self._needed_fields = {key: empty for key, empty in _EMPTY_FIELDS.items() if self._needs_field(key)}
        self._id_form = self._find_id_form()
        self._needs_object_arguments = self._find_need_for_objects()
        stray = self._try([_ASKED, _ANSWERED, _ONE_CALL[-1]])
        self.loses_stray_results = bool(self._style) and "result abcdefgh0" not in (stray or "")

        # How does it write thoughts?
        self.thoughts = thoughts_of(template.source)
        self._thinks_in_parts = self.thoughts == MISTRAL_THINK and "reasoning_content" not in template.source
        thinking = _with_calls_in(self._style or _CallStyle(), _ONE_CALL)
        thinking[1] |= {"content": "<answer>", "thinking": "<thought>"}
        self._refuses_thought_and_text = bool(self._style) and self._try(thinking) is None
        if self.thoughts == THINK:
            self.thoughts = self._laid_out(THINK)

        # `frames_turns_with` looks for markers in these samples.
        dialogue = [_ASKED, _ANSWERED, _ASKED]
        self._plain_sample = self._try([_RULES, *dialogue]) or self._try(dialogue) or ""
        self._result_sample = self._probed(self._style or _CallStyle(), _ONE_CALL) or ""
        self._call_sample = self._probed(self._style or _CallStyle(), _ONE_CALL[:-1]) or self._result_sample

    def turns(self, messages: Sequence[AnyMessage]) -> list[Turn]:
        """Return one turn for each message. A result that the template cannot write without its call is a user's."""
        turns = turns_of(messages, self._id_form)
        return with_stray_results_as_text(turns) if self.loses_stray_results else turns

    def frames_turns_with(self, marker: str) -> bool:
        """Return whether the template writes this around plain turns, or around a tool's result."""
        return marker in self._plain_sample or (marker in self._result_sample and marker not in self._call_sample)

    def variables(self, turns: Sequence[Turn], functions: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the template's `messages` and `tools`, and any other form of the tools that it takes."""
        turns = self._with_system_in_place([self._fitted(each) for each in turns])
        tools = [_tool(self._needed_fields | each) for each in functions]
        lists_tools = bool(tools) and not self._takes_tools
        form = self.form or QWEN
        if (lists_tools and form == QWEN) or self._drops_calls or not (self._style or self._takes_tools):
            turns = _with_calls_as_text(turns, form)
            if not self._writes_results:
                turns = _with_results_as_text(turns, joined=self._must_alternate)
        else:
            if self._style and not self._takes_parallel_calls:
                turns = _one_call_a_turn(turns)
            if self._moves_text_after_results:
                turns = _with_text_before_calls(turns)
            turns = _with_calls_in(self._style or _CallStyle(), turns)
        if lists_tools:
            turns = self._with_tools_as_text(turns, tools)
        turns = self._folded(turns)
        if self._thinks_in_parts:
            turns = list(map(_with_thoughts_as_part, turns))
        if self.form == forms.KIMI:  # the class of its tokenizer sorts the tools' keys
            tools = json.loads(json.dumps(tools, sort_keys=True))
        variables: dict[str, Any] = {"messages": turns, "tools": tools or None}
        if tools and "tools_ts_str" in self._template.variables:
            variables["tools_ts_str"] = as_typescript([tool["function"] for tool in tools])
        return variables

    def _fitted(self, turn: Turn) -> Turn:
        turn = dict(turn)
        if turn["role"] == "developer" and "developer" not in self._template.source:
            turn["role"] = "system"
        if self._refuses_thought_and_text and all(map(turn.get, ("reasoning_content", "content", "tool_calls"))):
            turn |= {"reasoning_content": f"{turn['reasoning_content']}\n{turn['content']}", "content": ""}
        if self._needs_object_arguments and "tool_calls" in turn:
            turn["tool_calls"] = list(map(_with_object_arguments, turn["tool_calls"]))
        if "reasoning_content" in turn:
            turn["thinking"] = turn["reasoning_content"]  # as transformers does; templates read one or the other
        return turn

    def _with_system_in_place(self, turns: list[Turn]) -> list[Turn]:
        """Join the opening system messages, and give later ones to the user, where the template needs that.

        Some templates drop or refuse a second system message. Others move it to the top, which loses the cache.
        """
        placed = list(takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, turns))
        later = turns[len(placed) :]
        if len(placed) > 1 and not self._takes_second_system:
            placed = [placed[0] | {"content": "\n\n".join(turn["content"] for turn in placed)}]
        for turn in later:
            is_moved = turn["role"] in SYSTEM_ROLES and not self._takes_later_system
            placed.append(turn | {"role": "user"} if is_moved else turn)
        return placed

    def _folded(self, turns: list[Turn]) -> list[Turn]:
        """Join a user's text to the turn before it, where the template would refuse the two in a row."""
        refused = {
            "system": not self._takes_system,
            "user": self._must_alternate,
            "tool": not self._takes_user_after_result,
        }
        folded: list[Turn] = []
        contents: list[list[str]] = []
        for turn in turns:
            if folded and turn["role"] == "user" and refused.get(folded[-1]["role"]):
                contents[-1].append(turn["content"])
                if folded[-1]["role"] != "tool":
                    folded[-1] = turn
            else:
                folded.append(turn)
                contents.append([turn["content"]])
        return _with_contents(folded, contents, "\n\n")

    def _laid_out(self, form: ThoughtForm) -> ThoughtForm:
        """Return the form with the whitespace that the template puts around the closer, if it writes thoughts."""
        thoughtful = _ANSWERED | {"reasoning_content": "<thought>"}
        asked, calling, result = _with_calls_in(self._style or _CallStyle(), _ONE_CALL)
        switch = self._template.thinking_switch
        thinking = {switch: True} if switch else {}
        # Some templates keep only the thoughts that lead to a call.
        for turns in ([asked, thoughtful], [asked, calling | thoughtful, result]):
            text = self._try(turns, None, **thinking) or ""
            if found := re.search(rf"<thought>(\s*){form.closer}(\s*)<answer>", text):
                return replace(form, before_closer=found[1], after_closer=found[2])
        return form

    def _with_tools_as_text(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=_example(self.form or QWEN))
        first, *others = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
        if not self._takes_system:
            return [first | {"content": f"{instructions}\n\n{first['content']}"}, *others]
        return [{"role": "system", "content": instructions}, *turns]

    def _needs_field(self, key: str) -> bool:
        function = {name: value for name, value in _PROBE_FUNCTION.items() if name != key}
        return self._takes_tools and self._try([_ASKED], [_tool(function)]) is None

    def _find_id_form(self) -> IdForm:
        if self.form == forms.KIMI:
            return IdForm.NUMBERED
        if self.form in (forms.MISTRAL, forms.MISTRAL_WITH_IDS):
            return IdForm.SHORT
        if not self._style:
            return IdForm.ANY
        if self._probed(self._style, _probe(["call_of_another_server"])) is None:
            return IdForm.SHORT
        *calling, result = _probe([""])
        without_id = {"role": "tool", "content": result["content"]}
        return IdForm.ANY if self._probed(self._style, [*calling, without_id]) else IdForm.PRESENT

    def _find_need_for_objects(self) -> bool:
        if self.form and isinstance(self.form.call, TaggedCall | BracedCall):
            return True
        asked, calling, result = _ONE_CALL
        cut_short = calling | {"tool_calls": [calling["tool_calls"][0]._replace(text="{", arguments="{")]}
        return self._style is not None and self._probed(self._style, [asked, cut_short, result]) is None

    def _writes_calls(self, style: _CallStyle, num_calls: int) -> bool:
        ids = _PROBE_IDS[:num_calls]
        text = self._probed(style, _probe(ids)) or ""
        return all(f"{part} {each}" in text for part in ("argument", "result") for each in ids)

    def _probed(self, style: _CallStyle, turns: list[Turn]) -> str | None:
        tools = [_tool(_PROBE_FUNCTION)] if self._takes_tools else None
        return self._try(_with_calls_in(style, turns), tools)

    def _try(self, turns: list[Turn], tools: list[dict[str, Any]] | None = None, **more: Any) -> str | None:
        try:
            return self._template.render({"messages": turns, "tools": tools, "add_generation_prompt": True} | more)
        except InvalidRequestError:
            return None


def _in_order(text: str | None, first: str, second: str) -> bool:
    return second in (text or "").partition(first)[2]


def _example(form: CallForm) -> str:
    return form.spell([("NAME", {})]).replace("{}", "{...}")


def _with_thoughts_as_part(turn: Turn) -> Turn:
    if not turn.get("thinking"):
        return turn
    text = [{"type": "text", "text": turn["content"]}] if turn["content"] else []
    return turn | {"content": [{"type": "thinking", "thinking": turn["thinking"]}, *text]}


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    """Return a tool with its keys in one order, so that the prompt is the same from every client."""
    keys = ("name", "description", "parameters")
    return {"type": "function", "function": {key: function[key] for key in keys if key in function}}


def with_plain_schema(function: dict[str, Any]) -> dict[str, Any]:
    """Put a tool's schema in the few shapes that templates expect. It is for a template that refused the original.

    Such a template adds a choice's default to a string, reads keys of the schema `true`, or loops over `required`.
    """
    return function | {"parameters": _plain_schema(function["parameters"])} if "parameters" in function else function


def _plain_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_plain_schema, schema))
    if not isinstance(schema, dict):
        return {}
    plain = dict(schema)
    for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf"):
        if key in schema:
            plain[key] = _plain_schema(schema[key])
    if isinstance(schema.get("properties"), dict):
        plain["properties"] = {name: _plain_schema(each) for name, each in schema["properties"].items()}
    if not isinstance(schema.get("required", []), list):
        del plain["required"]
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
        plain["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return plain


def _with_object_arguments(call: EarlierCall) -> EarlierCall:
    """Drop arguments that are no object. A template that writes each argument by itself cannot write those."""
    return call if isinstance(call.arguments, dict) else call._replace(text="{}", arguments={})


def _with_calls_in(style: _CallStyle, turns: list[Turn]) -> list[Turn]:
    styled = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.text if style.text_arguments else call.arguments},
                }
                for call in turn["tool_calls"]
            ]
            if style.null_content and turn["content"]:
                styled.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = turn | {"tool_calls": calls}
            if style.null_content:
                turn["content"] = None
        styled.append(turn)
    return styled


def _with_text_before_calls(turns: list[Turn]) -> list[Turn]:
    """Give the text beside calls a turn of its own, before them.

    Gemma 4's template would write that text after the results and end the turn there, so that no reply could follow.
    """
    apart = []
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            apart.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        apart.append(turn)
    return apart


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Give each call a turn of its own, and put its result right after it."""
    apart: list[Turn] = []
    for exchange in exchanges(turns):
        own = turns[exchange.start : exchange.stop]
        calls = [call for turn in own for call in turn.get("tool_calls", ())]
        if len(calls) < 2:
            apart += own
            continue
        answered, strays = match_results(calls, [turn for turn in own if turn["role"] == "tool"])
        indices = count()
        for turn in takewhile(lambda each: each["role"] == "assistant", own):
            if "tool_calls" not in turn:
                apart.append(turn)
            for at, call in enumerate(turn.get("tool_calls", ())):
                apart.append(({"role": "assistant", "content": ""} if at else turn) | {"tool_calls": [call]})
                if result := answered.get(next(indices)):
                    apart.append(result)
        apart += strays
        apart += [turn for turn in own if turn["role"] not in ("assistant", "tool")]
    return apart


def _with_calls_as_text(turns: list[Turn], form: CallForm) -> list[Turn]:
    written = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = form.spell([(call.name, call.arguments) for call in turn["tool_calls"]])
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = "\n".join(filter(None, [turn["content"], calls]))
        written.append(turn)
    return written


def _with_results_as_text(turns: list[Turn], joined: bool) -> list[Turn]:
    """Make user's turns of results. If they are `joined`, they share one with each other and the user's next text."""
    written: list[Turn] = []
    contents: list[list[str]] = []
    after_result = False
    for given in turns:
        turn = result_as_text(given)
        if joined and after_result and turn["role"] == "user":
            contents[-1].append(turn["content"])
        else:
            written.append(turn)
            contents.append([turn["content"]])
        after_result = given["role"] == "tool"
    return _with_contents(written, contents, "\n")


def _with_contents(turns: list[Turn], contents: list[list[str]], separator: str) -> list[Turn]:
    """Join each turn's texts once, since a string that grew turn by turn would be copied every time."""
    return [
        turn | {"content": separator.join(texts)} if len(texts) > 1 else turn
        for turn, texts in zip(turns, contents, strict=True)
    ]
