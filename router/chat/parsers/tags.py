"""Calls whose arguments stand between tags: Qwen's XML, and GLM's.

Nothing escapes a tag inside a value, so a tag can be markup or text. What follows it and the tool's schema tell which:

- A closing tag ends its value if the next argument or the call's end follows. Otherwise it is text.
- The tag of a parameter that the tool has, and that is not yet given, ends a value whose closing tag was dropped.
- A whole call inside a value is text.

Each guess is safe only while nothing else is amiss. A call with a tag in a value and also a slip is refused, because
that is how a misplaced tag looks. So is one that needed a guess and then does not fit its tool's schema.
"""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.requests.markers import markers_of
from baton.router.chat.calls import Calls, Functions, offered_name
from baton.router.chat.forms import CallForm, TaggedCall, as_json
from baton.router.chat.parsers.objects import NAME
from baton.router.chat.parsers.scanner import SPACE, NoCallError, Scanner, Sink, Waiting, ignore
from baton.router.chat.parsers.values import parse, read_value
from baton.router.chat.schemas import TYPE_NAMES, Schema, property_names, required_names, types_of

_KEY = re.compile(r"[^<>\n]*")
_QUOTES = re.compile(r"[\"' ]*")
_NULLS = ("null", "None")


class _Key(NamedTuple):
    name: str
    is_regular: bool  # its tags are as the template writes them
    is_inline: bool  # its value starts on the same line


@dataclass
class _Value:
    """A value without quotes, while it is read."""

    key: _Key
    may_be_string: bool
    sink: Sink
    parts: list[str] = field(default_factory=list)
    num_own_tags: int = 0  # opening tags that are its text, and that it has not closed

    def add(self, part: str) -> None:
        self.parts.append(part)
        self.sink(part)


class TaggedParser:
    """Reads one call, from its name to its last argument. It looks at the call's end, and leaves that untaken.

    `unopened` are the ways in which a later call may start without its opener.
    """

    def __init__(
        self, text: Scanner, form: CallForm, functions: Functions, calls: Calls, unopened: tuple[str, ...]
    ) -> None:
        assert isinstance(form.call, TaggedCall)
        self._text = text
        self._form = form
        self._tags = form.call
        self._functions = functions
        self._calls = calls
        self._unopened = unopened
        self._value_closer = form.call.value_end.strip()
        self._ends = tuple(filter(None, [form.call.end, form.closer]))
        self._schema: Schema = {}
        self._parameters: set[str] = set()
        self._given: set[str] = set()
        self._has_slip = False  # a tag is missing, doubled or misspelled
        self._has_tag_in_value = False
        self._has_guessed = False  # where an argument starts or ends
        self._has_wrong_type = False

    def read(self, is_opened: bool) -> Waiting[None]:
        text = self._text
        name = yield from self._read_name()
        self._schema = self._functions.get(name, {})
        self._parameters = property_names(self._schema)
        self._has_slip |= not is_opened
        if not self._parameters:
            yield from self._skip_stray_closers()
        yield from text.run(SPACE)
        key = yield from self._read_key()
        if not (key or (yield from text.sees(*self._ends)) or (yield from text.ends_turn())):
            raise NoCallError
        self._calls.begin(name, is_likely=is_opened and bool(key))
        self._calls.write("{")
        while key:
            yield from self._read_argument(key)
            yield from self._skip_stray_closers()
            key = yield from self._read_key()
        end = text.mark()
        try:
            yield from self._read_end()
        finally:
            text.rewind(end)
        self._check(name)
        self._calls.write("}")

    def _check(self, name: str) -> None:
        if self._has_slip and (self._has_tag_in_value or name not in self._functions):
            raise NoCallError
        fits = required_names(self._schema) <= self._given <= (self._parameters or self._given)
        if self._has_guessed and (self._has_wrong_type or not fits):
            raise NoCallError

    # The parts of a call.

    def _read_name(self) -> Waiting[str]:
        text = self._text
        tags = self._tags
        start = text.mark()
        yield from text.take_all(*_spellings(tags.start))
        yield from text.run(_QUOTES)
        before_name = text.mark()
        written = yield from text.word(NAME)
        if tags.value_start and (yield from text.sees(tags.key_end)):
            text.rewind(before_name)
            written = self._name_before_key(written)
            text.skip(len(written))
        if name_end := tags.after_name.strip():
            yield from text.run(_QUOTES)
            yield from text.take(name_end)
            yield from text.take_all(tags.start + written + name_end)
        self._has_slip |= text.since(start).strip() != tags.start + written + name_end
        name = offered_name(written, self._functions)
        if not name and self._has_slip:
            raise NoCallError
        return name or written

    def _name_before_key(self, written: str) -> str:
        """GLM drops the first `<arg_key>`, which leaves the name and the key as one word."""
        names = [
            name
            for name, schema in self._functions.items()
            if written.startswith(name) and written.removeprefix(name) in property_names(schema)
        ]
        if len(names) != 1:
            raise NoCallError
        return names[0]

    def _skip_stray_closers(self) -> Waiting[None]:
        text = self._text
        start = text.mark()
        if (yield from text.take_all(self._value_closer)):
            self._has_slip = True
            if "\n\n" in text.since(start):
                raise NoCallError  # it may close an empty value that has lost its opening tag

    def _read_key(self) -> Waiting[_Key | None]:
        """Take the tags that start an argument. If they are not regular, its key must be one that is still to come."""
        text = self._text
        tags = self._tags
        start = text.mark()
        opener = yield from text.take(*_spellings(tags.before_key), self._form.opener if tags.value_start else "<")
        is_doubled = yield from text.take(tags.before_key)
        written = yield from text.word(_KEY)
        name = written if written in self._parameters else written.strip("\"' ")
        has_end = yield from text.take(tags.key_end)
        is_regular = bool(opener == tags.before_key and name and has_end and not is_doubled)
        is_inline = True
        if tags.value_start:
            after_key = text.mark()
            between = yield from text.take_all(tags.key_end)
            if has_start := (yield from text.take(tags.value_start)):
                is_doubled = yield from text.take(tags.value_start)
                if is_doubled and (yield from text.word(SPACE)):
                    raise NoCallError  # the whitespace may belong to the second tag, or to the value
                is_regular &= not (between or is_doubled)
            else:
                text.rewind(after_key)
                yield from text.take(tags.after_value)
                is_regular = False
            is_tag = bool(has_end or (opener and has_start))
        else:
            is_inline = not (yield from text.take("\n"))
            is_tag = bool(has_end) or (opener == tags.before_key and not is_inline)
        if is_regular or (is_tag and self._is_to_come(name)):
            return _Key(name, is_regular, is_inline)
        text.rewind(start)
        return None

    def _read_argument(self, key: _Key) -> Waiting[None]:
        """A value streams as soon as its type is sure."""
        text = self._text
        write = self._calls.write
        if key.name in self._given:
            raise NoCallError
        self._note_guess(not key.is_regular)
        write(f"{', ' if self._given else ''}{as_json(key.name)}: ")
        self._given.add(key.name)
        types = types_of(self._schema, key.name)  # empty if the schema does not tell
        may_be_string = not types or "string" in types
        if not may_be_string:
            yield from text.run(SPACE)
        may_be_null = "null" in types and ((yield from text.sees(*_NULLS)) or text.ran_out)
        if types - {"null"} == {"string"} and not may_be_null:
            write('"')
            yield from self._read_bare(_Value(key, may_be_string, lambda part: write(as_json(part)[1:-1])))
            write('"')
        elif not may_be_string and (yield from text.sees("{", "[")):
            yield from read_value(text, write)
            yield from text.run(SPACE)
            self._note_guess(not (yield from text.take(self._value_closer)))
        else:
            value = _Value(key, may_be_string, ignore)
            yield from self._read_bare(value)
            typed = _typed("".join(value.parts), types)
            self._has_wrong_type |= typed.startswith('"') and not may_be_string
            write(typed)

    def _read_end(self) -> Waiting[None]:
        text = self._text
        ending = yield from text.take_all(*self._ends, self._value_closer)
        self._has_slip |= tuple(ending) != self._ends
        if self._value_closer in ending and self._ends[0] in ending[ending.index(self._value_closer) :]:
            raise NoCallError  # the last value may have all these tags in it
        if not ending:
            says_nothing = self._parameters and not self._given
            if says_nothing or not ((yield from text.ends_turn()) or (yield from self._sees_next_call())):
                raise NoCallError
            self._note_guess(True)
        if (yield from self._finds_more_arguments()):
            raise NoCallError

    def _finds_more_arguments(self) -> Waiting[bool]:
        """An argument's tag before the next call shows that this call's end was misplaced, or is part of a value."""
        text = self._text
        if self._unopened and (yield from text.sees_marker(markers_of(*self._unopened))):
            return False
        leftovers = (self._tags.before_key, self._value_closer)
        heads = tuple(filter(None, [self._form.opener, self._tags.start]))
        unopened = () if self._tags.start else tuple(f"\n{each}" for each in self._unopened)
        markers = markers_of(*leftovers, *heads, *unopened, *self._ends)
        has_head = False
        while found := (yield from text.until(markers)):
            if found in heads:
                has_head = True
                yield from text.take_all(*heads)
                if (yield from text.word(NAME)):
                    return False
            elif found in self._ends and not has_head:
                text.skip(len(found))
            else:
                return found in leftovers
        return False

    def _sees_next_call(self) -> Waiting[bool]:
        text = self._text
        start = text.mark()
        is_opened = yield from text.take_all(self._form.opener)
        yield from text.take(self._tags.start)
        name = yield from text.word(NAME)
        text.rewind(start)
        return bool(is_opened) and name in self._functions

    # Values without quotes.

    def _read_bare(self, value: _Value) -> Waiting[None]:
        """Take a value, and its closing tag if it has one."""
        text = self._text
        tags = self._tags
        head = tags.start or self._form.opener
        others = {tags.before_key.removesuffix("="), head, self._form.opener, *self._ends, *tags.inner_tags}
        on_new_line = (tags.after_value + tag for tag in sorted(others))
        markers = markers_of(tags.value_end, self._value_closer, *sorted(others), *on_new_line)
        while found := (yield from text.until(markers, value.add)):
            start = text.mark()
            tag = found.strip()
            if tag == self._value_closer:
                if (yield from self._closes(value, found)):
                    return
            elif (yield from self._starts_what_follows(value, found)):
                text.rewind(start)
                self._end_unclosed(value)
                return
            text.rewind(start)
            if text.ran_out:
                break
            text.skip(len(found), value.add)
            self._has_tag_in_value = True
            if tag == head:
                yield from self._read_inner_call(value)
        raise NoCallError

    def _closes(self, value: _Value, found: str) -> Waiting[bool]:
        """Take a closing tag, and tell whether it ends the value."""
        text = self._text
        text.skip(len(found))
        after = text.mark()
        yield from text.run(SPACE)
        if key := (yield from self._read_key()):
            closes = not value.num_own_tags or (key.is_regular and self._is_to_come(key.name))
        elif value.num_own_tags:
            closes = self._form.closer in (yield from text.take_all(*self._ends))
        elif (yield from text.sees(self._tags.before_key)):
            raise NoCallError  # the next argument's tags are mangled
        elif (yield from text.sees(self._value_closer)):
            if value.may_be_string and (found == self._tags.value_end or value.key.is_inline):
                raise NoCallError  # the tag was doubled, or else the string ends in it
            closes = not value.may_be_string
        else:
            at_end = (yield from text.sees(*self._ends)) or (yield from text.ends_turn())
            closes = bool(at_end) or (yield from self._sees_next_call())
        text.rewind(after)
        if not closes and value.num_own_tags:
            value.num_own_tags -= 1
        elif not closes and found != self._value_closer:
            self._has_guessed = True  # the tag that starts the next argument may have been dropped
        return closes

    def _starts_what_follows(self, value: _Value, found: str) -> Waiting[bool]:
        """Tell whether a tag starts the next argument or the call's end, although the value is not closed."""
        text = self._text
        tag = found.strip()
        is_on_new_line = found != tag or not value.parts
        yield from text.run(SPACE)
        if tag in self._tags.inner_tags and not value.num_own_tags:
            raise NoCallError  # an argument has lost its first tag, or a tag is doubled
        if tag in self._ends and not self._has_tag_in_value:
            for end in self._ends:
                yield from text.take(end)
                yield from text.run(SPACE)
            return (yield from text.ends_turn()) or (yield from self._sees_next_call())
        if not self._tags.before_key.startswith(tag):
            return False
        key = yield from self._read_key()
        if key and self._is_to_come(key.name):
            if is_on_new_line or value.key.is_inline or not key.is_inline:
                return not value.num_own_tags or key.is_regular
        elif key and is_on_new_line and (not self._parameters or (key.name == value.key.name and not value.parts)):
            raise NoCallError  # no schema tells whether it is an argument, or the tag may be doubled
        value.num_own_tags += 1
        return False

    def _end_unclosed(self, value: _Value) -> None:
        """A string's end is unsure if it is blank, or if its last line may be what is left of its closing tag."""
        self._note_guess(True)
        written = "".join(value.parts)
        last_line = written.rpartition("\n")[2].strip()
        mangled = (f"</{value.key.name}>", self._value_closer[:5])
        if value.may_be_string and (not last_line or any(each in last_line for each in mangled)):
            raise NoCallError

    def _read_inner_call(self, value: _Value) -> Waiting[None]:
        """After the tag that starts a call, take the rest of that call as text, if it has arguments."""
        text = self._text
        start = text.mark()
        name = yield from text.word(NAME)
        yield from text.take_all(self._tags.after_name.strip())
        has_arguments = name and (yield from text.sees(self._tags.before_key))
        text.rewind(start)
        if has_arguments and (yield from text.until(markers_of(self._ends[0]), value.add)):
            text.skip(len(self._ends[0]), value.add)

    def _is_to_come(self, key: str) -> bool:
        return key in self._parameters and key not in self._given

    def _note_guess(self, is_guess: bool) -> None:
        self._has_slip |= is_guess
        self._has_guessed |= is_guess


def _spellings(tag: str) -> tuple[str, ...]:
    """For `<parameter=KEY>`, models also write `<parameter name="KEY">`."""
    return tag, tag.replace("=", " name=")


def _typed(written: str, types: set[str]) -> str:
    """Return a value as JSON. It is a string if it can be nothing else that the schema allows."""
    if types == {"string", "null"}:
        return "null" if written in _NULLS else as_json(written)
    spelled = written.strip()
    name = _type_of(spelled)
    if not name and (types or spelled in ("True", "False", "None")):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            spelled = json.dumps(ast.literal_eval(spelled))
            name = _type_of(spelled)
    fits = "string" not in types or name in types or (name == "integer" and "number" in types)
    return spelled if name not in (None, "string") and fits else as_json(written)


def _type_of(written: str) -> str | None:
    try:
        return TYPE_NAMES[type(parse(written))]
    except NoCallError:
        return None
