"""A text that arrives in parts, and the generators that read it.

Each generator yields while it needs more text, so what it decides never depends on how the text was cut. Reading
takes time in proportion to length, because a reader rewinds over any letter only a few times.
"""

import re
from collections.abc import Callable, Generator
from enum import Enum
from typing import TypeVar

from baton.requests.markers import Markers

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Ending(Enum):
    """Why a text ended."""

    TURN = 1  # the model ended its turn
    CLOSER = 2  # a stop string took the place of a call's closer
    STOP = 3  # another stop string or sequence
    CUT = 4  # by a limit or an abort, possibly inside a marker


class NoCallError(Exception):
    """What began like a call is none, or could mean more than one thing."""


def ignore(text: str) -> None:
    pass


class Scanner:
    """Owns a text and a place in it."""

    def __init__(self) -> None:
        self.ending: Ending | None = None
        self.ran_out = False  # a reader wanted more of a text that was cut, so what it then decided is a guess
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def feed(self, text: str, ending: Ending | None) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self.ending = ending

    def mark(self) -> int:
        """Name the current place, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        taken = self.since(mark)
        del self._taken[mark:]
        if len(taken) > self._at:
            self._text = taken + self._text[self._at :]
        self._at = max(self._at - len(taken), 0)

    def ahead(self, length: int) -> str:
        """Return up to `length` of the letters that have come and are not yet taken."""
        return self._text[self._at : self._at + length]

    def skip(self, length: int, sink: Sink = ignore) -> None:
        if text := self.ahead(length):
            self._at += len(text)
            self._taken.append(text)
            sink(text)

    def take_rest(self) -> str:
        """Take all the letters that have come."""
        rest = self._text[self._at :]
        self.skip(len(rest))
        return rest

    def is_over(self) -> Waiting[bool]:
        while self._at == len(self._text):
            if not self._may_grow():
                return True
            yield
        return False

    def ends_turn(self) -> Waiting[bool]:
        """Tell whether the model has said all that it meant to."""
        return (yield from self.is_over()) and self.ending in (Ending.TURN, Ending.CLOSER)

    def sees(self, *words: str) -> Waiting[str | None]:
        """Return the first of the words that comes next. An empty word never comes."""
        for word in filter(None, words):
            while not self._text.startswith(word, self._at):
                if not (word.startswith(self.ahead(len(word))) and self._may_grow()):
                    break
                yield
            else:
                return word
        return None

    def sees_marker(self, markers: Markers) -> Waiting[str | None]:
        while (marker := markers.match(self._text, self._at)) == "" and self._may_grow():
            yield
        return marker or None

    def take(self, *words: str) -> Waiting[str | None]:
        word = yield from self.sees(*words)
        self.skip(len(word or ""))
        return word

    def take_all(self, *words: str) -> Waiting[list[str]]:
        """Take the words as often as they come, and the whitespace around them. Return the words."""
        taken: list[str] = []
        while True:
            yield from self.run(SPACE)
            if not (word := (yield from self.take(*words))):
                return taken
            taken.append(word)

    def run(self, letters: re.Pattern[str], sink: Sink = ignore) -> Waiting[None]:
        """Take as many of the letters as come."""
        while True:
            match = letters.match(self._text, self._at)
            assert match
            self.skip(match.end() - self._at, sink)
            if self._at < len(self._text) or not self._may_grow():
                return
            yield

    def word(self, letters: re.Pattern[str]) -> Waiting[str]:
        start = self.mark()
        yield from self.run(letters)
        return self.since(start)

    def until(self, markers: Markers, sink: Sink = ignore) -> Waiting[str | None]:
        """Take the text before the next marker, and return that marker.

        Without one, it takes all of the text, except for a piece of a marker at a cut.
        """
        while True:
            is_whole = self.ending not in (None, Ending.CUT)
            start, marker = markers.find(self._text, self._at, is_whole)
            self.skip(start - self._at, sink)
            if marker or not self._may_grow():
                return marker or None
            yield

    def _may_grow(self) -> bool:
        if self.ending is Ending.CUT:
            self.ran_out = True
        return self.ending is None
