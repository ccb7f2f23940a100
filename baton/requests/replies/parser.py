"""The parser's entry point: what to look for in a reply, and the object that parses one choice's text."""

from dataclasses import dataclass, field

from baton.requests.replies import channels
from baton.requests.replies.calls import Calls, Functions
from baton.requests.replies.channels import ChannelParser
from baton.requests.replies.forms import ANALYSIS, THINK, CallForm, Thinking, ThoughtForm
from baton.requests.replies.inline import InlineParser
from baton.requests.replies.scanner import Ending, Label, Scanner

_FIRST_CHANNELS = {Thinking.NO: "final", Thinking.MAY_START: "", Thinking.STARTED: "analysis"}


@dataclass(frozen=True)
class ReplyFormat:
    """Says how one chat's reply is to be parsed."""

    thinking: Thinking = Thinking.NO
    form: CallForm | None = None  # None if no tool may be called
    functions: Functions = field(default_factory=dict)
    parallel_calls: bool = True
    streams_calls: bool = False
    thoughts: ThoughtForm = THINK

    @property
    def has_channels(self) -> bool:
        """Return whether the reply is gpt-oss's, which puts thoughts, content and calls in messages of their own."""
        return self.thoughts == ANALYSIS

    @property
    def markers(self) -> set[str]:
        """Return the markers that the parser must see, even if the tokenizer has them as special tokens."""
        if self.has_channels:
            return channels.MARKERS
        markers = set(self.form.tokens) if self.form else set()
        if self.thinking is not Thinking.NO:
            markers |= self.thoughts.markers
        return markers


class ReplyParser:
    """Parses one choice's text as it arrives. How that text is cut into parts never changes the result.

    The router takes the thoughts and the content from `add`, and the tool calls from `calls`. A worker takes the same
    decisions from `take_labels`, which gives them by their places in the text.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._text = Scanner()
        self.calls = Calls(self._text, reply_format.parallel_calls)
        self._thoughts: list[str] = []
        self._content: list[str] = []
        sinks = self._thoughts.append, self._content.append
        form = reply_format.form
        thinking = reply_format.thinking
        if reply_format.has_channels:
            functions = reply_format.functions if form else None
            self._steps = ChannelParser(self._text, functions, self.calls, *sinks).read(_FIRST_CHANNELS[thinking])
        else:
            inline = InlineParser(self._text, form, reply_format.functions, self.calls, *sinks)
            self._steps = inline.read(reply_format.thoughts, thinking)
        # The steps end before the text does once no marker can matter any more. All the rest is then content.
        self._is_done = False
        self._num_unparsed = 0

    def add(self, text: str, ending: Ending | None = None) -> tuple[str, str]:
        """Parse more text, and return the new thoughts and the new content. The last part must have an `ending`."""
        if self._is_done:
            self._num_unparsed += len(text)
            return "", text
        self._text.feed(text, ending)
        try:
            next(self._steps)
        except StopIteration:
            self._is_done = True
        thoughts = "".join(self._thoughts)
        content = "".join(self._content)
        self._thoughts.clear()
        self._content.clear()
        return thoughts, content

    def take_labels(self) -> list[tuple[Label, int]]:
        """Return what has been decided since the last call: a label and a length for each next stretch of the text."""
        labels = self._text.take_labels()
        if self._num_unparsed:
            labels.append((Label.CONTENT, self._num_unparsed))
            self._num_unparsed = 0
        return labels
