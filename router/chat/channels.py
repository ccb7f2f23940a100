"""gpt-oss's replies: messages whose headers name a channel, and for a call its function."""

from baton.requests import headers
from baton.requests.headers import Header
from baton.requests.markers import markers_of
from baton.router.chat.calls import Calls, Functions, offered_name
from baton.router.chat.parsers.objects import read_arguments
from baton.router.chat.parsers.scanner import SPACE, Ending, NoCallError, Scanner, Sink, Waiting, ignore

_BODY_ENDS = markers_of(*headers.BODY_ENDS)
_AFTER_NAME = ("json", "commentary", "analysis")  # words that run into a name if the marker before them is dropped


class ChannelParser:
    """Reads one choice's text. `functions` is None if no call may be made: a call's arguments are then content."""

    def __init__(
        self, text: Scanner, functions: Functions | None, calls: Calls, on_thoughts: Sink, on_content: Sink
    ) -> None:
        self._text = text
        self._functions = functions
        self._calls = calls
        self._sinks = {"thoughts": on_thoughts, "content": on_content}
        self._begun: set[str] = set()  # the kinds that have text

    def read(self, channel: str) -> Waiting[None]:
        """`channel` is that of the message in which the prompt ends, or "" if a header comes first."""
        text = self._text
        header = Header(0, channel, "", is_closed=True) if channel else (yield from self._read_header())
        while (yield from self._read_message(header)):
            yield from text.take(*headers.ENDS)
            header = yield from self._read_header()

    def _read_header(self) -> Waiting[Header]:
        text = self._text
        while not (header := headers.read_header(text.ahead(headers.MAX_LENGTH), final=text.ending is not None)):
            yield
        is_cut = text.ending is Ending.CUT and not header.is_closed
        if is_cut and headers.may_be_unfinished(text.ahead(headers.MAX_LENGTH), header):
            text.take_rest()
        text.skip(header.length)
        while (yield from text.take(headers.BODY)):
            pass
        return header

    def _read_message(self, header: Header) -> Waiting[bool]:
        """Read a message's body, and tell whether another message may follow."""
        text = self._text
        start = text.mark()
        if name := self._function(header):
            try:
                yield from text.run(SPACE)
                yield from read_arguments(text, name, "", self._functions or {}, self._calls)
                self._calls.finish()
            except NoCallError:
                self._calls.abandon(is_cut=text.ran_out)
            else:
                return bool((yield from text.until(_BODY_ENDS, ignore)))
        is_thought = header.channel == "analysis" and not header.recipient.startswith("functions.") and not name
        keep = self._new_message("thoughts" if is_thought else "content")
        keep(text.since(start))
        return bool((yield from text.until(_BODY_ENDS, keep)))

    def _function(self, header: Header) -> str | None:
        """Return the function that a message is for, if any."""
        if self._functions is None:
            return None
        for suffix in ("", *_AFTER_NAME):
            if name := offered_name(header.recipient.removesuffix(suffix), self._functions):
                return name
        is_to_tool = header.channel in ("analysis", "commentary") and header.recipient not in ("assistant", "user")
        return header.recipient.removeprefix("functions.") if is_to_tool and header.is_closed else None

    def _new_message(self, kind: str) -> Sink:
        """The messages of one kind are joined by line breaks."""
        before = "\n" if kind in self._begun else ""

        def keep(part: str) -> None:
            nonlocal before
            if part:
                self._sinks[kind](before + part)
                self._begun.add(kind)
                before = ""

        return keep
