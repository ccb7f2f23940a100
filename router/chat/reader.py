"""From generated text to the assistant's message.

How the text was cut into deltas never changes the result. A stream has the thoughts, the content, the calls and the
finish reason of the whole reply. Besides, it has the start of any call that then broke off, whose text is content.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from baton.chat import Message, ToolCall
from baton.models.tokenizer import Tokenizer
from baton.outputs import LOWEST_LOGPROB, ChoiceDelta, Finish, FinishReason, Piece
from baton.requests import headers
from baton.requests.builder import Request
from baton.requests.markup import Aside, Markup
from baton.router.chat.calls import CallPart, Calls, Functions
from baton.router.chat.channels import ChannelParser
from baton.router.chat.forms import ANALYSIS, THINK, CallForm, ObjectCall, TaggedCall, ThoughtForm
from baton.router.chat.grammar import Thinking
from baton.router.chat.parsers.replies import ReplyParser
from baton.router.chat.parsers.scanner import Ending, Scanner

_CALL_ID_LENGTH = 9  # Mistral's templates take no other
_FIRST_CHANNELS = {Thinking.NO: "final", Thinking.MAY_START: "", Thinking.STARTED: "analysis"}


@dataclass(frozen=True)
class Reading:
    """What to look for in one request's text."""

    thinking: Thinking = Thinking.NO
    form: CallForm | None = None
    functions: Functions = field(default_factory=dict)
    parallel_calls: bool = True
    streams_calls: bool = False
    thoughts: ThoughtForm = THINK

    @property
    def markers(self) -> set[str]:
        if self.thoughts == ANALYSIS:
            return headers.MARKERS
        of_thoughts = set() if self.thinking is Thinking.NO else {self.thoughts.opener, self.thoughts.closer}
        return of_thoughts | (self.form.markers if self.form else set())

    @property
    def markup(self) -> Markup:
        """Return the same for a worker, which matches the stop strings."""
        if self.thoughts == ANALYSIS:
            return Markup(channel=_FIRST_CHANNELS[self.thinking])
        opener = self.thoughts.opener if self.thinking is Thinking.MAY_START else ""
        return Markup(
            thoughts=None if self.thinking is Thinking.NO else Aside(opener, self.thoughts.closer, leading=True),
            calls=tuple(_call_asides(self.form, sorted(self.functions))) if self.form else (),
        )


def _call_asides(form: CallForm, names: list[str]) -> list[Aside]:
    if not form.opener:  # with no marker, a call is known by how it starts
        members = [("type", "function"), *(("name", name) for name in names)]
        return [Aside(f'{{"{key}":{gap}"{value}"', "", leading=True) for key, value in members for gap in ("", " ")]
    is_json = bool(form.closer) and not isinstance(form.call, TaggedCall)
    asides = [Aside(opener, form.closer, is_json=is_json) for opener in form.call_openers]
    # An object without an opener may be content after all, so no more than that object is passed by.
    closer = "" if isinstance(form.call, ObjectCall) else form.closer
    for start in form.unopened_in_text(names):
        asides.append(Aside(start, closer, is_json=is_json))
        if start.startswith("\n"):  # the reply's start is the start of a line too
            asides.append(Aside(start.lstrip(), closer, leading=True))
    return asides


class TextReader:
    """Reads one choice's text, and owns its calls."""

    def __init__(self, reading: Reading) -> None:
        self.calls = Calls(reading.parallel_calls)
        self._text = Scanner()
        self._thoughts: list[str] = []
        self._content: list[str] = []
        sinks = self._thoughts.append, self._content.append
        if reading.thoughts == ANALYSIS:
            channels = ChannelParser(self._text, reading.functions if reading.form else None, self.calls, *sinks)
            self._reading = channels.read(_FIRST_CHANNELS[reading.thinking])
        else:
            reply = ReplyParser(self._text, reading.form, reading.functions, self.calls, *sinks)
            thoughts = None if reading.thinking is Thinking.NO else reading.thoughts
            self._reading = reply.read(thoughts, has_started=reading.thinking is Thinking.STARTED)

    def add(self, text: str, ending: Ending | None = None) -> tuple[str, str]:
        """Return the new thoughts and the new content."""
        self._text.feed(text, ending)
        next(self._reading, None)
        news = "".join(self._thoughts), "".join(self._content)
        self._thoughts.clear()
        self._content.clear()
        return news


@dataclass(frozen=True)
class ChatRequest:
    """A request, and what the router needs to make messages of its reply."""

    request: Request
    reading: Reading
    return_token_ids: bool

    @classmethod
    def of(cls, request: Request, reading: Reading, return_token_ids: bool, tokenizer: Tokenizer) -> "ChatRequest":
        """Add to the request what its worker must know of the reply's markers."""
        if reading.form and request.params.guided_decoding:
            reading = replace(reading, form=replace(reading.form, needs_opener=True))
        marker_ids = frozenset(i for marker in reading.markers if (i := tokenizer.added_ids.get(marker)) is not None)
        markup = replace(reading.markup if request.params.stop else Markup(), marker_ids=marker_ids)
        return cls(replace(request, markup=markup), reading, return_token_ids)


class MessageReader:
    """Gives each delta of one reply its `message`."""

    def __init__(self, chat: ChatRequest) -> None:
        self._chat = chat
        self._choices: dict[int, tuple[TextReader, list[int], list[float]]] = {}

    def read(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [self._read(piece) if isinstance(piece, ChoiceDelta) else piece for piece in pieces]

    def read_message(self, delta: ChoiceDelta) -> Message:
        message = self._read(delta).message
        assert message is not None
        return message

    def _read(self, delta: ChoiceDelta) -> ChoiceDelta:
        chat = self._chat
        text = delta.text
        message = Message(content="")
        if delta.index not in self._choices:
            self._choices[delta.index] = TextReader(chat.reading), [], []
            text = text.removeprefix(chat.request.echo)
            message = Message(role="assistant", content=chat.request.echo)
        reader, token_ids, logprobs = self._choices[delta.index]
        finish = delta.finish
        thoughts, content = reader.add(text, self._ending(finish) if finish else None)
        message["content"] += content
        if thoughts:
            message["reasoning_content"] = thoughts
        parts = reader.calls.take_parts()
        if not chat.reading.streams_calls:
            parts = reader.calls.finished if finish else []
        if parts:
            message["tool_calls"] = [self._call(delta.index, part) for part in parts]
        if finish and finish.label == "stop" and reader.calls.all_finished:
            finish = replace(finish, reason=FinishReason.TOOL_CALLS)
        if chat.return_token_ids:
            token_ids += delta.token_ids
            logprobs += (max(each, LOWEST_LOGPROB) for each in delta.logprobs)
            if finish:
                message["prompt_token_ids"] = chat.request.prompt_ids
                message["generation_token_ids"] = token_ids
                message["generation_log_probs"] = logprobs
        return replace(delta, finish=finish, message=message)

    def _ending(self, finish: Finish) -> Ending:
        if finish.label != "stop":
            return Ending.CUT
        if finish.reason is FinishReason.END_ID:
            return Ending.TURN
        form = self._chat.reading.form
        is_closer = form and isinstance(finish.stop_reason, str) and finish.stop_reason.strip() in form.call_closers
        return Ending.CLOSER if is_closer else Ending.STOP

    def _call(self, choice: int, part: CallPart) -> ToolCall:
        """Some templates put the id in the next prompt, so it follows from the request, like the rest of the answer."""
        call: dict[str, Any] = {"index": part.index} if self._chat.reading.streams_calls else {}
        if not part.name:
            return cast(ToolCall, call | {"function": {"arguments": part.arguments}})
        request = self._chat.request
        origin = repr((request.params.seed, len(request.prompt_ids), request.prompt_ids[-64:], choice, part.index))
        call["id"] = part.id or hashlib.blake2b(origin.encode()).hexdigest()[:_CALL_ID_LENGTH]
        return cast(ToolCall, call | {"type": "function", "function": {"name": part.name, "arguments": part.arguments}})
