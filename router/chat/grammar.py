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
    MARKER,
    CallForm,
    NamedCall,
    ObjectCall,
    TaggedCall,
    Thinking,
    ThoughtForm,
)
from baton.requests.replies.parameters import Schema, alternatives, listed_values, type_names
from baton.router.chat.schemas import close_objects, relax, with_options

# JSON gets one fixed style, because with free whitespace a model can pad a value for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FREE_STYLE = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}
# A fence or a sentence may come before JSON, and a bracket may start a label.
_LINE_OF_JSON = re.compile(r'^[ \t]*+(?=\{|\[\s*+(?:["{\[\]\dtfn-]|\Z))', re.MULTILINE)
_OBJECT_IN_A_LINE = re.compile(r'\s(?=\{\s*+(?:"|\Z))')
_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+(?:"|\Z)', re.DOTALL)
_OTHER_SPACING = re.compile(r"[,:][^ ]|[^,:] |[\t\r\n]")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANYTHING = "/(?s:.*)/"
_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(with_options(schema, _STYLE), ensure_ascii=False)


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
        self._added_ids = added_ids
        self._thoughts = thoughts
        self._rules: dict[str, str] = {}

    def finish(self, thinking: Thinking, answers: list[str]) -> GuidedDecoding:
        start = f"start: {self._thought(thinking)} ({' | '.join(answers)})"
        return GuidedDecoding(grammar="\n".join([start, *(f"{name}: {body}" for name, body in self._rules.items())]))

    def answer(self, schema: Schema | None, form: CallForm | None, thinking: Thinking) -> str:
        """Return the expression for an answer: JSON if there is a schema, and else text that calls may follow."""
        if self._thoughts == ANALYSIS:
            header = "" if thinking is Thinking.NO else self._literal(FINAL)
            return f"{header} {_ANYTHING if schema is None else _json(schema)}"
        if schema is not None:
            return _json(schema)
        assert form
        if not form.opener:
            return r"/\s*[^{\s](?s:.*)/"
        self._rules["TEXT"] = self._without(*form.call_openers)
        if form.opener in self._added_ids:
            return "TEXT calls?"
        return f"TEXT | {self._text_until('lead', form.opener)} opened"

    def calls(self, chat: Chat, form: CallForm, thinking: Thinking) -> str:
        if form == HARMONY:
            self._rules["calls"] = " | ".join(map(self._call_in_channel, chat.callable_functions))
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
        self._rules |= {"calls": f"{opener} opened", "opened": opened, "call": call}
        return "calls"

    def _call(self, form: CallForm, function: dict[str, Any]) -> str:
        name = function["name"]
        schema = _parameters(function)
        match call := form.call:
            case ObjectCall(key):
                head = json.dumps(f'{{"name": "{name}", "{key}": ')
                return f'{head} {_json(schema)} "}}"'
            case NamedCall():
                head = self._literal(call.start + name)
                if call.numbered:
                    head = f"{self._literal(f'{call.start}functions.{name}:')} /[0-9]{{1,4}}/"
                if call.id_marker:
                    head += f" {self._literal(call.id_marker)} /[a-zA-Z0-9]{{9}}/"
                return f"{head} {self._literal(call.middle)} {_json(schema)} {self._literal(call.end)}"
            case TaggedCall():
                arguments = self._tagged_arguments(call, schema, strict=bool(function.get("strict")))
                return f"{self._literal(call.start + name + call.after_name)} {arguments} {self._literal(call.end)}"

    def _call_in_channel(self, function: dict[str, Any]) -> str:
        """Allow both headers: the template names the function before the channel, and the models name it after."""
        to = HARMONY.opener + function["name"]
        headers = f"{to}<|channel|>commentary json", f"<|channel|>commentary{to} <|constrain|>json"
        return (
            f"({' | '.join(map(self._literal, headers))}) {self._literal('<|message|>')} {_json(_parameters(function))}"
        )

    def _tagged_arguments(self, form: TaggedCall, parameters: Schema, strict: bool) -> str:
        """Return the expression for a call's arguments, which come in the schema's order as they do in JSON."""
        start, middle, end = map(self._literal, (form.before_key, form.after_key, form.after_value))
        listed = parameters.get("properties")
        if not isinstance(listed, dict) or not listed:
            is_closed = parameters.get("additionalProperties") is False
            return "" if is_closed else f"({start} /[a-zA-Z0-9_]+/ {middle} {self._bare_string(form, {})} {end})*"
        required = parameters["required"] if isinstance(parameters.get("required"), list) else []
        return " ".join(
            f"({start} {json.dumps(key, ensure_ascii=False)} {middle} "
            f"({self._bare_value(form, parameters, schema, strict)}) {end}){'' if key in required else '?'}"
            for key, schema in listed.items()
        )

    def _bare_value(self, form: TaggedCall, root: Schema, schema: Any, strict: bool) -> str:
        """Return the expression for a value between tags, with its closing tag."""
        choices = alternatives(root, schema)
        strings = [each for each in choices if "string" in type_names(each)]
        free = [each for each in strings if listed_values(each) is None]  # these allow any string
        if not choices:  # the schema does not tell the type, so any text will do
            free = [{}]
        if free:
            if strict and (asked := free[0].keys() & {"pattern", "format"}):
                raise InvalidRequestError(
                    f"this model writes strings without quotes, so their {min(asked)} cannot be enforced: "
                    'give the tool "strict": false'
                )
            return self._bare_string(form, free[0])
        values = [value for each in choices for value in listed_values(each) or _VALUES.get(str(each.get("type")), [])]
        spellings = [self._literal(form.spell_value(value)) or '""' for value in values]
        others = [each for each in choices if listed_values(each) is None and str(each.get("type")) not in _VALUES]
        shared = {key: root[key] for key in ("$defs", "definitions", "x-guidance") if key in root}
        spellings += [_json(shared | each) for each in others]
        return f"({' | '.join(spellings)}) {self._literal(form.value_end)}"

    def _bare_string(self, form: TaggedCall, schema: Schema) -> str:
        least, most = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
        if not least and most == "":
            return self._text_until("value", form.value_end.strip())
        name = f"VALUE_{least}_{most}".replace("-", "_")
        text = f"/(?s:.{{{least or 0},{most}}})/ & ~({_ANYTHING} {json.dumps(form.value_end.strip())} {_ANYTHING})"
        if form.value_end in self._added_ids:
            self._rules[name] = text
            return f"{name} {self._literal(form.value_end)}"
        self._rules[name] = f"({text}) {json.dumps(form.value_end)}"
        return name

    def _literal(self, text: str) -> str:
        """Return the expression for a fixed text. It names added tokens by their ids, as llguidance requires."""
        written = [""]  # texts and tokens alternate in it
        for part in MARKER.split(text):
            if part in self._added_ids:
                written += [f"<[{self._added_ids[part]}]>", ""]
            else:
                written[-1] += part
        return " ".join(
            part if at % 2 else json.dumps(part, ensure_ascii=False) for at, part in enumerate(written) if part
        )

    def _text_until(self, name: str, marker: str) -> str:
        """Return the expression for any text and then the marker."""
        if marker in self._added_ids:
            self._rules[name.upper()] = self._without(marker)
            return f"{name.upper()}? {self._literal(marker)}"
        self._rules[f"{name}[lazy]"] = f"{_ANYTHING} {self._literal(marker)}"
        return name

    @staticmethod
    def _without(*markers: str) -> str:
        return f"/(?s:.+)/ & ~({_ANYTHING} ({' | '.join(map(json.dumps, markers))}) {_ANYTHING})"

    def _thought(self, thinking: Thinking) -> str:
        if thinking is Thinking.NO:
            return ""
        form = self._thoughts
        rest = f"{self._text_until('thought', form.closer)} {self._literal(form.after_closer)}"
        return rest if thinking is Thinking.STARTED else f"({self._literal(form.opener)} {rest})?"


def _parameters(function: dict[str, Any]) -> Schema:
    schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
    if schema["type"] != "object":
        raise InvalidRequestError(f"the parameters of the tool {function['name']} must have the type object")
    schema = close_objects(schema)
    return schema if function.get("strict") else relax(schema)
