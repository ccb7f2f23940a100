"""From generated text to the assistant's message. How the text was cut into deltas never changes the result."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from baton.chat import FunctionCall, Message, ToolCall, join_messages
from baton.outputs import LOWEST_LOGPROB, ChoiceDelta, FinishReason, Piece
from baton.requests.builder import Request
from baton.requests.text import Aside, start_of_piece
from baton.router.chat.forms import END_THINK, THINK, CallForm, read_calls
from baton.router.chat.grammar import Thinking

_CALL_ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True)
class Reading:
    """What to look for in one request's text."""

    thinking: Thinking = Thinking.NO
    form: CallForm | None = None
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True

    @property
    def asides(self) -> tuple[Aside, ...]:
        """The same for a worker, which matches the stop strings."""
        asides = []
        if self.thinking is not Thinking.NO:
            asides.append(Aside(THINK if self.thinking is Thinking.MAY_START else "", END_THINK, leading=True))
        if self.form and self.form.opener:
            asides.append(Aside(self.form.opener, self.form.closer))
        elif self.form:  # with no marker, a call is known by how it starts
            starts = [("type", "function"), *(("name", name) for name in sorted(self.tool_names))]
            asides += [
                Aside(f'{{"{key}":{gap}"{value}"', "", leading=True) for key, value in starts for gap in ("", " ")
            ]
        return tuple(asides)


class _State(Enum):
    START = 1
    THOUGHTS = 2
    ANSWER_START = 3
    ANSWER = 4
    CALLS = 5


_FIRST_STATE = {Thinking.NO: _State.ANSWER_START, Thinking.MAY_START: _State.START, Thinking.STARTED: _State.THOUGHTS}


def _cut_before(marker: str, text: str) -> int:
    """Where the stretch starts that may yet turn out to be whitespace and then the marker."""
    return len(text[: start_of_piece(text, [marker])].rstrip())


class TextReader:
    """One choice's text. Calls come whole and at the end, because until then they may prove to be text."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._state = _FIRST_STATE[reading.thinking]
        self._held = ""
        self._trims = reading.thinking is Thinking.STARTED  # whitespace after a marker is layout
        self.calls: list[FunctionCall] = []

    def add(self, text: str, final: bool, cut_short: bool = False) -> tuple[str, str]:
        """Returns the new thoughts and the new content. A text that was `cut_short` may end inside a marker."""
        if cut_short:
            thoughts, content = self.add(text, final=False)
            self._held = self._held[: start_of_piece(self._held, self._next_markers())]
            last_thoughts, last_content = self.add("", final=True)
            if self._state is _State.CALLS and self._is_only_markup(last_content):
                last_content = ""
            return thoughts + last_thoughts, content + last_content
        self._held += text
        if self._state is _State.START:
            self._read_start(final)
        thoughts = self._read_thoughts(final) if self._state is _State.THOUGHTS else ""
        if self._state is _State.ANSWER_START:
            self._read_answer_start(final)
        content = self._read_answer(final) if self._state is _State.ANSWER else ""
        if self._state is _State.CALLS and final:
            content += self._read_calls()
        return thoughts, content

    def _is_only_markup(self, text: str) -> bool:
        assert self._reading.form
        return not text.replace(self._reading.form.opener, "").strip(" \n[],;")

    def _next_markers(self) -> list[str]:
        form = self._reading.form
        if self._state is _State.THOUGHTS:
            return [END_THINK]
        markers = [form.opener] if form else []
        markers += [form.closer] if form and self._state is _State.CALLS else []
        return [*markers, THINK] if self._state is _State.START else markers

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
        if start.startswith(THINK):
            self._state = _State.THOUGHTS
            self._held = start.removeprefix(THINK)
            self._trims = True
        elif final or not THINK.startswith(start):
            self._state = _State.ANSWER_START

    def _read_thoughts(self, final: bool) -> str:
        self._trim()
        if (end := self._held.find(END_THINK)) >= 0:
            self._state = _State.ANSWER_START
            self._trims = True
            return self._take(end, len(END_THINK)).rstrip()
        return self._take(len(self._held) if final else _cut_before(END_THINK, self._held))

    def _read_answer_start(self, final: bool) -> None:
        self._trim()
        form = self._reading.form
        start = self._held.lstrip()
        if start or final or not (form or self._trims):
            self._state = _State.CALLS if form and not form.opener and start.startswith("{") else _State.ANSWER

    def _read_answer(self, final: bool) -> str:
        opener = self._reading.form.opener if self._reading.form else ""
        if opener and (end := self._held.find(opener)) >= 0:
            self._state = _State.CALLS
            return self._take(len(self._held[:end].rstrip()))
        return self._take(len(self._held) if final or not opener else _cut_before(opener, self._held))

    def _read_calls(self) -> str:
        assert self._reading.form
        calls, rest = read_calls(self._held, self._reading.form, self._reading.tool_names)
        self.calls = calls if self._reading.parallel_calls else calls[:1]
        return "\n" + rest if calls and rest else rest


@dataclass(frozen=True)
class ChatRequest:
    """A request, and what the router needs to make messages of its reply."""

    request: Request
    reading: Reading
    return_token_ids: bool
    hidden: dict[int, str]  # special tokens that are in the text only because a marker is one too


class MessageReader:
    """Gives each delta of one reply its `message`."""

    def __init__(self, chat: ChatRequest) -> None:
        self._chat = chat
        self._choices: dict[int, tuple[TextReader, list[int], list[float]]] = {}

    def read(self, pieces: Iterable[Piece]) -> list[Piece]:
        return [self._read(piece) if isinstance(piece, ChoiceDelta) else piece for piece in pieces]

    def _read(self, delta: ChoiceDelta) -> ChoiceDelta:
        chat = self._chat
        text = delta.text
        message = Message()
        if delta.index not in self._choices:
            self._choices[delta.index] = TextReader(chat.reading), [], []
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
        if finish and reader.calls:
            message["tool_calls"] = [self._call(delta.index, *each) for each in enumerate(reader.calls)]
            if finish.label == "stop":
                finish = replace(finish, reason=FinishReason.TOOL_CALLS)
        if chat.return_token_ids:
            token_ids += delta.token_ids
            logprobs += (max(each, LOWEST_LOGPROB) for each in delta.logprobs)
            if finish:
                message["prompt_token_ids"] = chat.request.prompt_ids
                message["generation_token_ids"] = token_ids
                message["generation_log_probs"] = logprobs
        return replace(delta, finish=finish, message=message)

    def _call(self, choice: int, number: int, function: FunctionCall) -> ToolCall:
        """Some templates put the id in the next prompt, so it follows from the request, like the rest of the answer."""
        request = self._chat.request
        origin = repr((request.params.seed, len(request.prompt_ids), choice, number, function))
        call_id = hashlib.blake2b(origin.encode()).hexdigest()[:_CALL_ID_LENGTH]
        return {"id": call_id, "type": "function", "function": function}
