"""Finding markers, such as `<tool_call>`, in a text whose end has not been written yet."""

import re
from bisect import bisect_right
from collections.abc import Collection
from functools import lru_cache


def start_of_piece(text: str, wholes: Collection[str]) -> int:
    """Return where the longest end of `text` starts that could grow into one of `wholes`, or else its length."""
    first = max(len(text) - max(map(len, wholes), default=0) + 1, 0)
    initials = {whole[:1] for whole in wholes}
    for at in range(first, len(text)):
        if text[at] in initials:
            piece = text[at:]
            if any(whole.startswith(piece) and whole != piece for whole in wholes):
                return at
    return len(text)


class Markers:
    """Searches for many markers at once. There can be thousands, since some have the name of a tool in them.

    Where one marker starts with another, only the shorter is found.
    """

    def __init__(self, markers: Collection[str]) -> None:
        self._sorted: list[str] = []
        for marker in sorted(markers):
            if not (self._sorted and marker.startswith(self._sorted[-1])):
                self._sorted.append(marker)
        self._longest = max(map(len, self._sorted), default=0)
        initials = sorted({re.escape(marker[0]) for marker in markers})
        self._initial = re.compile("|".join(initials) or "(?!)")

    def match(self, text: str, at: int) -> str | None:
        """Return the marker that starts at `at`, or "" if the text ends in what may become one, or else None."""
        piece = text[at : at + self._longest]
        after = bisect_right(self._sorted, piece)
        if after and piece.startswith(self._sorted[after - 1]):
            return self._sorted[after - 1]
        may_grow = after < len(self._sorted) and self._sorted[after].startswith(piece)
        return "" if may_grow else None

    def find(self, text: str, start: int = 0, final: bool = False) -> tuple[int, str]:
        """Return the place of the first marker, and that marker.

        If there is none, return "" and the place from which the text's end could still grow into one. A text that is
        `final` cannot grow, so that place is then its length.
        """
        while initial := self._initial.search(text, start):
            marker = self.match(text, initial.start())
            if marker or (marker == "" and not final):
                return initial.start(), marker
            start = initial.end()
        return len(text), ""


@lru_cache(maxsize=256)
def markers_of(*markers: str) -> Markers:
    return Markers(markers)
