"""From generated text to the assistant's message. How the text was cut into deltas never changes the result."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, cast

from baton.chat import Message, ToolCall, join_messages
from baton.models.tokenizer import Tokenizer
from baton.outputs import LOWEST_LOGPROB, ChoiceDelta, FinishReason, Piece
from baton.requests.builder import Request
from baton.requests.text import Aside, start_of_piece
from baton.router.chat import channels
from baton.router.chat.calls import CallPart, CallReader, Calls
from baton.router.chat.forms import ANALYSIS, THINK, CallForm, ThoughtForm
from baton.router.chat.grammar import Thinking
from baton.router.chat.schemas import Schema

_CALL_ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True)
class Reading:
    """What to look for in one request's text."""

    thinking: Thinking = Thinking.NO
    form: CallForm | None = None
    functions: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each tool
    parallel_calls: bool = True
    streams_calls: bool = False
    thoughts: ThoughtForm = THINK

    @property
    def markers(self) -> set[str]:
        if self.thoughts == ANALYSIS:
            return channels.MARKERS
        of_thoughts = set() if self.thinking is Thinking.NO else {self.thoughts.opener, self.thoughts.closer}
        return of_thoughts | (self.form.markers if self.form else set())

    @property
    def asides(self) -> tuple[Aside, ...]:
        """The same for a worker, which matches the stop strings."""
        if self.thoughts == ANALYSIS:
            return () if self.thinking is Thinking.NO else (channels.BEFORE_FINAL,)
        asides = []
        if self.thinking is not Thinking.NO:
            opener = self.thoughts.opener if self.thinking is Thinking.MAY_START else ""
            asides.append(Aside(opener, self.thoughts.closer, leading=True))
        if self.form and self.form.opener:
            asides += [Aside(opener, self.form.closer) for opener in self.form.openers]
        elif self.form:  # with no marker, a call is known by how it starts
            starts = [("type", "function"), *(("name", name) for name in sorted(self.functions))]
            asides += [
                Aside(f'{{"{key}":{gap}"{value}"', "", leading=True) for key, value in starts for gap in ("", " ")
            ]
        return tuple(asides)

    def new_reader(self) -> "TextReader | channels.ChannelReader":
        calls = Calls(self.streams_calls, self.parallel_calls)
        if self.thoughts == ANALYSIS:
            header = {Thinking.NO: channels.FINAL, Thinking.STARTED: ANALYSIS.opener}.get(self.thinking, "")
            return channels.ChannelReader(calls, bool(self.form), header)
        return TextReader(self, calls)


class _State(Enum):
    START = 1
    THOUGHTS = 2
    ANSWER_START = 3
    ANSWER = 4
    CALLS = 5


_FIRST_STATE = {Thinking.NO: _State.ANSWER_START, Thinking.MAY_START: _State.START, Thinking.STARTED: _State.THOUGHTS}


def _cut_before(markers: Sequence[str], text: str) -> int:
    """Where the stretch starts that may yet turn out to be whitespace and then a marker."""
    return len(text[: start_of_piece(text, markers)].rstrip())


class TextReader:
    """One choice's text. What follows the first call's opener and is no call comes at the end."""

    def __init__(self, reading: Reading, calls: Calls) -> None:
        self.calls = calls
        self._form = reading.form
        self._thoughts = reading.thoughts
        self._openers = reading.form.openers if reading.form and reading.form.opener else ()
        self._call_reader = reading.form and CallReader(reading.form, reading.functions, calls)
        self._state = _FIRST_STATE[reading.thinking]
        self._held = ""
        self._trims = reading.thinking is Thinking.STARTED  # whitespace after a marker is layout

    def add(self, text: str, final: bool, cut_short: bool = False) -> tuple[str, str]:
        """Returns the new thoughts and the new content. A text that was `cut_short` may end inside a marker."""
        self._held += text
        thoughts, content = self._read(final and not cut_short, cut_short=False)
        if not cut_short:
            return thoughts, content
        self._held = self._held[: start_of_piece(self._held, self._next_markers())]
        last_thoughts, last_content = self._read(final=True, cut_short=True)
        return thoughts + last_thoughts, content + last_content

    def _read(self, final: bool, cut_short: bool) -> tuple[str, str]:
        if self._state is _State.START:
            self._read_start(final)
        thoughts = self._read_thoughts(final) if self._state is _State.THOUGHTS else ""
        if self._state is _State.ANSWER_START:
            self._read_answer_start(final)
        content = self._read_answer(final) if self._state is _State.ANSWER else ""
        if self._state is _State.CALLS and self._call_reader:
            content += self._call_reader.add(self._take(len(self._held)), final, cut_short)
        return thoughts, content

    def _next_markers(self) -> Sequence[str]:
        if self._state is _State.THOUGHTS:
            return [self._thoughts.closer]
        return [*self._openers, self._thoughts.opener] if self._state is _State.START else self._openers

    def _take(self, end: int, skip: int = 0) -> str:
        taken = self._held[:end]
        self._held = self._held[end + skip :]
        return taken

    def _trim(self) -> None:
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held

    def _read_start(self, final: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(self._thoughts.opener):
            self._state = _State.THOUGHTS
            self._held = start.removeprefix(self._thoughts.opener)
            self._trims = True
        elif final or not self._thoughts.opener.startswith(start):
            self._state = _State.ANSWER_START

    def _read_thoughts(self, final: bool) -> str:
        self._trim()
        closer = self._thoughts.closer
        if (end := self._held.find(closer)) >= 0:
            self._state = _State.ANSWER_START
            self._trims = True
            return self._take(end, len(closer)).rstrip()
        return self._take(len(self._held) if final else _cut_before([closer], self._held))

    def _read_answer_start(self, final: bool) -> None:
        self._trim()
        form = self._form
        start = self._held.lstrip()
        if start or final or not (form or self._trims):
            self._state = _State.CALLS if form and not form.opener and start.startswith("{") else _State.ANSWER

    def _read_answer(self, final: bool) -> str:
        if starts := [self._held.find(opener) for opener in self._openers if opener in self._held]:
            self._state = _State.CALLS
            return self._take(len(self._held[: min(starts)].rstrip()))
        return self._take(len(self._held) if final or not self._openers else _cut_before(self._openers, self._held))


@dataclass(frozen=True)
class ChatRequest:
    """A request, and what the router needs to make messages of its reply."""

    request: Request
    reading: Reading
    return_token_ids: bool
    hidden: dict[int, str]  # special tokens that are in the text only because a marker is one too

    @classmethod
    def of(cls, request: Request, reading: Reading, return_token_ids: bool, tokenizer: Tokenizer) -> "ChatRequest":
        """Add to the request what its worker must know of the reply's markers."""
        params = request.params
        specials = {i: text for text, i in tokenizer.added_ids.items() if i in tokenizer.special_ids}
        hidden = {}
        if params.skip_special_tokens and not reading.markers.isdisjoint(specials.values()):
            params = params.unchecked(skip_special_tokens=False)
            hidden = {i: text for i, text in specials.items() if text not in reading.markers}
        request = replace(request, params=params, asides=reading.asides if params.stop else ())
        return cls(request, reading, return_token_ids, hidden)


class MessageReader:
    """Gives each delta of one reply its `message`."""

    def __init__(self, chat: ChatRequest) -> None:
        self._chat = chat
        self._choices: dict[int, tuple[TextReader | channels.ChannelReader, list[int], list[float]]] = {}

    def read(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [self._read(piece) if isinstance(piece, ChoiceDelta) else piece for piece in pieces]

    def _read(self, delta: ChoiceDelta) -> ChoiceDelta:
        chat = self._chat
        text = delta.text
        message = Message()
        if delta.index not in self._choices:
            self._choices[delta.index] = chat.reading.new_reader(), [], []
            text = text.removeprefix(chat.request.echo)
            message = Message(role="assistant", content=chat.request.echo)
        reader, token_ids, logprobs = self._choices[delta.index]
        for token_id in delta.token_ids if chat.hidden else ():
            text = text.replace(chat.hidden.get(token_id, ""), "", 1)
        cut_short = delta.finish is not None and delta.finish.label != "stop"
        thoughts, content = reader.add(text, final=delta.finish is not None, cut_short=cut_short)
        message = join_messages(message, Message(content=content))
        if thoughts:
            message["reasoning_content"] = thoughts
        finish = delta.finish
        if parts := reader.calls.take(final=finish is not None):
            message["tool_calls"] = [self._call(delta.index, part) for part in parts]
        if finish and finish.label == "stop" and reader.calls.count and not reader.calls.has_broken:
            finish = replace(finish, reason=FinishReason.TOOL_CALLS)
        if chat.return_token_ids:
            token_ids += delta.token_ids
            logprobs += (max(each, LOWEST_LOGPROB) for each in delta.logprobs)
            if finish:
                message["prompt_token_ids"] = chat.request.prompt_ids
                message["generation_token_ids"] = token_ids
                message["generation_log_probs"] = logprobs
        return replace(delta, finish=finish, message=message)

    def _call(self, choice: int, part: CallPart) -> ToolCall:
        """Some templates put the id in the next prompt, so it follows from the request, like the rest of the answer."""
        call: dict[str, Any] = {"index": part.index} if self._chat.reading.streams_calls else {}
        if not part.name:
            return cast(ToolCall, call | {"function": {"arguments": part.arguments}})
        request = self._chat.request
        origin = repr((request.params.seed, len(request.prompt_ids), request.prompt_ids[-64:], choice, part.index))
        call["id"] = part.id or hashlib.blake2b(origin.encode()).hexdigest()[:_CALL_ID_LENGTH]
        return cast(ToolCall, call | {"type": "function", "function": {"name": part.name, "arguments": part.arguments}})
