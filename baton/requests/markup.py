"""Keeps a chat's stop strings from matching in its thoughts and its tool calls.

A worker passes a choice's text through a `Masker`, and looks for stop strings in what comes out. The masker asks the
parser that the router builds the message with, so the two agree on what the content is. For example, with the stop
string `Q`, the text `<think>Q</think>aQ` comes out with its first `Q` masked, and the choice stops at the second.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.requests.markers import start_of_piece
from baton.requests.replies.channels import FINAL
from baton.requests.replies.forms import Thinking
from baton.requests.replies.parser import ReplyFormat, ReplyParser
from baton.requests.replies.scanner import Ending, Label

MASK = "\ud800"  # it is half of a surrogate pair, which the checks let no stop string have
# Whitespace before a call is layout, and no content. Only so many characters of it are, or else a model that writes
# line breaks for ever would never reach the stop string "\n\n".
_MAX_LAYOUT = 32


@dataclass(frozen=True)
class Markup:
    """What a worker knows of the format of one chat's reply."""

    marker_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, because the parser needs them
    content_stops: tuple[str, ...] = ()  # the stop strings that may match only in the content
    reply_format: ReplyFormat | None = None  # None unless there are such stop strings

    @classmethod
    def of(cls, reply_format: ReplyFormat, stops: Sequence[str], added_ids: Mapping[str, int]) -> "Markup":
        marker_ids = frozenset(added_ids[marker] for marker in reply_format.markers if marker in added_ids)
        boundaries = _boundaries(reply_format)
        content_stops = tuple(stop for stop in stops if not any(marker in stop for marker in boundaries))
        is_all_content = not (boundaries or reply_format.form)
        if is_all_content or not content_stops:
            return cls(marker_ids)
        return cls(marker_ids, content_stops, reply_format)

    def new_masker(self) -> "Masker | None":
        return Masker(self.reply_format, self.content_stops) if self.reply_format else None

    def has_marker(self, stop: str) -> bool:
        """Return whether a stop string watches the whole text, as one like `</think>` is meant to."""
        return stop not in self.content_stops


NO_MARKUP = Markup()


def _boundaries(reply_format: ReplyFormat) -> list[str]:
    """Return the markers at which the content can start or end."""
    if reply_format.has_channels:
        return [FINAL]
    markers = []
    if reply_format.thinking is Thinking.MAY_START:
        markers.append(reply_format.thoughts.opener)
    if reply_format.thinking is not Thinking.NO:
        markers.append(reply_format.thoughts.closer)
    if form := reply_format.form:
        markers += filter(None, [*form.call_openers, form.closer])
    return markers


class _History(NamedTuple):
    """A text as a linked list of its parts, newest first. Beams share the parts from before they forked."""

    part: str
    earlier: "_History | None"

    def since(self, start: "_History | None") -> str:
        parts = []
        node: _History | None = self
        while node is not None and node is not start:
            parts.append(node.part)
            node = node.earlier
        return "".join(reversed(parts))


class _MaskingParser:
    """Runs the parser over a text, and replaces each character that is no content with `MASK`."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.history: _History | None = None  # the text that it has parsed
        self.num_masked = 0  # how much of that text it has returned
        self._format = reply_format
        self._parser = ReplyParser(reply_format)
        self._unlabelled = ""
        self._space = ""  # the whitespace at the content's end, which is layout if a marker follows
        self._has_content = False

    def advance(self, history: _History, final: bool) -> str:
        """Parse on to the end of `history`, and return the masked text that is newly decided."""
        text = history.since(self.history)
        self.history = history
        self._parser.add(text, Ending.TURN if final else None)
        text = self._unlabelled + text
        parts = []
        start = 0
        for label, length in self._parser.take_labels():
            if label is Label.CONTENT:
                parts.append(self._without_layout(self._space + text[start : start + length]))
            else:
                parts.append(MASK * (len(self._space) + length))
                self._space = ""
            start += length
        self._unlabelled = text[start:]
        if final:
            parts.append(self._space)
            self._space = ""
        masked = "".join(parts)
        self.num_masked += len(masked)
        return masked

    def _without_layout(self, content: str) -> str:
        """Return the content without the whitespace at its end that may yet turn out to be layout, and keep that."""
        words = content.rstrip()
        if words:
            self._has_content = True
        form = self._format.form
        # Thoughts can come only at the start, and so can a call in a form that has no opener.
        marker_may_follow = not self._has_content or bool(form and form.opener)
        end = len(content)
        if marker_may_follow and not self._format.has_channels:
            end = max(len(words), len(content) - _MAX_LAYOUT)
        self._space = content[end:]
        return content[:end]


class Masker(NamedTuple):
    """Takes one choice's text in parts, and gives it back so that a stop string can match only in the content.

    Most text has no stop string in it, and is given back as it is. The parser runs only once a stop string appears, and
    then catches up. So a reply in which none appears costs a worker no parsing at all.

    A masker never changes, so beams can share one. Their parser cannot be copied, though. The first beam that needs it
    takes it along, and any other starts a new one from the text's beginning.
    """

    reply_format: ReplyFormat
    stops: tuple[str, ...]
    history: _History | None = None
    num_returned: int = 0
    tail: str = ""  # the end of the returned text, if a stop string could start in it
    undecided: str = ""  # the text that has not been returned yet
    parser: _MaskingParser | None = None
    parsed: _History | None = None  # where `parser` stood when this choice last used it

    def add(self, text: str, final: bool) -> tuple["Masker", str]:
        """Return the next masker, and as much more of the masked text as is decided."""
        history = _History(text, self.history)
        undecided = self.undecided + text
        watched = self.tail + undecided
        parser = self.parser
        parsed = self.parsed
        if any(stop in watched for stop in self.stops):
            if parser is None or parser.history is not parsed:
                parser = _MaskingParser(self.reply_format)
            num_known = self.num_returned - parser.num_masked  # these were returned without the parser
            masked = parser.advance(history, final)[num_known:]
            parsed = history
        elif final:
            masked = undecided
        else:
            masked = watched[len(self.tail) : start_of_piece(watched, self.stops)]
        returned = self.tail + masked
        following = Masker(
            self.reply_format,
            self.stops,
            history=history,
            num_returned=self.num_returned + len(masked),
            tail=returned[start_of_piece(returned, self.stops) :],
            undecided=undecided[len(masked) :],
            parser=parser,
            parsed=parsed,
        )
        return following, masked
