"""A text that arrives in parts, and the generators that read it.

The parsers are written as if they had the whole text. Each step is a generator that yields while it needs more, so
`marker = yield from text.take("<a>", "<b>")` waits until the text shows whether one of the two comes next. What a
parser decides thus never depends on how the text was cut.

Parsing takes time in proportion to the text's length, because a parser rewinds over any character only a few times.
"""

import re
from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import TypeVar

from baton.requests.markers import Markers

T = TypeVar("T")
Waiting = Generator[None, None, T]  # a step that yields until it has enough text, and then returns a T
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Ending(Enum):
    """Why a text ended."""

    TURN = 1  # the model ended its turn
    CLOSER = 2  # a stop string took the place of a call's closer
    STOP = 3  # another stop string or stop sequence matched
    CUT = 4  # a limit or an abort cut it off, possibly inside a marker


class Label(Enum):
    """What a stretch of a reply is. Stop strings watch only the stretches that are `CONTENT`."""

    CONTENT = auto()
    THOUGHTS = auto()
    CALL = auto()  # a call keeps this label if it then breaks, although the client gets its text as content
    MARKUP = auto()


class NoCallError(Exception):
    """What began like a call is none, or could mean more than one thing."""


def ignore(text: str) -> None:
    pass


class Scanner:
    """Owns a text, the place up to which the parsers have taken it, and the labels that they have given it."""

    def __init__(self) -> None:
        self.ending: Ending | None = None
        self.ran_out = False  # a parser wanted more of a text that was cut, so what it then decided is a guess
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self._num_taken = 0
        self._num_labelled = 0
        self._labels: list[tuple[Label, int]] = []  # each with the length of its stretch

    def feed(self, text: str, ending: Ending | None) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self.ending = ending

    def label(self, label: Label) -> None:
        """Label all that has been taken and has no label yet. A label is final: `rewind` does not take it back."""
        length = self._num_taken - self._num_labelled
        if length <= 0:
            return
        self._num_labelled = self._num_taken
        if self._labels and self._labels[-1][0] is label:
            length += self._labels.pop()[1]
        self._labels.append((label, length))

    def labelling(self, label: Label, sink: Sink = ignore) -> Sink:
        """Return a sink that labels each part as soon as it is taken, and then passes it on."""

        def add(part: str) -> None:
            self.label(label)
            sink(part)

        return add

    def label_ahead(self, label: Label, *words: str) -> Waiting[None]:
        """Label all that has been taken, and all that `take_all` would take next, without moving on."""
        start = self.mark()
        yield from self.take_all(*words)
        self.label(label)
        self.rewind(start)

    def take_labels(self) -> list[tuple[Label, int]]:
        labels = self._labels
        self._labels = []
        return labels

    def mark(self) -> int:
        """Name the current place, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        taken = self.since(mark)
        del self._taken[mark:]
        self._num_taken -= len(taken)
        if len(taken) > self._at:
            self._text = taken + self._text[self._at :]
        self._at = max(self._at - len(taken), 0)

    def ahead(self, length: int) -> str:
        """Return up to `length` of the characters that have come and are not yet taken."""
        return self._text[self._at : self._at + length]

    def skip(self, length: int, sink: Sink = ignore) -> None:
        """Take up to `length` characters, and pass them to `sink`."""
        if text := self.ahead(length):
            self._at += len(text)
            self._num_taken += len(text)
            self._taken.append(text)
            sink(text)

    def take_rest(self) -> str:
        """Take all the characters that have come."""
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
        """Do as `sees`, for markers of which there may be thousands."""
        while (marker := markers.match(self._text, self._at)) == "" and self._may_grow():
            yield
        return marker or None

    def take(self, *words: str) -> Waiting[str | None]:
        """Take and return the first of the words that comes next, if any does."""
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

    def run(self, characters: re.Pattern[str], sink: Sink = ignore) -> Waiting[None]:
        """Take as many of the characters as come."""
        while True:
            match = characters.match(self._text, self._at)
            assert match
            self.skip(match.end() - self._at, sink)
            if self._at < len(self._text) or not self._may_grow():
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Waiting[str]:
        """Take as many of the characters as come, and return them."""
        start = self.mark()
        yield from self.run(characters)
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
        """Return whether more text may come. Only a step that needs more calls this, so it also sets `ran_out`."""
        if self.ending is Ending.CUT:
            self.ran_out = True
        return self.ending is None
