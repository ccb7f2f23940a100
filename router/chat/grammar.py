"""The grammar of a chat reply: thoughts if the model has them, and then an answer or tool calls."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from baton.chat import Chat, NamedTool
from baton.errors import InvalidRequestError
from baton.params import GuidedDecoding
from baton.router.chat.forms import END_THINK, THINK, CallForm

# As for any JSON schema: with free whitespace, a model can pad a value for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANYTHING = "/(?s:.*)/"


class Thinking(Enum):
    """Where the prompt leaves the model."""

    NO = 1
    MAY_START = 2
    STARTED = 3


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    own = schema.get("x-guidance", {})
    style = (_STYLE | {"lenient": lenient} | own) if isinstance(own, dict) else own
    return "%json " + json.dumps(schema | {"x-guidance": style}, ensure_ascii=False)


class ReplyGrammar:
    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self._added_ids = added_ids

    def guide(
        self, chat: Chat, form: CallForm | None, thinking: Thinking, given: GuidedDecoding | None
    ) -> GuidedDecoding | None:
        """`form` is None if no tool may be called. Returns `given` itself where it needs no change."""
        schema = given and ({"type": "object"} if given.json_object else given.json and json.loads(str(given.json)))
        is_json = isinstance(schema, dict)
        forced = chat.tool_choice != "auto"
        if form and given and not is_json:
            raise InvalidRequestError("with tools, guided_decoding must be JSON, or tool_choice must be none")
        rules: list[str] = []
        answers = [_json(schema)] if isinstance(schema, dict) else []
        if form and (forced or is_json or any(tool["function"].get("strict") for tool in chat.tools)):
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
        functions: Sequence[dict[str, Any]] = [tool["function"] for tool in chat.tools]
        several = chat.parallel_tool_calls and bool(form.opener)
        if isinstance(chat.tool_choice, NamedTool):
            functions = [each for each in functions if each["name"] == chat.tool_choice.name]
            several = False
        calls = []
        for function in functions:
            head = json.dumps(f'{{"name": "{function["name"]}", "{form.arguments_key}": ')
            schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
            if schema["type"] != "object":
                raise InvalidRequestError(f"the parameters of the tool {function['name']} must have the type object")
            calls.append(f'{head} {_json(schema, lenient=not function.get("strict"))} "}}"')
        opener, before, after, closer = map(self._marker, (form.opener, form.before, form.after, form.closer))
        if form.between:
            before = f'" "? {before}'  # SentencePiece models put a space after the opener
        one = f"{before} call {after} {closer}"
        if form.between:
            opened = f"{before} call ({json.dumps(form.between)} call)* {after} {closer}" if several else one
        else:
            opened = f'{one} ("\\n" {opener} {one})*' if several else one
        return [f"calls: {opener} opened", f"opened: {opened}", f"call: {' | '.join(calls)}"]
