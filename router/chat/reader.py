"""Turns the text that a chat's request generates into the assistant's message.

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
from baton.requests.builder import Request
from baton.requests.markup import Markup
from baton.requests.replies.calls import CallPart
from baton.requests.replies.parser import ReplyFormat, ReplyParser
from baton.requests.replies.scanner import Ending

_CALL_ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True)
class ChatRequest:
    """A request, and what the router needs to make messages of its reply."""

    request: Request
    reply_format: ReplyFormat
    return_token_ids: bool

    @classmethod
    def of(
        cls, request: Request, reply_format: ReplyFormat, return_token_ids: bool, tokenizer: Tokenizer
    ) -> "ChatRequest":
        """Add to the request what its worker must know of the reply's format."""
        if reply_format.form and request.params.guided_decoding:
            reply_format = replace(reply_format, form=replace(reply_format.form, needs_opener=True))
        markup = Markup.of(reply_format, request.params.stop, tokenizer.added_ids)
        return cls(replace(request, markup=markup), reply_format, return_token_ids)


@dataclass
class _Choice:
    parser: ReplyParser
    # These two are kept only if the message is to carry them.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class MessageReader:
    """Owns a parser for each choice of one reply. A front door gives it every delta once, in order."""

    def __init__(self, chat: ChatRequest) -> None:
        self._chat = chat
        self._choices: dict[int, _Choice] = {}

    def read(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Return the same pieces, with a `message` in each delta."""
        return [self._with_message(piece) if isinstance(piece, ChoiceDelta) else piece for piece in pieces]

    def read_message(self, delta: ChoiceDelta) -> Message:
        """Return what a delta adds to its choice's message."""
        chat = self._chat
        ending = self._ending(delta.finish) if delta.finish else None
        message: Message
        if choice := self._choices.get(delta.index):
            thoughts, content = choice.parser.add(delta.text, ending)
            message = {"content": content}
        else:
            choice = _Choice(ReplyParser(chat.reply_format))
            self._choices[delta.index] = choice
            echo = chat.request.echo  # it is the prompt's text, so it is not parsed
            thoughts, content = choice.parser.add(delta.text.removeprefix(echo), ending)
            message = {"role": "assistant", "content": echo + content}
        if thoughts:
            message["reasoning_content"] = thoughts
        if chat.reply_format.form:
            parts = choice.parser.calls.take_parts()
            if not chat.reply_format.streams_calls:
                parts = choice.parser.calls.finished if delta.finish else []
            if parts:
                message["tool_calls"] = [self._call(delta.index, part) for part in parts]
        if chat.return_token_ids:
            choice.token_ids += delta.token_ids
            choice.logprobs += (max(logprob, LOWEST_LOGPROB) for logprob in delta.logprobs)
            if delta.finish:
                message["prompt_token_ids"] = chat.request.prompt_ids
                message["generation_token_ids"] = choice.token_ids
                message["generation_log_probs"] = choice.logprobs
        return message

    def _with_message(self, delta: ChoiceDelta) -> ChoiceDelta:
        message = self.read_message(delta)
        finish = delta.finish
        if finish and finish.label == "stop" and self._choices[delta.index].parser.calls.all_finished:
            finish = replace(finish, reason=FinishReason.TOOL_CALLS)
        return replace(delta, finish=finish, message=message)

    def _ending(self, finish: Finish) -> Ending:
        if finish.label != "stop":
            return Ending.CUT
        if finish.reason is FinishReason.END_ID:
            return Ending.TURN
        form = self._chat.reply_format.form
        is_closer = form and isinstance(finish.stop_reason, str) and finish.stop_reason.strip() in form.call_closers
        return Ending.CLOSER if is_closer else Ending.STOP

    def _call(self, choice: int, part: CallPart) -> ToolCall:
        call: dict[str, Any] = {}
        if self._chat.reply_format.streams_calls:
            call["index"] = part.index
        if part.name:
            call["id"] = part.id or self._call_id(choice, part.index)
            call["type"] = "function"
            call["function"] = {"name": part.name, "arguments": part.arguments}
        else:
            call["function"] = {"arguments": part.arguments}
        return cast(ToolCall, call)

    def _call_id(self, choice: int, index: int) -> str:
        """Derive an id from the request. Some templates put it in the next prompt, where a random one would show."""
        request = self._chat.request
        origin = repr((request.params.seed, len(request.prompt_ids), request.prompt_ids[-64:], choice, index))
        return hashlib.blake2b(origin.encode()).hexdigest()[:_CALL_ID_LENGTH]
