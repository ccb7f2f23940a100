"""Reading JSON as a model writes it, and passing it on while it comes.

Valid JSON passes unchanged. These slips have one meaning, and are mended: a raw control character in a string,
a comma before a closing bracket, a key without quotes, Python's quotes and constants, and a regex's single backslashes.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NoReturn

from baton.requests.markers import markers_of
from baton.requests.replies.forms import as_json
from baton.requests.replies.parameters import TYPE_NAMES, has_type
from baton.requests.replies.scanner import SPACE, Label, NoCallError, Scanner, Sink, Waiting

NULLS = ("null", "None")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?\d[\d.eE+-]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_PLAIN = {quote: re.compile(rf'[^{quote}"\\\x00-\x1f]*') for quote in "\"'"}
_JSON_ESCAPES = '"\\/bfnrtu'
_REGEX_ESCAPES = "dDsSwW.()[]{}+*?|^"  # neither JSON nor Python gives them a meaning
_BETWEEN_VALUES = re.compile(r"[\s:]*")
# What is left of a broken string reaches to the line's end, the next object or a marker. It may have tags of its own.
_LEFTOVERS_END = markers_of("\n", "{", "<|", "<｜", "<tool_call>", "</tool_call>", "<tool_call|>", "</TOOLCALL>")


def _refuse(constant: str) -> NoReturn:
    raise NoCallError


def parse(written: str) -> Any:
    """Return the value of a JSON text. NaN and Infinity are not JSON."""
    try:
        return json.loads(written, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise NoCallError from None


def read_whole_value(text: Scanner) -> Waiting[str]:
    parts: list[str] = []
    yield from read_value(text, parts.append)
    return "".join(parts)


def read_value(text: Scanner, sink: Sink) -> Waiting[None]:
    """Take one value. It gives up at a word that JSON cannot have, and leaves the other checks to `parse`."""
    depth = 0
    while True:
        if (yield from text.is_over()):
            raise NoCallError
        sign = text.ahead(1)
        if sign in "\"'":
            yield from _read_string(text, sign, sink)
        elif sign in "{[" or (depth and sign in "}]"):
            depth += 1 if sign in "{[" else -1
            text.skip(1, sink)
        elif depth and sign == ",":
            text.skip(1)
            space = yield from text.word(SPACE)
            sink(space if (yield from text.sees("}", "]")) else f",{space}")
        else:
            sink((yield from _read_word(text)))
        if not depth:
            return
        yield from text.run(_BETWEEN_VALUES, sink)


def refuse_leftovers(text: Scanner, may_precede_object: bool) -> Waiting[None]:
    """Look past an object for more of it, which shows that it is not the one that was meant.

    A brace came too early in `{"a": 1}, "b": 2}`, and a quote in `{"a": "f("})"}`. In `{}{"a": 1}`, either object
    may have the arguments.
    """
    start = text.mark()
    yield from text.take_all(",", "}", "]")
    has_more = bool((yield from text.sees('"', "'", "\\")))
    if not may_precede_object and (yield from text.sees("{")):
        has_more = True
    rest = text.mark()
    yield from text.until(_LEFTOVERS_END)
    if "}" in text.since(rest):
        has_more = True
    if has_more:
        text.label(Label.CALL)  # a stop string that cut the leftovers off would make the call look whole
    text.rewind(start)
    if has_more:
        raise NoCallError


def _read_word(text: Scanner) -> Waiting[str]:
    """Take a number, a constant or a key without quotes, and return it as JSON."""
    word = yield from text.word(_WORD)
    if word.isidentifier() and (yield from text.sees(":")):
        return f'"{word}"'
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if not _NUMBER.fullmatch(word):
        raise NoCallError
    return word


def _read_string(text: Scanner, quote: str, sink: Sink) -> Waiting[None]:
    text.skip(1)
    sink('"')
    has_json_escape = False
    has_regex_escape = False
    while True:
        yield from text.run(_PLAIN[quote], sink)
        character = yield from _take_character(text)
        if character == quote:
            sink('"')
            return
        if character != "\\":
            sink(json.dumps(character)[1:-1])
            continue
        escaped = yield from _take_character(text)
        if escaped in _JSON_ESCAPES or escaped == quote:
            has_json_escape = True
            sink("'" if escaped == "'" else f"\\{escaped}")
        elif escaped in _REGEX_ESCAPES:
            has_regex_escape = True
            sink(f"\\\\{escaped}")
        else:
            raise NoCallError
        if has_json_escape and has_regex_escape:  # in "C:\new\dir", nobody can tell what \n is
            raise NoCallError


def _take_character(text: Scanner) -> Waiting[str]:
    if (yield from text.is_over()):
        raise NoCallError
    character = text.ahead(1)
    text.skip(1)
    return character


def bare_as_json(written: str, types: set[str]) -> str:
    """Return a value from between tags as JSON. It is a string if it can be nothing else that the schema allows."""
    if types == {"string", "null"}:
        return "null" if written in NULLS else as_json(written)
    spelled = written.strip()
    name = _type_of(spelled)
    # What is no JSON may be a literal of Python.
    if not name and (types or spelled in ("True", "False", "None")):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            spelled = json.dumps(ast.literal_eval(spelled))
            name = _type_of(spelled)
    if name in (None, "string"):
        return as_json(written)
    if "string" in types and not has_type(name, types):
        return as_json(written)
    return spelled


def _type_of(written: str) -> str | None:
    try:
        return TYPE_NAMES[type(parse(written))]
    except NoCallError:
        return None
