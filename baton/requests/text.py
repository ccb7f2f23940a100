"""A sequence's generated text: what can be sent, and where a stop string ends it."""

import codecs
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from baton.models.tokenizer import Tokenizer
from baton.requests.markers import start_of_piece
from baton.requests.markup import NO_MARKUP, Markup


@dataclass
class TextStream:
    """One sequence's generated text, cut at the first stop string. A shallow copy forks it."""

    tokenizer: Tokenizer
    stops: Sequence[str] = ()
    include_stop: bool = False
    skip_special: bool = True
    markup: Markup = NO_MARKUP  # stop strings pass it by, except those that have a marker
    _half_character: bytes = field(init=False, default=b"")
    _unsent: str = field(init=False, default="")
    _content: str = field(init=False, default="")  # the start of `_unsent`, with its markup masked
    _num_early: int = field(init=False, default=0)  # letters of `_unsent` that came before `min_tokens`

    def __post_init__(self) -> None:
        masker = self.markup.new_masker()
        self._content_stops = [stop for stop in self.stops if masker and not self.markup.has_marker(stop)]
        self._other_stops = [stop for stop in self.stops if stop not in self._content_stops]
        self._masker = masker if self._content_stops else None

    def push(self, token_id: int, may_stop: bool = True) -> str | None:
        """Add a token. Return the stop string that ends the text with it, if any."""
        if self.skip_special and token_id in self.tokenizer.special_ids and token_id not in self.markup.marker_ids:
            return None
        data = self._half_character + self.tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._half_character = data[used:]
        if not self.stops:
            self._unsent += text
            return None
        if not may_stop:
            self._num_early = len(self._unsent) + len(text)
        return self._watch(text, final=False)

    def end(self) -> str | None:
        """Say that no more text comes. What might have led up to a marker is content then, and may hold a stop."""
        return self._watch("", final=True) if self._masker else None

    def take(self, final: bool) -> str:
        """The text that can be sent: all of it at the end, and until then all that cannot start a stop string."""
        text = self._unsent
        if final:
            text += self._half_character.decode(errors="replace")
            self._half_character = b""
        cut = len(text)
        if self.stops and not final:
            cut = start_of_piece(text, self._other_stops)
            if self._content_stops:
                cut = min(cut, start_of_piece(self._content, self._content_stops))
            self._num_early = max(self._num_early - cut, 0)
        self._unsent = text[cut:]
        self._content = self._content[cut:]
        return text[:cut]

    def _watch(self, text: str, final: bool) -> str | None:
        num_old = len(self._unsent)
        self._unsent += text
        found = _matches(self._unsent, max(num_old, self._num_early), self._other_stops)
        if self._masker:
            num_old = len(self._content)
            self._masker, masked = self._masker.add(text, final)
            self._content += masked
            found += _matches(self._content, max(num_old, self._num_early), self._content_stops)
        if not found:
            return None
        start, stop = min(found)
        self._half_character = b""
        self._unsent = self._unsent[: start + len(stop) * self.include_stop]
        return stop


def _matches(text: str, num_old: int, stops: Sequence[str]) -> list[tuple[int, str]]:
    """Return each stop string that ends after the text's first `num_old` letters, and where it starts."""
    return [(at, stop) for stop in stops if (at := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0]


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
