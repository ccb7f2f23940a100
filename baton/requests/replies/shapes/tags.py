"""Parses calls whose arguments stand between tags: Qwen's XML, MiMo's, GLM's, MiniMax's and DeepSeek's DSML.

Nothing escapes a tag inside a value, so a tag can be markup or text. What follows it and the tool's schema tell which:

- A closing tag ends its value if the next argument or the call's end follows. Otherwise it is text, unless what
  follows could be an argument that has lost its opening tag.
- The tag of a parameter that the tool has, and that is not yet given, ends a value whose closing tag was dropped.
- A whole call inside a value is text.

Each guess is safe only while nothing else is amiss. A call with a slip is refused if it also has a tag in a value or
none of its arguments, because that is how a misplaced tag looks. So is one that needed a guess and then does not
fit its tool's schema.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from baton.requests.markers import markers_of
from baton.requests.replies.calls import Calls, Functions, offered_name
from baton.requests.replies.forms import CallForm, TaggedCall, as_json
from baton.requests.replies.parameters import TYPE_NAMES, Schema, may_take, property_names, required_names, types_of
from baton.requests.replies.scanner import SPACE, Label, NoCallError, Scanner, Sink, Waiting, ignore
from baton.requests.replies.shapes.objects import NAME, PUNCTUATION
from baton.requests.replies.values import NULLS, bare_as_json, parse, read_value

_KEY = re.compile(r"[^<>\n]*")
_QUOTES = re.compile(r"[\"' ]*")
_MARKED_KEY = re.compile(r'(.*?)\s+string="(true|false)"\s*')
_LAST_TAG = re.compile(r"</([\w:-]+)>\Z")


class _Key(NamedTuple):
    name: str
    is_regular: bool  # its tags are as the template writes them
    is_inline: bool  # its value starts on the same line
    is_string: bool | None  # None unless the key's tag says so


@dataclass
class _Value:
    """A value without quotes, while it is read."""

    key: _Key
    may_be_string: bool
    sink: Sink
    parts: list[str] = field(default_factory=list)
    num_own_tags: int = 0  # opening tags that are its text, and that it has not closed
    unsure_closers: list[int] = field(default_factory=list)  # their places in `parts`: each may end the value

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
        self._shares_opener = form.between is not None  # several calls stand between one opener and one closer
        self._schema: Schema = {}
        self._parameters: set[str] = set()
        self._given: set[str] = set()
        self._has_slip = False  # a tag is missing, doubled or misspelled
        self._has_tag_in_value = False
        self._has_guessed = False  # it has guessed where an argument starts or ends
        self._has_wrong_type = False
        self._tails: list[str] = []  # the text after each closing tag that was read as part of a value

    def read(self, is_opened: bool) -> Waiting[None]:
        text = self._text
        name = yield from self._read_name()
        self._schema = self._functions.get(name, {})
        self._parameters = property_names(self._schema)
        if not is_opened:
            self._has_slip = True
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
        """Refuse a call that may be another than the model meant."""
        lacks_argument = not required_names(self._schema) <= self._given
        has_unknown_key = bool(self._parameters and self._given - self._parameters)
        is_empty = lacks_argument and not self._given
        if self._has_slip and (self._has_tag_in_value or is_empty or name not in self._functions):
            raise NoCallError
        if self._has_guessed and (lacks_argument or has_unknown_key):
            raise NoCallError
        if self._has_wrong_type and (self._has_guessed or self._has_tag_in_value):
            raise NoCallError
        if any(self._may_be_argument(tail, key) for tail in self._tails for key in self._parameters - self._given):
            raise NoCallError

    def _may_be_argument(self, written: str, key: str) -> bool:
        """Tell whether a text could be the argument `key` without its opening tag, or with a mangled one."""
        written = written.strip()
        first_line = written.partition("\n")[0]
        if re.search(rf"\b{re.escape(key)}\b", first_line):
            return True
        types = types_of(self._schema, key)
        return may_take(self._schema, key, written) or may_take(self._schema, key, parse(bare_as_json(written, types)))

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
        regular = tags.spell_name(written).strip()
        if name_end := tags.after_name.strip():
            yield from text.run(_QUOTES)
            yield from text.take(name_end)
            yield from text.take_all(regular)
        if text.since(start).strip() != regular:
            self._has_slip = True
        name = offered_name(written, self._functions)
        if not name and self._has_slip:
            raise NoCallError
        return name or written

    def _name_before_key(self, written: str) -> str:
        """Return the function that a word starts with. GLM can drop the first `<arg_key>` between name and key."""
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
            # An empty argument would leave its closing tag on the next line, or else after an empty one.
            is_one_line = not (self._tags.value_start or self._tags.after_key.endswith("\n"))
            if ("\n" if is_one_line else "\n\n") in text.since(start):
                raise NoCallError  # it may close an empty value that has lost its opening tag

    def _read_key(self) -> Waiting[_Key | None]:
        """Take the tags that start an argument. If they are not regular, its key must be one that is still to come."""
        text = self._text
        tags = self._tags
        start = text.mark()
        opener = yield from text.take(*_spellings(tags.before_key), self._form.opener if tags.value_start else "<")
        is_doubled = yield from text.take(tags.before_key)
        written = yield from text.word(_KEY)
        is_string = None
        if tags.marks_strings and (marked := _MARKED_KEY.fullmatch(written)):
            written = marked[1]
            is_string = marked[2] == "true"
        name = written if written in self._parameters else written.strip("\"' ")
        has_end = yield from text.take(tags.key_end)
        is_key = name in self._parameters or (name and "=" not in name)  # `<parameter=limit=5>` has the value too
        is_regular = bool(opener == tags.before_key and is_key and has_end and not is_doubled)
        is_inline = True
        if tags.value_start:
            after_key = text.mark()
            between = yield from text.take_all(tags.key_end)
            if has_start := (yield from text.take(tags.value_start)):
                is_doubled = yield from text.take(tags.value_start)
                if is_doubled and (yield from text.word(SPACE)):
                    raise NoCallError  # the whitespace may belong to the second tag, or to the value
                if between or is_doubled:
                    is_regular = False
            else:
                text.rewind(after_key)
                yield from text.take(tags.after_value)
                is_regular = False
            is_tag = bool(has_end or (opener and has_start))
        else:
            is_inline = not (yield from text.take(tags.after_key.removeprefix(tags.key_end)))
            is_tag = bool(has_end) or (opener == tags.before_key and not is_inline)
        if is_regular or (is_tag and self._is_to_come(name)):
            return _Key(name, is_regular, is_inline, is_string)
        text.rewind(start)
        return None

    def _read_argument(self, key: _Key) -> Waiting[None]:
        """Take one value, and write its argument. The value streams while it comes if its type is sure."""
        text = self._text
        write = self._calls.write
        if key.name in self._given:
            raise NoCallError
        if not key.is_regular:
            self._note_guess()
        write(f"{', ' if self._given else ''}{as_json(key.name)}: ")
        self._given.add(key.name)
        types = self._types_of(key)
        may_be_string = not types or "string" in types
        if not may_be_string:
            yield from text.run(SPACE)
        may_be_null = "null" in types and ((yield from text.sees(*NULLS)) or text.ran_out)
        if types - {"null"} == {"string"} and not may_be_null:
            write('"')
            yield from self._read_bare(_Value(key, may_be_string, lambda part: write(as_json(part)[1:-1])))
            write('"')
        elif not may_be_string and (yield from text.sees("{", "[")):
            yield from read_value(text, write)
            yield from text.run(SPACE)
            if not (yield from text.take(self._value_closer)):
                self._note_guess()
        else:
            value = _Value(key, may_be_string, ignore)
            yield from self._read_bare(value)
            typed = bare_as_json("".join(value.parts), types)
            if typed.startswith('"') and not may_be_string:
                self._has_wrong_type = True
            write(typed)

    def _types_of(self, key: _Key) -> set[str]:
        """Return the types that a value may have, or none if neither its tag nor the schema tells."""
        if key.is_string is None:
            return types_of(self._schema, key.name)
        return {"string"} if key.is_string else set(TYPE_NAMES.values()) - {"string"}

    def _read_end(self) -> Waiting[None]:
        text = self._text
        ending = yield from text.take_all(*self._ends, self._value_closer)
        goes_on = self._shares_opener and ending == [self._tags.end] and (yield from text.sees(self._tags.start))
        if tuple(ending) != self._ends and not goes_on:
            self._has_slip = True
        if self._value_closer in ending and self._ends[0] in ending[ending.index(self._value_closer) :]:
            raise NoCallError  # the last value may have all these tags in it
        if not ending:
            says_nothing = self._parameters and not self._given
            # Without an opener of its own, the next call's first tag may just be misplaced.
            is_followed = not self._shares_opener and (yield from self._sees_next_call())
            if says_nothing or not (is_followed or (yield from text.ends_turn())):
                raise NoCallError
            self._note_guess()
        if (yield from self._finds_more_arguments()):
            raise NoCallError

    def _finds_more_arguments(self) -> Waiting[bool]:
        """Look ahead, as far as the next call, for a tag of an argument.

        Such a tag shows that this call's end was misplaced, or is part of a value. The text on the way is content
        whatever is found, so it is labelled at once. A stop string there need not wait for the reply's end.
        """
        text = self._text
        if self._unopened and (yield from text.sees_marker(markers_of(*self._unopened))):
            return False
        leftovers = (self._tags.before_key, self._value_closer)
        heads = tuple(filter(None, [self._form.opener, self._tags.start]))
        unopened = () if self._tags.start else tuple(f"\n{each}" for each in self._unopened)
        markers = markers_of(*leftovers, *heads, *unopened, *self._ends)
        has_head = False
        yield from text.label_ahead(Label.CALL, *self._ends, *self._tags.inner_tags, *PUNCTUATION)
        while found := (yield from text.until(markers, ignore if has_head else text.labelling(Label.CONTENT))):
            if found in heads:
                has_head = True
                yield from text.take_all(*heads)
                if (yield from self._take_name()):
                    return False
            elif found in self._ends and not has_head:
                text.skip(len(found), text.labelling(Label.CALL))
            else:
                return found in leftovers
        return False

    def _sees_next_call(self) -> Waiting[bool]:
        text = self._text
        start = text.mark()
        is_opened = yield from text.take_all(self._form.opener)
        has_start = yield from text.take(self._tags.start)
        name = yield from self._take_name()
        text.rewind(start)
        return bool(is_opened or (self._shares_opener and has_start)) and name in self._functions

    def _take_name(self) -> Waiting[str]:
        """Take a function's name, and the form's quotes around it."""
        yield from self._text.take(self._tags.quote)
        name = yield from self._text.word(NAME)
        yield from self._text.take(self._tags.quote)
        return name

    # Values without quotes.

    def _read_bare(self, value: _Value) -> Waiting[None]:
        """Take a value, and its closing tag if it has one."""
        text = self._text
        tags = self._tags
        head = tags.start or self._form.opener
        others = {tags.before_key.removesuffix("="), head, self._form.opener, *self._ends, *tags.inner_tags}
        on_new_line = (tags.after_value + tag for tag in sorted(others))
        markers = markers_of(tags.value_end, self._value_closer, *sorted(others), *on_new_line)
        has_tag = False
        while found := (yield from text.until(markers, value.add)):
            start = text.mark()
            tag = found.strip()
            if tag == self._value_closer:
                if (yield from self._closes(value, found)):
                    if has_tag and found != tags.value_end and not value.key.is_inline:
                        raise NoCallError  # a misplaced tag may have come between the closing tag and its line break
                    bounds = pairwise([*value.unsure_closers, len(value.parts)])
                    self._tails += ("".join(value.parts[closer + 1 : end]) for closer, end in bounds)
                    return
            elif (yield from self._starts_what_follows(value, found)):
                text.rewind(start)
                self._end_unclosed(value)
                return
            text.rewind(start)
            if text.ran_out:
                break
            text.skip(len(found), value.add)
            has_tag = True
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
            ending = yield from text.take_all(*self._ends)
            closes = self._form.closer in ending
            if ending and self._shares_opener and not closes:
                closes = yield from self._sees_next_call()
        elif (yield from text.sees(self._tags.before_key)):
            raise NoCallError  # the next argument's tags are mangled
        elif (yield from text.sees(self._value_closer)):
            if value.may_be_string and (found == self._tags.value_end or value.key.is_inline):
                raise NoCallError  # the tag was doubled, or else the string ends in it
            closes = not value.may_be_string
        else:
            at_end = (yield from text.sees(*self._ends)) or (yield from text.ends_turn())
            closes = bool(at_end) or (yield from self._sees_next_call())
            if not closes and (yield from text.sees(self._form.opener, self._tags.start)):
                raise NoCallError  # the value would swallow the next call, whose tags are amiss
        text.rewind(after)
        if not closes and value.num_own_tags:
            value.num_own_tags -= 1
        elif not closes and self._may_end_value(value, found):
            self._has_guessed = True
            value.unsure_closers.append(len(value.parts))
        return closes

    def _may_end_value(self, value: _Value, found: str) -> bool:
        """Tell whether a closing tag stands where a value's own would. GLM's next argument would have left a tag."""
        if self._tags.value_start:
            return False
        return found == self._tags.value_end or (value.key.is_inline and self._text.ahead(1) in ("\n", "<"))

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
        """End a value that has no closing tag. Refuse a string whose last line is blank, or looks like a broken tag."""
        self._note_guess()
        written = "".join(value.parts)
        last_line = written.rpartition("\n")[2].strip()
        is_mangled = any(each in last_line for each in (f"</{value.key.name}>", self._value_closer[:5]))
        if (tag := _LAST_TAG.search(last_line)) and f"<{tag[1]}" not in written:
            is_mangled = True
        if value.may_be_string and (not last_line or is_mangled):
            raise NoCallError

    def _read_inner_call(self, value: _Value) -> Waiting[None]:
        """After the tag that starts a call, take the rest of that call as text, if it has arguments."""
        text = self._text
        start = text.mark()
        name = yield from self._take_name()
        yield from text.take_all(self._tags.after_name.strip())
        has_arguments = name and (yield from text.sees(self._tags.before_key))
        text.rewind(start)
        if has_arguments and (yield from text.until(markers_of(self._ends[0]), value.add)):
            text.skip(len(self._ends[0]), value.add)

    def _is_to_come(self, key: str) -> bool:
        return key in self._parameters and key not in self._given

    def _note_guess(self) -> None:
        self._has_slip = True
        self._has_guessed = True


def _spellings(tag: str) -> tuple[str, ...]:
    """For `<parameter=KEY>`, models also write `<parameter name="KEY">`."""
    return tag, tag.replace("=", " name=")
