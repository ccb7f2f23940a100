"""Keeps a chat's stop strings from matching in its thoughts and its tool calls.

A worker passes a choice's text through a `Masker`, and looks for stop strings in what comes out. The masker asks the
parser that the router builds the message with, so the two agree on what the content is. For example, with the stop
string `Q`, the text `<think>Q</think>aQ` comes out with its first `Q` masked, and the choice stops at the second.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
_SEGMENT_LENGTH = 128  # characters; a beam that forks parses about this many again
_THINKING_BY_LABEL = {Label.THOUGHTS: Thinking.STARTED, Label.CONTENT: Thinking.NO}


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


class _Restart(NamedTuple):
    """A place in the middle of thoughts or of content. A new parser can start there, and skip all that came before."""

    position: int
    thinking: Thinking  # STARTED in thoughts, and NO in content


@dataclass(eq=False, repr=False, slots=True)
class _Segment:
    """A stretch of a choice's text. Beams share the segments from before they forked."""

    text: str
    start: int
    earlier: "_Segment | None"
    restart: _Restart | None = None  # the last one before the segment's end; None until a parser has been here


class _History(NamedTuple):
    """All of a choice's text: a linked list of segments, and then the `recent` text that does not fill one yet."""

    last_segment: _Segment | None = None
    recent: str = ""
    recent_start: int = 0

    def extended(self, text: str) -> "_History":
        recent = self.recent + text
        if len(recent) < _SEGMENT_LENGTH:
            return _History(self.last_segment, recent, self.recent_start)
        return _History(_Segment(recent, self.recent_start, self.last_segment), "", self.recent_start + len(recent))

    def segments_from(self, position: int) -> list[_Segment]:
        """Return the segments that have text at or after this position, oldest first."""
        segments = []
        segment = self.last_segment
        while segment and segment.start + len(segment.text) > position:
            segments.append(segment)
            segment = segment.earlier
        return segments[::-1]

    def last_restart(self, limit: int) -> _Restart | None:
        """Return the last restart that is known, up to the position `limit`."""
        segment = self.last_segment
        while segment:
            if segment.restart and segment.restart.position <= limit:
                return segment.restart
            segment = segment.earlier
        return None


class _MaskingParser:
    """Runs the parser over a text, and replaces each character that is no content with `MASK`."""

    def __init__(self, reply_format: ReplyFormat, restart: _Restart) -> None:
        # One ordinary character stands in for the text that is skipped. It tells the parser that the reply has begun.
        stand_in = "!" if restart.position else ""
        self.history: _History | None = None  # the text that it has parsed
        self.num_masked = restart.position - len(stand_in)  # how much of that text it has returned or skipped
        self._num_parsed = self.num_masked
        self._format = reply_format
        self._parser = ReplyParser(replace(reply_format, thinking=restart.thinking))
        self._restart = restart
        self._unlabelled = ""
        self._space = ""  # the whitespace at the content's end, which is layout if a marker follows
        self._has_content = False
        self._add(stand_in, final=False)

    def advance(self, history: _History, final: bool) -> str:
        """Parse on to the end of `history`, and return the masked text that is newly decided."""
        parts = []
        for segment in history.segments_from(self._num_parsed):
            parts.append(self._add(segment.text[self._num_parsed - segment.start :], final=False))
            segment.restart = self._restart
        parts.append(self._add(history.recent[self._num_parsed - history.recent_start :], final))
        self.history = history
        return "".join(parts)

    def _add(self, new_text: str, final: bool) -> str:
        self._parser.add(new_text, Ending.TURN if final else None)
        self._num_parsed += len(new_text)
        text = self._unlabelled + new_text
        text_start = self._num_parsed - len(text)
        parts = []
        start = 0
        for label, length in self._parser.take_labels():
            stretch = text[start : start + length]
            self._note_restart(label, stretch, text_start + start)
            if label is Label.CONTENT:
                parts.append(self._without_layout(self._space + stretch))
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

    def _note_restart(self, label: Label, stretch: str, position: int) -> None:
        """Move the restart to the end of the stretch's last word, if it is thoughts or content."""
        if label not in _THINKING_BY_LABEL:
            return
        words = stretch.rstrip()
        if words and not words.endswith("|>"):  # gpt-oss's end markers have the label of the message that they end
            self._restart = _Restart(position + len(words), _THINKING_BY_LABEL[label])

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

    Most text has no stop string in it, and is given back as it is. The parser runs only once a stop string appears or
    much text is undecided, and then catches up. So most replies cost a worker no parsing at all.

    A masker never changes, so beams can share one. Their parser cannot be copied, though. The first beam that needs it
    takes it along, and any other starts a new one from the last `_Restart`. Tool calls have no restarts in them, so
    a beam that meets a stop string inside a call parses that call again. Like its attention, that takes time in
    proportion to the text so far.
    """

    reply_format: ReplyFormat
    stops: tuple[str, ...]
    history: _History = _History()
    num_returned: int = 0
    tail: str = ""  # the end of the returned text, if a stop string could start in it
    undecided: str = ""  # the text that has not been returned yet
    parser: _MaskingParser | None = None
    parsed: _History | None = None  # where `parser` stood when this choice last used it

    def add(self, text: str, final: bool) -> tuple["Masker", str]:
        """Return the next masker, and as much more of the masked text as is decided."""
        history = self.history.extended(text)
        undecided = self.undecided + text
        watched = self.tail + undecided
        parser = self.parser
        parsed = self.parsed
        # A parser can leave a long text undecided. To parse on is then cheaper than to search all that text again.
        if len(undecided) > _SEGMENT_LENGTH or any(stop in watched for stop in self.stops):
            if parser is None or parser.history is not parsed:
                restart = self.history.last_restart(self.num_returned) or _Restart(0, self.reply_format.thinking)
                parser = _MaskingParser(self.reply_format, restart)
            num_known = self.num_returned - parser.num_masked  # these were returned without this parser
            masked = parser.advance(history, final)[num_known:]
            parsed = history
            returned = self.tail + masked
            tail = returned[start_of_piece(returned, self.stops) :]
        else:
            end = len(watched) if final else start_of_piece(watched, self.stops)
            masked = watched[len(self.tail) : end]
            tail = self.tail[end:]
        following = Masker(
            self.reply_format,
            self.stops,
            history=history,
            num_returned=self.num_returned + len(masked),
            tail=tail,
            undecided=undecided[len(masked) :],
            parser=parser,
            parsed=parsed,
        )
        return following, masked
