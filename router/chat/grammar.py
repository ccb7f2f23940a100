"""The grammar of a chat reply: thoughts if the model has them, and then an answer or tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from baton.chat import Chat, NamedTool
from baton.errors import InvalidRequestError
from baton.params import GuidedDecoding
from baton.requests.replies.channels import FINAL
from baton.requests.replies.forms import (
    ANALYSIS,
    HARMONY,
    BracedCall,
    CallForm,
    NamedCall,
    ObjectCall,
    TaggedCall,
    Thinking,
    ThoughtForm,
)
from baton.requests.replies.parameters import Schema, alternatives, listed_values, type_names
from baton.router.chat.braces import BracedGrammar
from baton.router.chat.lark import ANYTHING, Rules, json_value, quoted
from baton.router.chat.schemas import close_objects, relax, with_options

_FREE_STYLE = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}
# A fence or a sentence may come before JSON, and a bracket may start a label.
_LINE_OF_JSON = re.compile(r'^[ \t]*+(?=\{|\[\s*+(?:["{\[\]\dtfn-]|\Z))', re.MULTILINE)
_OBJECT_IN_A_LINE = re.compile(r'\s(?=\{\s*+(?:"|\Z))')
_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+(?:"|\Z)', re.DOTALL)
_OTHER_SPACING = re.compile(r"[,:][^ ]|[^,:] |[\t\r\n]")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_LAYOUT = r"/\n{1,2}/?"  # templates put line breaks before a call, even if no content comes first
_NO_STRINGS = ["array", "boolean", "null", "number", "object"]
_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def _schema_of(guide: GuidedDecoding | None) -> dict[str, Any] | None:
    if guide and guide.json:
        return dict(json.loads(str(guide.json)))
    return {"type": "object"} if guide and guide.json_object else None


def _begun_json(text: str) -> str:
    """Return the JSON value that a begun answer ends in, or "" if it has opened none."""
    if start := _LINE_OF_JSON.search(text):
        return text[start.end() :]
    value = text[start.end() :] if (start := _OBJECT_IN_A_LINE.search(text)) else ""
    bare = _STRING.sub("", value)
    return value if bare.count("{") > bare.count("}") else ""


def continuing(guide: GuidedDecoding | None, begun: str) -> tuple[GuidedDecoding | None, str]:
    """Return the guide for an answer that has begun, and the part of that beginning which the guide must accept."""
    schema = _schema_of(guide)
    if schema is None:
        return guide, begun
    value = _begun_json(begun)
    if not value:
        return guide, "" if begun.startswith("[") else begun
    if _OTHER_SPACING.search(_STRING.sub('""', value)):
        guide = GuidedDecoding(json=with_options(schema, _FREE_STYLE))
    return guide, value


def reply_guide(
    chat: Chat,
    form: CallForm | None,
    thinking: Thinking,
    given: GuidedDecoding | None,
    grammar: "ReplyGrammar",
) -> GuidedDecoding | None:
    """Return the guide for a whole reply, which is the request's `given` one itself if that needs no change.

    `form` is None if no tool may be called.
    """
    schema = _schema_of(given)
    forced = chat.tool_choice != "auto"
    if form and given and schema is None:
        raise InvalidRequestError("with tools, guided_decoding must be JSON, or tool_choice must be none")
    strict = any(tool["function"].get("strict") for tool in chat.tools)
    answers = []
    if form and (forced or schema is not None or strict or chat.allowed_tools):
        answers.append(grammar.calls(chat, form, thinking))
    elif schema is None or thinking is Thinking.NO:
        return given
    if not (form and forced):
        answers.append(grammar.answer(schema, form, thinking))
    return grammar.finish(thinking, answers)


class ReplyGrammar:
    """Writes one grammar, in llguidance's Lark. Its methods return expressions, and keep the rules that those need."""

    def __init__(self, added_ids: Mapping[str, int], thoughts: ThoughtForm) -> None:
        self._thoughts = thoughts
        self._rules = Rules(added_ids)
        self._literal = self._rules.literal

    def finish(self, thinking: Thinking, answers: list[str]) -> GuidedDecoding:
        start = f"start: {self._thought(thinking)} ({' | '.join(answers)})"
        rules = (f"{name}: {body}" for name, body in self._rules.bodies.items())
        return GuidedDecoding(grammar="\n".join([start, *rules]))

    def answer(self, schema: Schema | None, form: CallForm | None, thinking: Thinking) -> str:
        """Return the expression for an answer: JSON if there is a schema, and else text that calls may follow."""
        if self._thoughts == ANALYSIS:
            header = "" if thinking is Thinking.NO else self._literal(FINAL)
            return f"{header} {ANYTHING if schema is None else json_value(schema)}"
        if schema is not None:
            return json_value(schema)
        assert form
        if not form.opener:
            return r"/\s*[^{\s](?s:.*)/"
        self._rules.bodies["TEXT"] = self._rules.text_without(*form.call_openers)
        if self._rules.token_in(form.opener) == form.opener:
            return "TEXT calls?"
        return f"TEXT | {self._rules.text_until('lead', form.opener)} opened"

    def calls(self, chat: Chat, form: CallForm, thinking: Thinking) -> str:
        if form == HARMONY:
            self._rules.bodies["calls"] = " | ".join(map(self._call_in_channel, chat.callable_functions))
            if thinking is Thinking.NO:  # the prompt ends inside a message, which must end first
                return f"{self._literal(ANALYSIS.closer + ANALYSIS.after_closer)} calls"
            return "calls"
        several = chat.parallel_tool_calls and bool(form.opener) and not isinstance(chat.tool_choice, NamedTool)
        opener, before, after, closer = map(self._literal, (form.opener, form.before, form.after, form.closer))
        if form.between and form.before:
            before = f'" "? {before}'  # SentencePiece models put a space after the opener
        one = f"{before} call {after} {closer}"
        opened = one  # all that follows the first opener
        if several and form.between is None:
            opened = f"{one} ({self._literal(form.joint)} {opener} {one})*"
        elif several and form.between is not None:
            opened = f"{before} call ({self._literal(form.between)} call)* {after} {closer}"
        call = " | ".join(self._call(form, function) for function in chat.callable_functions)
        self._rules.bodies |= {"calls": f"{opener} opened", "opened": opened, "call": call}
        return f"{_LAYOUT} calls" if form.opener else "calls"

    def _call(self, form: CallForm, function: dict[str, Any]) -> str:
        name = function["name"]
        schema = _parameters(function)
        strict = bool(function.get("strict"))
        match call := form.call:
            case ObjectCall(key):
                head = json.dumps(f'{{"name": "{name}", "{key}": ')
                return f'{head} {json_value(schema)} "}}"'
            case NamedCall():
                head = self._literal(call.start + name)
                if call.numbered:
                    head = f"{self._literal(f'{call.start}functions.{name}:')} /[0-9]{{1,4}}/"
                if call.id_marker:
                    head += f" {self._literal(call.id_marker)} /[a-zA-Z0-9]{{9}}/"
                return f"{head} {self._literal(call.middle)} {json_value(schema)} {self._literal(call.end)}"
            case TaggedCall():
                arguments = self._tagged_arguments(call, schema, strict)
                if call.marks_strings:
                    arguments += r' "\n"?'  # DeepSeek writes an empty line where there are no arguments
                return f"{self._literal(call.spell_name(name))} {arguments} {self._literal(call.end)}"
            case BracedCall():
                return f"{quoted(call.start + name)} {BracedGrammar(self._rules, call, schema, strict).arguments()}"

    def _call_in_channel(self, function: dict[str, Any]) -> str:
        """Allow both headers: the template names the function before the channel, and the models name it after."""
        to = HARMONY.opener + function["name"]
        headers = f"{to}<|channel|>commentary json", f"<|channel|>commentary{to} <|constrain|>json"
        header = " | ".join(map(self._literal, headers))
        return f"({header}) {self._literal('<|message|>')} {json_value(_parameters(function))}"

    def _tagged_arguments(self, form: TaggedCall, parameters: Schema, strict: bool) -> str:
        """Return the expression for a call's arguments, which come in the schema's order as they do in JSON."""
        start, end = map(self._literal, (form.before_key + form.quote, form.after_value))
        listed = parameters.get("properties")
        if not isinstance(listed, dict) or not listed:
            is_closed = parameters.get("additionalProperties") is False
            return "" if is_closed else f"({start} /[a-zA-Z0-9_]+/ {self._tagged_value(form, {}, {}, strict)} {end})*"
        required = parameters["required"] if isinstance(parameters.get("required"), list) else []
        return " ".join(
            f"({start} {quoted(key)} {self._tagged_value(form, parameters, schema, strict)} {end})"
            + ("" if key in required else "?")
            for key, schema in listed.items()
        )

    def _tagged_value(self, form: TaggedCall, root: Schema, schema: Any, strict: bool) -> str:
        """Return the expression for all that follows a key, up to the value's closing tag and with that tag."""
        as_string, as_other = (self._literal(form.between_key_and_value(is_string)) for is_string in (True, False))
        end = self._literal(form.value_end)
        choices = alternatives(root, schema)
        free = [each for each in choices if "string" in type_names(each) and listed_values(each) is None]
        spellings = []
        if free or not choices:  # any string will do, also if the schema does not tell the type
            string = self._rules.unescaped_string(free[0] if free else {}, form.value_end, strict)
            spellings.append(f"{as_string} {string}")
            if not form.marks_strings:
                return spellings[0]  # that text can spell a value of any other type too
        shared = {key: root[key] for key in ("$defs", "definitions", "x-guidance") if key in root}
        for choice in choices or [{"type": _NO_STRINGS}]:
            if values := listed_values(choice) or _VALUES.get(str(choice.get("type"))):
                for value in values:
                    middle = as_string if isinstance(value, str) else as_other
                    spellings.append(f"{middle} {self._literal(form.spell_value(value))} {end}")
            elif types := sorted(type_names(choice) - {"string"}):
                spellings.append(f"{as_other} {json_value(shared | choice | {'type': types})} {end}")
        return f"({' | '.join(spellings)})"

    def _thought(self, thinking: Thinking) -> str:
        if thinking is Thinking.NO:
            return ""
        form = self._thoughts
        rest = f"{self._rules.text_until('thought', form.closer)} {self._literal(form.after_closer)}"
        return rest if thinking is Thinking.STARTED else f"({self._literal(form.opener)} {rest})?"


def _parameters(function: dict[str, Any]) -> Schema:
    schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
    if schema["type"] != "object":
        raise InvalidRequestError(f"the parameters of the tool {function['name']} must have the type object")
    schema = close_objects(schema)
    return schema if function.get("strict") else relax(schema)
