"""Which parts of a chat's reply are its content, as far as a worker must know it to match stop strings.

A masker takes the text in parts and gives it back letter for letter, with `MASK` for each letter that is no content.
It is immutable, so beams share it, and it follows from the tokens alone, so a recovery arrives at the same state.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from baton.requests import headers
from baton.requests.markers import Markers, markers_of

MASK = "\ud800"  # no stop string has it
# Whitespace before a call is layout. A longer run is content, or else a model could write line breaks for ever.
_MAX_LAYOUT = 32
_JSON_SIGNS = ('"', "{", "}")
_REST_OF_STRING = re.compile(r'(?:[^"\\]|\\.)*+', re.DOTALL)


class Aside(NamedTuple):
    """A stretch of a reply that is not its content: thoughts, or tool calls."""

    opener: str  # empty if the prompt has opened it
    closer: str  # empty if it lasts to the end of the reply, or of its JSON object
    leading: bool = False  # it can come only at the start, or right after another aside
    is_json: bool = False  # a closer inside a JSON string does not close it


@dataclass(frozen=True)
class Markup:
    """What a worker knows of the markers in one chat's reply."""

    marker_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, since the router reads them
    thoughts: Aside | None = None
    calls: tuple[Aside, ...] = ()
    channel: str | None = None  # only for gpt-oss: the channel that the prompt ends in, or "" if a header comes first

    def new_masker(self) -> "Masker | None":
        if self.channel is not None:
            return _ChannelMasker(in_body=bool(self.channel), is_content=self.channel == "final")
        return _AsideMasker(self) if self.thoughts or self.calls else None

    def has_marker(self, stop: str) -> bool:
        """Tell whether a stop string is meant to match the markup itself."""
        if self.channel is not None:
            return headers.FINAL in stop
        asides = [*self.calls, self.thoughts] if self.thoughts else self.calls
        return any(marker and marker in stop for each in asides for marker in (each.opener, each.closer))

    @cached_property
    def calls_by_opener(self) -> dict[str, Aside]:
        return {each.opener: each for each in self.calls}

    @cached_property
    def leading_openers(self) -> Markers:
        return Markers([each.opener for each in self.calls if each.leading])

    @cached_property
    def other_openers(self) -> Markers | None:
        openers = [each.opener for each in self.calls if not each.leading]
        return Markers(openers) if openers else None


NO_MARKUP = Markup()


class _Inside(NamedTuple):
    """How far an aside has been read."""

    aside: Aside
    depth: int = 0  # of braces
    in_string: bool = False

    def skip(self, text: str) -> tuple["_Inside | None", int]:
        """Return the next state, which is None once the aside has ended, and how many letters are surely its own."""
        aside, depth, in_string = self
        signs = markers_of(*filter(None, [aside.closer]), *(_JSON_SIGNS if aside.is_json else ()))
        at = 0
        while True:
            if in_string:
                rest = _REST_OF_STRING.match(text, at)
                assert rest
                at = rest.end()
                if not text.startswith('"', at):
                    return _Inside(aside, depth, in_string=True), at
                at += 1
            at, sign = signs.find(text, at)
            if not sign:
                return _Inside(aside, depth), at
            at += len(sign)
            depth += (sign == "{") - (sign == "}")
            in_string = sign == '"'
            if sign == aside.closer or (sign == "}" and not depth and not aside.closer):
                return None, at


@dataclass(frozen=True)
class _AsideMasker:
    """Masks thoughts, calls, the whitespace after both, and the whitespace before a call."""

    markup: Markup
    inside: _Inside | None = None
    after_aside: bool = False  # only whitespace has come since an aside ended
    at_start: bool = True  # only whitespace has come at all
    undecided: str = ""

    def add(self, text: str, final: bool) -> tuple["_AsideMasker", str]:
        """Return the next state, and as much of the masked text as is decided."""
        inside = self.inside
        after_aside = self.after_aside
        at_start = self.at_start
        rest = self.undecided + text
        masked = ""
        while rest:
            if inside:
                inside, length = inside.skip(rest)
                masked += MASK * length
                rest = rest[length:]
                if inside:
                    break
                after_aside = True
                continue
            if after_aside:
                masked += MASK * (len(rest) - len(rest.lstrip()))
                rest = rest.lstrip()
            aside, start = self._next_aside(rest, at_start, at_start or after_aside, final)
            is_undecided = not aside and not final
            if aside or (is_undecided and (self.markup.other_openers or not rest[:start].strip())):
                length = max(len(rest[:start].rstrip()), start - _MAX_LAYOUT)
            else:
                length = start
            if aside or rest[:length].strip():
                at_start = after_aside = False
            masked += rest[:length]
            if not aside:
                rest = rest[length:]
                break
            masked += MASK * (start - length)
            rest = rest[start:]
            inside = _Inside(aside)
        return _AsideMasker(self.markup, inside, after_aside, at_start, rest), masked

    def _next_aside(self, text: str, may_think: bool, may_lead: bool, final: bool) -> tuple[Aside | None, int]:
        """Return the first aside and its start. Without one, return how much of the text can start none."""
        markup = self.markup
        first = len(text) - len(text.lstrip())
        if may_think and (thoughts := markup.thoughts):
            if text.startswith(thoughts.opener, first):
                return thoughts, first if thoughts.opener else 0
            if not final and thoughts.opener.startswith(text[first:]):
                return None, first
        if may_lead:
            if opener := markup.leading_openers.match(text, first):
                return markup.calls_by_opener[opener], first
            if opener == "" and not final:
                return None, first
        if not markup.other_openers:
            return None, len(text)
        start, opener = markup.other_openers.find(text, final=final)
        return markup.calls_by_opener.get(opener), start


@dataclass(frozen=True)
class _ChannelMasker:
    """Masks all of a reply of gpt-oss but the bodies of its answer.

    A remark in the commentary channel is masked too: it announces a call, which a stop there would lose.
    """

    in_body: bool
    is_content: bool
    undecided: str = ""

    def add(self, text: str, final: bool) -> tuple["_ChannelMasker", str]:
        """Return the next state, and as much of the masked text as is decided."""
        state = self
        rest = self.undecided + text
        masked = ""
        while rest:
            if state.in_body:
                length, end = markers_of(*headers.BODY_ENDS).find(rest, final=final)
                length += len(end) if end in headers.ENDS else 0
                masked += rest[:length] if state.is_content else MASK * length
                rest = rest[length:]
                if not end:
                    break
                state = _ChannelMasker(in_body=False, is_content=False)
            elif header := headers.read_header(rest, final):
                masked += MASK * header.length
                rest = rest[header.length :]
                is_answer = header.channel == "final" or not (header.channel or header.recipient)
                is_call = header.recipient.startswith("functions.")
                state = _ChannelMasker(in_body=True, is_content=is_answer and not is_call)
            else:
                break
        return replace(state, undecided=rest), masked


Masker = _AsideMasker | _ChannelMasker
