"""Parses Gemma 4's calls, such as `call:find{query:<|"|>rain<|"|>,tags:[1,2]}`, and passes them on as JSON.

Keys have no quotes. A string stands between two quote tokens and has no escapes, so it ends at the next such token.
"""

import re

from baton.requests.markers import markers_of
from baton.requests.replies.calls import Calls, Functions, offered_name
from baton.requests.replies.forms import BracedCall, as_json
from baton.requests.replies.scanner import SPACE, NoCallError, Scanner, Sink, Waiting
from baton.requests.replies.shapes.objects import NAME
from baton.requests.replies.values import parse, read_value, read_whole_value, refuse_leftovers

BARE_KEY = re.compile(r"[^:,{}\[\]<>\"\n]*")
_CLOSING = {"{": "}", "[": "]"}


def read_braced_call(text: Scanner, form: BracedCall, functions: Functions, calls: Calls) -> Waiting[None]:
    has_start = yield from text.take(form.start)
    written = yield from text.word(NAME)
    yield from text.run(SPACE)
    if not (yield from text.sees("{")):
        raise NoCallError
    calls.begin(offered_name(written, functions) or (written if has_start else ""))
    yield from _read_object(text, form.quote, calls.write)
    yield from refuse_leftovers(text, may_precede_object=False)


def _read_object(text: Scanner, quote: str, sink: Sink) -> Waiting[None]:
    """Take an object and all that is nested in it."""
    awaited: list[str] = []  # the bracket that closes each open object or array
    while True:
        # A value comes next. If it opens an object or an array, that may be empty.
        yield from text.run(SPACE)
        separator = ""
        if bracket := (yield from text.take(*_CLOSING)):
            sink(bracket)
            awaited.append(_CLOSING[bracket])
        else:
            yield from _read_scalar(text, quote, sink)
            separator = ", "

        while True:
            yield from text.run(SPACE)
            has_comma = bool(separator and (yield from text.take(",")))
            yield from text.run(SPACE)
            if not (yield from text.take(awaited[-1])):
                break
            sink(awaited.pop())
            if not awaited:
                return
            separator = ", "

        # Another member of the innermost object or array follows.
        if separator and not has_comma:
            raise NoCallError
        if awaited[-1] == "}":
            key = yield from _read_key(text, quote)
            sink(f"{separator}{as_json(key)}: ")
        else:
            sink(separator)


def _read_key(text: Scanner, quote: str) -> Waiting[str]:
    """Take a key and its colon. Models sometimes put a key in either kind of quotes."""
    if (yield from text.take(quote)):
        parts: list[str] = []
        yield from _read_until_quote(text, quote, parts.append)
        key = "".join(parts)
    elif (yield from text.sees('"')):
        key = parse((yield from read_whole_value(text)))
    else:
        key = (yield from text.word(BARE_KEY)).strip()
    yield from text.run(SPACE)
    if not (key and (yield from text.take(":"))):
        raise NoCallError
    return key


def _read_scalar(text: Scanner, quote: str, sink: Sink) -> Waiting[None]:
    if (yield from text.take(quote)):
        sink('"')
        yield from _read_until_quote(text, quote, lambda part: sink(as_json(part)[1:-1]))
        sink('"')
    else:
        yield from read_value(text, sink)  # a number, a constant, or a string in JSON's own quotes


def _read_until_quote(text: Scanner, quote: str, sink: Sink) -> Waiting[None]:
    if not (yield from text.until(markers_of(quote), sink)):
        raise NoCallError
    text.skip(len(quote))
