"""Parses calls whose arguments are a JSON object: after the function's name, or in one object with it."""

import json
import re

from baton.requests.replies.calls import Calls, Functions, offered_name
from baton.requests.replies.forms import CallForm, NamedCall
from baton.requests.replies.parameters import property_names, required_names
from baton.requests.replies.scanner import NoCallError, Scanner, Waiting
from baton.requests.replies.values import parse, read_value, read_whole_value, refuse_leftovers

NAME = re.compile(r"[A-Za-z0-9_.:/-]*")
FENCES = ("```json", "```")
PUNCTUATION = ("]", "}", ",", ";")  # right after a call, these are dropped with it
_NUMBERED_NAME = re.compile(r"(?:functions\.)?(.+):\d+")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_ARGUMENTS_KEYS = ("args", "input")  # these count only if the tool has no parameter of that name
_IGNORED_KEYS = ("type", "id", "index")  # these say nothing about the call
_USUAL_KEYS = ("name", "function", *_ARGUMENTS_KEYS, *_IGNORED_KEYS)


def read_named_call(text: Scanner, form: CallForm, functions: Functions, calls: Calls) -> Waiting[None]:
    """Read a name and its arguments. The markers around the name carry no meaning, so any of them may be amiss."""
    call = form.call
    assert isinstance(call, NamedCall)
    markers = (*sorted(form.markers), *FENCES)
    start = text.mark()
    yield from text.take_all(*markers)
    written = yield from text.word(NAME)
    between = yield from text.take_all(*markers)
    if written == "function" and not (yield from text.sees("{")):  # DeepSeek V3 writes the call's type first
        written = yield from text.word(NAME)
        between = yield from text.take_all(*markers)
    call_id = ""
    if call.id_marker in between:
        call_id = yield from text.word(NAME)
        yield from text.take_all(*markers)
    head = written + call.id_marker + call_id
    is_regular = "".join(text.since(start).split()) == "".join((call.before_name + head + call.middle).split())
    if call.numbered and (numbered := _NUMBERED_NAME.fullmatch(written)):
        call_id = written
        written = numbered[1]
    if (call.numbered or call.id_marker) and not call_id:
        is_regular = False
    # Where a marker is amiss, the name may have run into its neighbour.
    name = offered_name(written, functions) or (written if is_regular else "")
    yield from read_arguments(text, name, call_id, functions, calls)


def read_arguments(text: Scanner, name: str, call_id: str, functions: Functions, calls: Calls) -> Waiting[None]:
    """Begin a call, if a JSON object comes next. A tool without parameters needs none at the end of the turn."""
    if (yield from text.sees("{")):
        calls.begin(name, call_id)
        yield from read_value(text, calls.write)
        yield from refuse_leftovers(text, may_precede_object=False)
    elif name in functions and not property_names(functions[name]) and (yield from text.ends_turn()):
        calls.begin(name, call_id)
        calls.write("{}")
    else:
        raise NoCallError


class ObjectParser:
    """Reads one object that has a call's name and its arguments.

    An object that no marker has opened may be an answer in JSON, so it must name a tool and have the usual keys.
    """

    def __init__(self, text: Scanner, form: CallForm, functions: Functions, calls: Calls, is_opened: bool) -> None:
        self._text = text
        self._form = form
        self._functions = functions
        self._calls = calls
        self._is_opened = is_opened
        self._members: dict[str, str] = {}  # each value as JSON

    def read(self) -> Waiting[None]:
        text = self._text
        yield from text.take_all("{")  # Qwen2.5's template shows the model two
        while True:
            yield from text.take_all(",")
            if (yield from text.take("}")) or (yield from self._lacks_only_its_brace()):
                break
            yield from self._read_member()
        if self._calls.is_open:
            # The arguments have opened the call, so they are one of these members.
            if len(self._members.keys() - _IGNORED_KEYS - {"name"}) > 1:
                raise NoCallError  # the other member may be an argument that slipped out
            yield from refuse_leftovers(text, may_precede_object=True)
            return
        name, arguments = self._interpret(self._members)
        lacks_arguments = arguments == "{}" and required_names(self._functions.get(name, {}))
        yield from refuse_leftovers(text, may_precede_object=not lacks_arguments)
        self._calls.begin(name, is_likely=False)
        self._calls.write(arguments)

    def _read_member(self) -> Waiting[None]:
        text = self._text
        key = parse((yield from read_whole_value(text)))
        if not isinstance(key, str) or key in self._members or not (self._is_opened or key in _USUAL_KEYS):
            raise NoCallError
        if not (yield from text.take_all(":")):
            raise NoCallError
        if key not in _ARGUMENTS_KEYS or "name" not in self._members or not (yield from text.sees("{")):
            self._members[key] = yield from read_whole_value(text)
            if key == "name":
                self._name(self._members[key])  # this refuses an answer in JSON early, so that it streams
            return
        if self._calls.is_open:
            raise NoCallError
        is_likely = (self._is_opened or not self._form.opener) and self._members.keys() <= {"name", *_IGNORED_KEYS}
        self._calls.begin(self._name(self._members["name"]), is_likely=is_likely)
        parts: list[str] = []

        def keep(part: str) -> None:
            parts.append(part)
            self._calls.write(part)

        yield from read_value(text, keep)
        self._members[key] = "".join(parts)

    def _lacks_only_its_brace(self) -> Waiting[bool]:
        """Tell whether the call ends here without its last brace.

        That is unsure if the arguments end in an inner object, because the missing brace could also be that object's.
        """
        text = self._text
        form = self._form
        if not self._calls.is_open:
            return False
        if not ((yield from text.sees(form.closer, form.after.strip())) or (yield from text.ends_turn())):
            return False
        arguments = next(self._members[key] for key in _ARGUMENTS_KEYS if key in self._members)
        return not arguments.removesuffix("}").rstrip().endswith("}")

    def _name(self, written: str) -> str:
        name = parse(written)
        if not isinstance(name, str):
            raise NoCallError
        offered = offered_name(name, self._functions)
        if not offered and not self._is_opened:
            raise NoCallError
        return offered or name

    def _interpret(self, members: dict[str, str]) -> tuple[str, str]:
        """Return the name and the arguments of an object that is not in the usual order or shape."""
        if "name" not in members and "function" in members:
            return self._interpret(_unwrapped(members))
        name = self._name(members.get("name", "null"))
        parameters = property_names(self._functions.get(name, {}))
        others = {key: value for key, value in members.items() if key != "name"}
        if members.get("type") == '"function"':
            del others["type"]
        keys = [key for key in others if key not in _IGNORED_KEYS]
        if len(keys) == 1 and (keys[0] in _ARGUMENTS_KEYS or keys[0] in set(_OTHER_ARGUMENTS_KEYS) - parameters):
            return name, _as_object(others[keys[0]])
        if not keys and parameters.isdisjoint(others):
            return name, "{}"
        if self._is_opened and others.keys() <= parameters and "name" not in parameters:  # they stand beside the name
            return name, "{" + ", ".join(f"{json.dumps(key)}: {value}" for key, value in others.items()) + "}"
        raise NoCallError


def _unwrapped(members: dict[str, str]) -> dict[str, str]:
    """Move up the name and the arguments that OpenAI's shape has in `function`. Llama writes just the name there."""
    outer = dict(members)
    function = parse(outer.pop("function"))
    inner = function if isinstance(function, dict) else {"name": function}
    if "name" not in inner or inner.keys() & outer.keys():
        raise NoCallError
    return outer | {key: json.dumps(value) for key, value in inner.items()}


def _as_object(written: str) -> str:
    """Models also write null for no arguments, or the arguments' JSON inside a string, as OpenAI's API has it."""
    value = parse(written)
    if value is None:
        return "{}"
    if not isinstance(value, str):
        return written
    return value.strip().encode(errors="backslashreplace").decode() or "{}"  # half a surrogate pair stays escaped
