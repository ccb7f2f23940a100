"""The grammar of a chat reply: thoughts if the model has them, and then an answer or tool calls."""

import json
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from baton.chat import Chat, NamedTool
from baton.errors import InvalidRequestError
from baton.params import GuidedDecoding
from baton.router.chat.forms import END_THINK, THINK, CallForm
from baton.router.chat.schemas import close_objects, relax, with_options

# As for any JSON schema: with free whitespace, a model can pad a value for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FREE_STYLE = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}
# A fence or a sentence may come before JSON, and a bracket may start a label.
_LINE_OF_JSON = re.compile(r'^[ \t]*+(?=\{|\[\s*+(?:["{\[\]\dtfn-]|\Z))', re.MULTILINE)
_OBJECT_IN_A_LINE = re.compile(r'\s(?=\{\s*+(?:"|\Z))')
_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+(?:"|\Z)', re.DOTALL)
_OTHER_SPACING = re.compile(r"[,:][^ ]|[^,:] |[\t\r\n]")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANYTHING = "/(?s:.*)/"


class Thinking(Enum):
    """Where the prompt leaves the model."""

    NO = 1
    MAY_START = 2
    STARTED = 3


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(with_options(schema, _STYLE), ensure_ascii=False)


def _schema_of(guide: GuidedDecoding | None) -> dict[str, Any] | None:
    if guide and guide.json:
        return dict(json.loads(str(guide.json)))
    return {"type": "object"} if guide and guide.json_object else None


def _begun_json(text: str) -> str:
    if start := _LINE_OF_JSON.search(text):
        return text[start.end() :]
    value = text[start.end() :] if (start := _OBJECT_IN_A_LINE.search(text)) else ""
    bare = _STRING.sub("", value)
    return value if bare.count("{") > bare.count("}") else ""


def continuing(guide: GuidedDecoding | None, begun: str) -> tuple[GuidedDecoding | None, str]:
    """The guide for an answer that has begun, and the part of that start which is the guide's to judge."""
    if (schema := _schema_of(guide)) is None:
        return guide, begun
    if not (value := _begun_json(begun)):
        return guide, "" if begun.startswith("[") else begun
    if _OTHER_SPACING.search(_STRING.sub('""', value)):
        guide = GuidedDecoding(json=with_options(schema, _FREE_STYLE))
    return guide, value


class ReplyGrammar:
    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self._added_ids = added_ids

    def guide(
        self, chat: Chat, form: CallForm | None, thinking: Thinking, given: GuidedDecoding | None
    ) -> GuidedDecoding | None:
        """`form` is None if no tool may be called. Returns `given` itself where it needs no change."""
        schema = _schema_of(given)
        is_json = isinstance(schema, dict)
        forced = chat.tool_choice != "auto"
        if form and given and not is_json:
            raise InvalidRequestError("with tools, guided_decoding must be JSON, or tool_choice must be none")
        rules: list[str] = []
        answers = [_json(schema)] if isinstance(schema, dict) else []
        strict = any(tool["function"].get("strict") for tool in chat.tools)
        if form and (forced or is_json or strict or chat.allowed_tools):
            rules += self._call_rules(chat, form)
            if forced:
                answers = ["calls"]
            else:
                answers += ["calls"] if is_json else [self._text_or_calls(form, rules)]
        elif not is_json or thinking is Thinking.NO:
            return given
        start = f"start: {self._thoughts(thinking, rules)} answer"
        return GuidedDecoding(grammar="\n".join([start, f"answer: {' | '.join(answers)}", *rules]))

    def _marker(self, text: str) -> str:
        """llguidance never lets an added token stand for its text."""
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else json.dumps(text) if text else ""

    def _text_until(self, name: str, marker: str, rules: list[str]) -> str:
        """A rule for any text, and then the marker."""
        if marker in self._added_ids:
            rules.append(f"{name.upper()}: {self._without(marker)}")
            return f"{name.upper()}? {self._marker(marker)}"
        rules.append(f"{name}[lazy]: {_ANYTHING} {self._marker(marker)}")
        return name

    @staticmethod
    def _without(marker: str) -> str:
        return f"/(?s:.+)/ & ~({_ANYTHING} {json.dumps(marker)} {_ANYTHING})"

    def _thoughts(self, thinking: Thinking, rules: list[str]) -> str:
        if thinking is Thinking.NO:
            return ""
        rest = f'{self._text_until("thought", END_THINK, rules)} "\\n\\n"'
        return rest if thinking is Thinking.STARTED else f"({self._marker(THINK)} {rest})?"

    def _text_or_calls(self, form: CallForm, rules: list[str]) -> str:
        if not form.opener:
            return r"/\s*[^{\s](?s:.*)/ | calls"
        rules.append(f"TEXT: {self._without(form.opener)}")
        if form.opener in self._added_ids:
            return "TEXT | TEXT? calls"
        return f"TEXT | {self._text_until('lead', form.opener, rules)} opened"

    def _call_rules(self, chat: Chat, form: CallForm) -> list[str]:
        several = chat.parallel_tool_calls and bool(form.opener) and not isinstance(chat.tool_choice, NamedTool)
        calls = []
        for function in chat.callable_functions:
            head = json.dumps(f'{{"name": "{function["name"]}", "{form.arguments_key}": ')
            schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
            if schema["type"] != "object":
                raise InvalidRequestError(f"the parameters of the tool {function['name']} must have the type object")
            schema = close_objects(schema)
            calls.append(f'{head} {_json(schema if function.get("strict") else relax(schema))} "}}"')
        opener, before, after, closer = map(self._marker, (form.opener, form.before, form.after, form.closer))
        if form.between:
            before = f'" "? {before}'  # SentencePiece models put a space after the opener
        one = f"{before} call {after} {closer}"
        if form.between:
            opened = f"{before} call ({json.dumps(form.between)} call)* {after} {closer}" if several else one
        else:
            opened = f'{one} ("\\n" {opener} {one})*' if several else one
        return [f"calls: {opener} opened", f"opened: {opened}", f"call: {' | '.join(calls)}"]
