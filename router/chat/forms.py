"""How each family of models writes a tool call, and how to read one."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NoReturn

from baton.chat import FUNCTION_NAME, FunctionCall

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class CallForm:
    """Calls are `opener`, `before`, JSON objects with `between` them, `after` and `closer`."""

    opener: str = ""  # without one, a call is a reply that starts with a brace
    before: str = ""
    between: str | None = None  # None if each call has an opener of its own, or there is only one
    after: str = ""
    closer: str = ""
    arguments_key: str = "arguments"

    def spell(self, name: str, arguments: str) -> str:
        call = f'{{"name": {json.dumps(name)}, "{self.arguments_key}": {arguments}}}'
        return self.opener + self.before + call + self.after + self.closer


QWEN = CallForm("<tool_call>", "\n", None, "\n", "</tool_call>")
MISTRAL = CallForm("[TOOL_CALLS]", "[", ", ", "]")
LLAMA = CallForm(arguments_key="parameters")


def form_of(template: str) -> CallForm | None:
    """The form in which a template writes earlier calls."""
    if "<function=" in template or "<arg_key>" in template or "[ARGS]" in template:
        return None  # these share a marker with a form below, and do not write JSON objects after it
    if QWEN.opener in template:
        return QWEN
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA if '"parameters": ' in template and "<|start_header_id|>" in template else None


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_no_constant)
_SPACE = re.compile(r"[\s:,]*")
_PUNCTUATION = re.compile(r"[\s\[\],;]*")
_ENDING = re.compile(r"[\s\];]*")


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    assert match
    return match.end()


def _members(text: str) -> dict[str, str]:
    """The values of a valid JSON object, each as it was written."""
    members = {}
    at = _end(_SPACE, text, 1)
    while text[at] != "}":
        key, at = _DECODER.raw_decode(text, at)
        start = _end(_SPACE, text, at)
        at = _DECODER.raw_decode(text, start)[1]
        members[key] = text[start:at]
        at = _end(_SPACE, text, at)
    return members


def _call_at(text: str, start: int) -> tuple[FunctionCall, int] | None:
    try:
        content, end = _DECODER.raw_decode(text, start)
        if not isinstance(content, dict):
            return None
        members = _members(text[start:end])
    except (ValueError, RecursionError):
        return None
    name = content.get("name")
    arguments = members.get("arguments") or members.get("parameters", "{}")
    if not isinstance(name, str) or not FUNCTION_NAME.fullmatch(name) or not arguments.startswith("{"):
        return None
    return {"name": name, "arguments": arguments}, end


def read_calls(text: str, form: CallForm, names: Collection[str]) -> tuple[list[FunctionCall], str]:
    """The calls in a text that starts with one, and the text that is no call."""
    calls: list[FunctionCall] = []
    others = []
    at = 0
    while (opened := text.find(form.opener, at)) >= 0:
        found = []
        end = opened + len(form.opener)
        while call := _call_at(text, _end(_PUNCTUATION, text, end)):
            if not form.opener and call[0]["name"] not in names:
                break  # with no marker to go by, it may be an answer in JSON
            found.append(call[0])
            end = call[1]
        if found:
            calls += found
            others.append(text[at:opened])
            end = _end(_ENDING, text, end)
            at = end + len(form.closer) * text.startswith(form.closer, end)
        else:
            others.append(text[at:end])
            at = end
        if not form.opener:
            break
    rest = "".join(others) + text[at:]
    return calls, rest.strip() if calls else rest
