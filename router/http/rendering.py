"""Write a reply's pieces as the JSON of OpenAI's completions and chat completions."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import repeat

import numpy as np

from baton.errors import BatonError, InvalidRequestError
from baton.models.tokenizer import Tokenizer
from baton.outputs import (
    LOWEST_LOGPROB,
    ChoiceDelta,
    Finish,
    FinishReason,
    LogitRows,
    Piece,
    PromptScores,
    RoutedExperts,
    TopLogprobs,
    Usage,
    join_deltas,
)
from baton.requests.builder import Request
from baton.requests.text import TextCursor
from baton.router.chat.reader import ChatRequest, MessageReader
from baton.router.http.dialects.custom_chat import CustomCalls
from baton.router.http.parsing import Call
from baton.router.http.replies import Base64, Json, NumberedPieces, error_body
from baton.router.intake.intake import Intake

Scored = tuple[int, float | None, TopLogprobs]  # a token, its logprob and its rivals

MAX_PROMPT_LOGPROBS = 2**22  # in one reply


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _tensor(parts: list[np.ndarray]) -> Json:
    return {"dtype": parts[0].dtype.name, "shape": (sum(map(len, parts)), *parts[0].shape[1:]), "data": Base64(parts)}


def _scored(token_ids: Iterable[int], logprobs: list[float], tops: list[TopLogprobs]) -> Iterator[Scored]:
    return zip(token_ids, map(max, logprobs, repeat(LOWEST_LOGPROB)), tops or repeat({}), strict=False)


class ChoiceRenderer(ABC):
    """Renders one reply, whole or a chunk at a time."""

    names_events = False
    _choices_repeat_prompt: bool  # each has the prompt's logprobs

    def __init__(self, call: Call, requests: Sequence[Request], intake: Intake, prefix: str, kind: str) -> None:
        self.call = call
        self.streams = call.stream
        self.requests = requests
        self._tokenizer = intake.tokenizer
        self.id = f"{prefix}-{requests[0].id}"
        model = requests[0].adapter_name or intake.info.model
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._prompt_scores: list[list[PromptScores]] = [[] for _ in requests]
        self._usages: list[Usage] = []
        self._num_prompt = sum(len(request.prompt_ids) for request in requests)
        self._num_generated = 0
        params = requests[0].params
        if params.prompt_logprobs is not None:
            num_copies = params.n if self._choices_repeat_prompt else 1
            num_logprobs = self._num_prompt * num_copies * (1 + max(params.prompt_logprobs, params.logprobs or 0))
            if num_logprobs > MAX_PROMPT_LOGPROBS:
                raise InvalidRequestError(
                    f"the reply would have {num_logprobs} prompt logprobs, and the limit is {MAX_PROMPT_LOGPROBS}"
                )

    def whole(self, batch: NumberedPieces, versions: Sequence[str]) -> Json:
        return self.envelope(self.choices(batch), versions, with_usage=True, last=True)

    def events(self, batch: NumberedPieces, versions: Sequence[str]) -> Iterator[Json]:
        return (self.envelope([choice], versions, self.call.continuous_usage) for choice in self.choices(batch))

    def last_events(self, versions: Sequence[str]) -> Iterator[Json]:
        if self.call.include_usage or self.call.params.return_timeline:
            yield self.envelope([], versions, self.call.include_usage, last=True)

    def ping(self) -> Iterator[Json]:
        """These dialects have no event for a ping."""
        return iter(())

    def failure(self, error: BatonError) -> Iterator[Json]:
        yield error_body(error)

    def envelope(self, choices: list[Json], versions: Sequence[str], with_usage: bool, last: bool = False) -> Json:
        """The prompts of one call can run on either side of a weight update, so their choices name versions too."""
        numbers = [choice["index"] // self.call.params.n for choice in choices]
        for choice, number in zip(choices, numbers, strict=True) if len(versions) > 1 else ():
            choice["weights_version"] = versions[number]
        body = self._head | {"weights_version": versions[numbers[0] if numbers else 0], "choices": choices}
        if with_usage:
            body["usage"] = {
                "prompt_tokens": self._num_prompt,
                "completion_tokens": self._num_generated,
                "total_tokens": self._num_prompt + self._num_generated,
                "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in self._usages)},
            }
        if last and self.call.params.return_timeline:
            body["timeline"] = [asdict(span) for usage in self._usages for span in usage.timeline]
        return body

    def choices(self, batch: NumberedPieces) -> list[Json]:
        """One entry for each choice that these pieces say something about."""
        by_prompt: dict[int, list[Piece]] = {}
        for number, piece in batch:
            by_prompt.setdefault(number, []).append(piece)
        return [choice for number in sorted(by_prompt) for choice in self._render(number, by_prompt[number])]

    def _render(self, number: int, pieces: list[Piece]) -> list[Json]:
        deltas: dict[int, ChoiceDelta] = {}
        tensors: dict[tuple[int, str], list[np.ndarray]] = {}  # by choice and field; the prompt's go with the first
        for piece in self._prepare(number, join_deltas(pieces) if len(pieces) > 1 else pieces):
            if isinstance(piece, ChoiceDelta):
                deltas[piece.index] = piece
            elif isinstance(piece, LogitRows):
                name = "context_logits" if piece.choice is None else "generation_logits"
                tensors.setdefault((piece.choice or 0, name), []).append(piece.rows)
            elif isinstance(piece, RoutedExperts):
                name = "prompt_routed_experts" if piece.choice is None else "routed_experts"
                tensors.setdefault((piece.choice or 0, name), []).append(piece.experts)
            elif isinstance(piece, Usage):
                self._usages.append(piece)
            else:
                self._prompt_scores[number].append(piece)
        choices = {index: self._choice(number, delta) for index, delta in deltas.items()}
        for (index, name), parts in tensors.items():
            choices[index] = (choices.get(index) or self._choice(number, ChoiceDelta(index, 0))) | {
                name: _tensor(parts)
            }
        return [choices[index] for index in sorted(choices)]

    def _choice(self, number: int, delta: ChoiceDelta) -> Json:
        request = self.requests[number]
        first = delta.position == 0 and bool(delta.token_ids or delta.finish)
        self._num_generated += len(delta.token_ids)
        choice: Json = {"index": number * request.params.n + delta.index, "logprobs": None, "finish_reason": None}
        self._fill(choice, number, delta, first)
        if self.call.return_token_ids:
            choice |= {"token_ids": delta.token_ids} | ({"prompt_token_ids": request.prompt_ids} if first else {})
        if finish := delta.finish:
            choice |= {"finish_reason": finish.label, "stop_reason": finish.stop_reason, "seed": request.params.seed}
            if delta.score is not None:
                choice["score"] = delta.score
            if delta.weights_changes:
                choice["weights_changes"] = [each._asdict() for each in delta.weights_changes]
        return choice

    @abstractmethod
    def _prepare(self, number: int, pieces: list[Piece]) -> list[Piece]:
        """One prompt's pieces, as they are to be shown."""

    @abstractmethod
    def _fill(self, choice: Json, number: int, delta: ChoiceDelta, first: bool) -> None:
        """Add the text and the logprobs."""

    def _prompt(self, number: int) -> Iterator[Scored]:
        prompt_ids = self.requests[number].prompt_ids
        yield prompt_ids[0], None, {}
        for part in self._prompt_scores[number]:
            token_ids = prompt_ids[part.position : part.position + len(part.logprobs)]
            yield from _scored(token_ids, part.logprobs, part.top_logprobs)

    def _prompt_logprobs(self, number: int) -> Iterator[Json | None]:
        return (self._alternatives(*token) for token in self._prompt(number))

    def _alternatives(self, token_id: int, logprob: float | None, top: TopLogprobs) -> Json | None:
        """A prompt token and its likeliest rivals, in vLLM's form."""
        if logprob is None:
            return None
        ranks = {each: rank for rank, each in enumerate(top, 1)}
        return {
            str(each): {"logprob": value, "rank": ranks.get(each), "decoded_token": self._name(each)}
            for each, value in ({token_id: logprob} | top).items()
        }

    def _name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self.call.names_tokens_by_id else token_name(self._tokenizer, token_id)


class CompletionRenderer(ChoiceRenderer):
    _choices_repeat_prompt = True

    def __init__(self, call: Call, requests: Sequence[Request], intake: Intake) -> None:
        super().__init__(call, requests, intake, "cmpl", "text_completion")
        self._cursors: dict[int, TextCursor] = {}  # by choice

    def _prepare(self, number: int, pieces: list[Piece]) -> list[Piece]:
        if not self.call.prompt_only:
            return pieces
        echo = self.requests[number].echo
        finish = Finish(FinishReason.LENGTH)
        return [
            ChoiceDelta(each.index, 0, text=echo, finish=finish) if isinstance(each, ChoiceDelta) else each
            for each in pieces
        ]

    def _fill(self, choice: Json, number: int, delta: ChoiceDelta, first: bool) -> None:
        choice["text"] = delta.text
        params = self.call.params
        if first and params.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._prompt_logprobs(number)
        if params.logprobs is None:
            return
        echoed = list(self._prompt(number)) if first and params.echo else []
        tokens = [*echoed, *_scored(delta.token_ids, delta.logprobs, delta.top_logprobs)]
        hidden = self._tokenizer.special_ids if params.skip_special_tokens else set()
        request = self.requests[number]
        if choice["index"] not in self._cursors:
            self._cursors[choice["index"]] = TextCursor(self._tokenizer, start=len(request.echo))
        offsets = [
            *request.echo_offsets[: len(echoed)],
            *self._cursors[choice["index"]].advance(delta.token_ids, hidden),
        ]
        choice["logprobs"] = {
            "tokens": [self._name(token_id) for token_id, _, _ in tokens],
            "token_logprobs": [logprob for _, logprob, _ in tokens],
            "top_logprobs": (self._top(*token) for token in tokens),
            "text_offset": offsets,
        }

    def _top(self, token_id: int, logprob: float | None, top: TopLogprobs) -> Json | None:
        return None if logprob is None else {self._name(i): value for i, value in (top | {token_id: logprob}).items()}


class ChatRenderer(ChoiceRenderer):
    _choices_repeat_prompt = False

    def __init__(self, call: Call, chat: ChatRequest, intake: Intake) -> None:
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        super().__init__(call, [chat.request], intake, "chatcmpl", kind)
        self._reader = MessageReader(chat)
        self._custom_calls: dict[int, CustomCalls] = defaultdict(lambda: CustomCalls(call.custom_tools))  # by choice
        self._owes_prompt_logprobs = call.params.prompt_logprobs is not None
        self._has_begun = False  # a choice has its first token, so the prompt has all its scores

    def envelope(self, choices: list[Json], versions: Sequence[str], with_usage: bool, last: bool = False) -> Json:
        """vLLM has what concerns a chat's prompt at the top."""
        body = super().envelope(choices, versions, with_usage, last)
        if self._owes_prompt_logprobs and self._has_begun:
            self._owes_prompt_logprobs = False
            body["prompt_logprobs"] = self._prompt_logprobs(0)
        if any("prompt_token_ids" in choice for choice in choices):
            body["prompt_token_ids"] = self.requests[0].prompt_ids
        return body

    def _prepare(self, number: int, pieces: list[Piece]) -> list[Piece]:
        return self._reader.read(pieces)

    def _fill(self, choice: Json, number: int, delta: ChoiceDelta, first: bool) -> None:
        self._has_begun |= first
        message: Json = dict(delta.message or {})
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]  # clients read one name or the other
        if self.call.custom_tools:
            parts = message.pop("tool_calls", ())
            if calls := list(self._custom_calls[delta.index].rewrite(parts, is_last=delta.finish is not None)):
                message["tool_calls"] = calls
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        choice["delta" if self.call.stream else "message"] = message
        if self.call.params.logprobs is not None:
            content = (
                self._token(token_id, logprob) | {"top_logprobs": [self._token(*rival) for rival in top.items()]}
                for token_id, logprob, top in _scored(delta.token_ids, delta.logprobs, delta.top_logprobs)
            )
            choice["logprobs"] = {"content": content}

    def _token(self, token_id: int, logprob: float | None) -> Json:
        return {"token": self._name(token_id), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token_id))}
