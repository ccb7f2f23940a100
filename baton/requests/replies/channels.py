"""Parses gpt-oss's replies, which are a row of messages. A message's header names its channel, and a call's function.

A well-formed header is `<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>`. Most of
its parts are optional, and the models drop, double and reorder them.
"""

import re
from typing import NamedTuple

from baton.requests.markers import markers_of
from baton.requests.replies.calls import Calls, Functions, offered_name
from baton.requests.replies.scanner import SPACE, Ending, Label, NoCallError, Scanner, Sink, Waiting, ignore
from baton.requests.replies.shapes.objects import read_arguments

_BODY = "<|message|>"
FINAL = f"<|channel|>final{_BODY}"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CHANNELS = ("analysis", "commentary", "final")
# A message whose end was dropped ends where the next header starts.
_BODY_ENDS = markers_of(*_ENDS, "<|start|>assistant", *(f"<|channel|>{name}" for name in _CHANNELS))
MARKERS = {_BODY, *_ENDS, "<|start|>", "<|channel|>", "<|constrain|>"}

_STARTS = markers_of(_BODY, "<|start|>", "<|channel|>", "<|constrain|>", "to=", "assistant", *_CHANNELS)
_CHANNEL = f"(?P<channel>{'|'.join(_CHANNELS)})"
_ROLE = re.compile(rf"\s*(?:<\|start\|>)*(?:assistant)?{_CHANNEL}?")
_PART = re.compile(
    rf"""\s*(?: <\|channel\|> \s* {_CHANNEL}?
              | <\|constrain\|> (?i:\s*json)?
              | <\|start\|> (?:assistant)?
              | to=(?P<recipient>[^\s<{{]*)
              | json(?=\s*\{{) )
        | [^\s<]{{1,24}} (?=<\|channel\|>|<\|constrain\|>|\ to=)  # a stray word""",
    re.VERBOSE,
)
_REST = re.compile(r"[^<{]{0,24}(?:<\|message\|>)")  # such as " json" or " code"
_LOOKAHEAD = 48  # characters: more than a stray word and the longest marker
MAX_HEADER_LENGTH = 512  # a function's name has 128 characters at most
# These words run into a function's name if the marker before them is dropped.
_AFTER_NAME = ("json", "commentary", "analysis")


class _Header(NamedTuple):
    length: int
    channel: str  # empty if it names none
    recipient: str  # such as "functions.save"; empty if it names none
    is_closed: bool  # whether <|message|> ends it


_NO_HEADER = _Header(0, "", "", is_closed=False)


def _parse_header(text: str, final: bool) -> _Header | None:
    """Read the header that the text starts with, if any. Return None while more text could change the answer."""
    final = final or len(text) >= MAX_HEADER_LENGTH
    text = text[:MAX_HEADER_LENGTH]
    if _STARTS.match(text.lstrip(), 0) is None:
        return _NO_HEADER
    role = _ROLE.match(text)
    assert role
    channel = role["channel"] or ""
    recipient = ""
    end = role.end()
    while part := _PART.match(text, end):
        channel = part["channel"] or channel
        recipient = part["recipient"] or recipient
        end = part.end()
    if rest := _REST.match(text, end):
        return _Header(rest.end(), channel, recipient, is_closed=True)
    if not final and len(text[end:].lstrip()) < _LOOKAHEAD:
        return None
    if "<|" not in text[:end] and not recipient.startswith("functions."):
        return _NO_HEADER  # it is a text that starts with a word such as "finally"
    return _Header(len(text) - len(text[end:].lstrip()), channel, recipient, is_closed=False)


def _may_be_unfinished(text: str, header: _Header) -> bool:
    """Tell whether the rest of a text that was cut may be more of its header, as in `<|channel|>fin`."""
    rest = text[header.length :].strip()
    if not header.length:
        return rest.startswith(("<", "to=")) and _STARTS.match(rest, 0) is not None and len(rest.split()) == 1
    return len(rest) < _LOOKAHEAD and len(rest.split()) <= 1


class ChannelParser:
    """Reads one choice's text. `functions` is None if no call may be made: a call's arguments are then content."""

    def __init__(
        self, text: Scanner, functions: Functions | None, calls: Calls, on_thoughts: Sink, on_content: Sink
    ) -> None:
        self._text = text
        self._functions = functions
        self._calls = calls
        self._sinks = {"thoughts": on_thoughts, "content": on_content}
        self._begun: set[str] = set()  # the keys of `_sinks` that have been given text

    def read(self, channel: str) -> Waiting[None]:
        """Read the reply. `channel` is that of the message in which the prompt ends, or "" if a header comes first."""
        if channel:
            header = _Header(0, channel, "", is_closed=True)
        else:
            header = yield from self._read_header()
        while (yield from self._read_message(header)):
            header = yield from self._read_header()

    def _read_header(self) -> Waiting[_Header]:
        text = self._text
        while not (header := _parse_header(text.ahead(MAX_HEADER_LENGTH), final=text.ending is not None)):
            yield
        is_cut = text.ending is Ending.CUT and not header.is_closed
        if is_cut and _may_be_unfinished(text.ahead(MAX_HEADER_LENGTH), header):
            text.take_rest()
        text.skip(header.length)
        while (yield from text.take(_BODY)):
            pass
        text.label(Label.MARKUP)
        return header

    def _read_message(self, header: _Header) -> Waiting[bool]:
        """Read a message's body, and tell whether another message may follow."""
        text = self._text
        start = text.mark()
        name = self._function(header)
        if name:
            try:
                yield from text.run(SPACE)
                yield from read_arguments(text, name, "", self._functions or {}, self._calls)
                self._calls.finish()
            except NoCallError:
                self._calls.abandon(is_cut=text.ran_out)
            else:
                return (yield from self._read_to_end(Label.CALL, ignore))
        is_thought = header.channel == "analysis" and not header.recipient.startswith("functions.") and not name
        keep = self._new_message("thoughts" if is_thought else "content")
        keep(text.since(start))  # a call that has failed is content
        is_answer = header.channel == "final" or not (header.channel or header.recipient)
        if is_thought:
            label = Label.THOUGHTS
        elif is_answer and not name and not header.recipient.startswith("functions."):
            label = Label.CONTENT
        else:
            label = Label.CALL  # a remark in the commentary announces a call, which a stop string there would lose
        return (yield from self._read_to_end(label, keep))

    def _read_to_end(self, label: Label, sink: Sink) -> Waiting[bool]:
        """Take the rest of a message and its end marker, and tell whether it has ended before the text."""
        text = self._text
        has_ended = bool((yield from text.until(_BODY_ENDS, text.labelling(label, sink))))
        if has_ended:
            yield from text.take(*_ENDS)
        text.label(label)
        return has_ended

    def _function(self, header: _Header) -> str | None:
        """Return the function that a message is for, if any."""
        if self._functions is None:
            return None
        for suffix in ("", *_AFTER_NAME):
            if name := offered_name(header.recipient.removesuffix(suffix), self._functions):
                return name
        is_to_tool = header.channel in ("analysis", "commentary") and header.recipient not in ("assistant", "user")
        return header.recipient.removeprefix("functions.") if is_to_tool and header.is_closed else None

    def _new_message(self, kind: str) -> Sink:
        """Return the sink for a message's text. It puts a line break between the messages of one kind."""
        before = "\n" if kind in self._begun else ""

        def keep(part: str) -> None:
            nonlocal before
            if part:
                self._sinks[kind](before + part)
                self._begun.add(kind)
                before = ""

        return keep
