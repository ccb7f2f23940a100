"""A sequence's generated text: what can be sent, and where a stop string ends it."""

import codecs
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.models.tokenizer import Tokenizer

_MASK = "\ud800"  # no stop string has it


class Aside(NamedTuple):
    """A stretch of a chat's reply that is not its content, such as thoughts or a tool call."""

    opener: str  # empty if the prompt has opened it
    closer: str  # empty if it lasts to the end
    leading: bool = False  # it can come once, and only before any content


def start_of_piece(text: str, wholes: Collection[str]) -> int:
    """Where the longest end of `text` starts that could grow into one of `wholes`; its length if there is none."""
    first = max(len(text) - max(map(len, wholes), default=0) + 1, 0)
    initials = {whole[:1] for whole in wholes}
    for at in range(first, len(text)):
        if text[at] in initials:
            piece = text[at:]
            if any(whole.startswith(piece) and whole != piece for whole in wholes):
                return at
    return len(text)


@dataclass(frozen=True)
class _Masker:
    """Hides the asides of a text that comes in parts, and the whitespace after them, letter for letter."""

    asides: tuple[Aside, ...]  # that can still come
    inside: Aside | None = None
    after_aside: bool = False
    undecided: str = ""

    def add(self, text: str, final: bool) -> tuple["_Masker", str]:
        """Returns its next state, and as much of the masked text as is decided."""
        asides = self.asides
        inside = self.inside
        after_aside = self.after_aside
        rest = self.undecided + text
        masked = ""
        while rest:
            if inside:
                end = rest.find(inside.closer) if inside.closer else -1
                cut = end + len(inside.closer) if end >= 0 else start_of_piece(rest, [inside.closer])
                masked += _MASK * cut
                rest = rest[cut:]
                if end < 0:
                    break
                inside = None
                after_aside = True
                continue
            word = rest.lstrip()
            if after_aside:
                masked += _MASK * (len(rest) - len(word))
                rest = word
                after_aside = not word
            if leading := [each for each in asides if each.leading]:
                if inside := next((each for each in leading if word.startswith(each.opener)), None):
                    asides = tuple(each for each in asides if each is not inside)
                    masked += _MASK * (len(rest) - len(word) + len(inside.opener))
                    rest = word[len(inside.opener) :]
                    continue
                if not final and any(each.opener.startswith(word) for each in leading):
                    break
                asides = tuple(each for each in asides if not each.leading)
            start, inside = min(
                ((rest.find(each.opener), each) for each in asides if each.opener in rest), default=(0, None)
            )
            if not inside:
                cut = len(rest) if final else start_of_piece(rest, [each.opener for each in asides])
                masked += rest[:cut]
                rest = rest[cut:]
                break
            masked += rest[:start] + _MASK * len(inside.opener)
            rest = rest[start + len(inside.opener) :]
        return _Masker(asides, inside, after_aside, rest), masked


@dataclass
class TextStream:
    """One sequence's generated text, cut at the first stop string. A shallow copy forks it."""

    tokenizer: Tokenizer
    stops: Sequence[str] = ()
    include_stop: bool = False
    skip_special: bool = True
    asides: Sequence[Aside] = ()  # stop strings pass them by, except those that have a marker of one
    _half_character: bytes = field(init=False, default=b"")
    _unsent: str = field(init=False, default="")
    _content: str = field(init=False, default="")  # the start of `_unsent`, with its asides masked

    def __post_init__(self) -> None:
        markers = [marker for each in self.asides for marker in (each.opener, each.closer) if marker]
        self._content_stops = [stop for stop in self.stops if markers and not any(each in stop for each in markers)]
        self._other_stops = [stop for stop in self.stops if stop not in self._content_stops]
        self._masker = _Masker(tuple(self.asides))

    def push(self, token_id: int, may_stop: bool = True) -> str | None:
        """Add a token. Returns the stop string that it completes, if any."""
        if self.skip_special and token_id in self.tokenizer.special_ids:
            return None
        data = self._half_character + self.tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._half_character = data[used:]
        if not self.stops:
            self._unsent += text
            return None
        return self._watch(text, may_stop, final=False)

    def take(self, final: bool) -> str:
        """The text that can be sent: all of it at the end, and until then all that cannot start a stop string."""
        if final and self._masker.undecided:
            self._watch("", may_stop=True, final=True)
        text = self._unsent
        if final:
            text += self._half_character.decode(errors="replace")
            self._half_character = b""
        cut = len(text)
        if self.stops and not final:
            cut = start_of_piece(text, self._other_stops)
            if self._content_stops:
                cut = min(cut, start_of_piece(self._content, self._content_stops))
        self._unsent = text[cut:]
        self._content = self._content[cut:]
        return text[:cut]

    def _watch(self, text: str, may_stop: bool, final: bool) -> str | None:
        found = _matches(self._unsent, text, self._other_stops)
        self._unsent += text
        if self._content_stops:
            self._masker, masked = self._masker.add(text, final)
            found += _matches(self._content, masked, self._content_stops)
            self._content += masked
        if not (found and may_stop):
            return None
        start, stop = min(found)
        self._half_character = b""
        self._masker = _Masker(())
        self._unsent = self._unsent[: start + len(stop) * self.include_stop]
        return stop


def _matches(old: str, new: str, stops: Sequence[str]) -> list[tuple[int, str]]:
    """Each stop string that ends in `new`, and where it starts."""
    text = old + new
    return [(at, stop) for stop in stops if (at := text.find(stop, max(len(old) - len(stop) + 1, 0))) >= 0]


class TextCursor:
    """Counts the characters that tokens add to a text. One counts in the token that has its first byte."""

    def __init__(self, tokenizer: Tokenizer, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_whole = start

    @property
    def offset(self) -> int:
        return self._num_whole + bool(self._decoder.getstate()[0])

    def advance(self, token_ids: Iterable[int], hidden: Collection[int] = ()) -> list[int]:
        """Returns where each token starts."""
        starts = []
        for token_id in token_ids:
            starts.append(self.offset)
            if token_id not in hidden:
                self._num_whole += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return starts
