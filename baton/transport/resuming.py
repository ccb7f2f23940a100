"""One reply out of several calls, of which all but the last broke off. No token is lost or comes twice."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, cast

from baton.chat import Message
from baton.errors import BatonError, ConnectionLostError, UnavailableError
from baton.outputs import ChoiceDelta, LogitRows, Piece, RoutedExperts, Usage
from baton.transport.wire import PieceReader
from baton.v1 import inference_pb2 as pb

WireRequest = pb.GenerateRequest | pb.ChatRequest

FAILOVER_S = 60  # for which a request looks for a router that answers
_AVOIDED_S = 5
_PAUSE_S = 0.25


class Routers:
    """Requests go round a client's addresses, and pass over those that have just failed. Threads may share it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._turn = random.randrange(count)
        self._failed_at = [-math.inf] * count

    def next(self) -> int:
        self._turn = turn = (self._turn + 1) % self.count
        long_ago = time.monotonic() - _AVOIDED_S
        return min(range(self.count), key=lambda at: (max(self._failed_at[at], long_ago), (at - turn) % self.count))

    def failed(self, index: int) -> None:
        self._failed_at[index] = time.monotonic()


@dataclass
class _Choice:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    is_finished: bool = False
    # Of the text, of each part of a message, and of the logits:
    delivered: Counter[object] = field(default_factory=Counter)
    received: Counter[object] = field(default_factory=Counter)  # in this call

    def unseen(self, key: object, more: Any) -> Any:
        """The end of `more` that is new."""
        num_old = self.delivered[key] - self.received[key]
        self.received[key] += len(more)
        self.delivered[key] = max(self.delivered[key], self.received[key])
        return more[num_old:]


class Resumer:
    """Owns what one request has delivered. A reply that is wanted `whole` starts over: none has seen its start."""

    def __init__(self, request: WireRequest, routers: Routers, whole: bool) -> None:
        self._request = request
        self._routers = routers
        self._holds_all = whole or request.params.use_beam_search or request.params.best_of > (request.params.n or 1)
        self._choices: dict[int, _Choice] = {}
        self._resumption: pb.Resumption | None = None
        self._has_begun = False
        self._num_failures = 0  # since the last news
        self._failing_since = 0.0
        self._router = 0
        self.request_id = ""  # of the call that the caller first heard from
        self.is_complete = False

    def next_call(self) -> tuple[int, WireRequest]:
        """The router to ask, and what."""
        self._reader = PieceReader()
        self._held: list[Piece] = []
        self._router = self._routers.next()
        if self._has_begun and self._resumption:
            self._request.resume.CopyFrom(self._resumption)
            for index, choice in self._choices.items():
                choice.received.clear()
                if not self._request.params.return_generation_logits:  # rows come in chunks, after their tokens
                    self._request.resume.choices.add(index=index, token_ids=choice.token_ids, logprobs=choice.logprobs)
        return self._router, self._request

    def pause_after(self, error: UnavailableError) -> float:
        """Seconds until the next call, or else it raises. A router's own refusal is tried once on each other one."""
        self._routers.failed(self._router)
        if self.is_complete:
            return 0
        if not self._num_failures:
            self._failing_since = time.monotonic()
        self._num_failures += 1
        count = self._routers.count
        if not isinstance(error, ConnectionLostError):
            goes_on = self._num_failures < count and UnavailableError.GIVEN_UP not in str(error)
        else:  # a lone router's successor may be on its port already
            goes_on = time.monotonic() < self._failing_since + FAILOVER_S if count > 1 else self._num_failures == 1
        if not goes_on or (self._has_begun and self._resumption is None):
            raise error
        return _PAUSE_S * (self._num_failures >= count)

    def read(self, message: pb.GenerateResponse) -> list[Piece]:
        """What is new. The prompt's own pieces wait for the first token, so that they come whole and once."""
        if message.HasField("resume"):
            self._resumption = message.resume
        pieces = self._reader.read(message)
        self.is_complete = message.HasField("usage")
        if not self._has_begun:
            self.request_id = message.request_id
            self._held += pieces
            if self._holds_all and message.choices:
                self._num_failures = 0
            if not (self.is_complete or (message.choices and not self._holds_all)):
                return []
            pieces = self._held
        if not self._holds_all:
            pieces = [new for piece in pieces if (new := self._unseen(piece))]
        self._has_begun = True
        self._num_failures *= not pieces
        return pieces

    def _unseen(self, piece: Piece) -> Piece | None:
        if isinstance(piece, ChoiceDelta):
            return self._unseen_delta(piece, self._choice(piece.index))
        if isinstance(piece, Usage):
            return replace(piece, completion_tokens=sum(len(each.token_ids) for each in self._choices.values()))
        if isinstance(piece, LogitRows) and piece.choice is not None:
            rows = self._choice(piece.choice).unseen("logits", piece.rows)
            return LogitRows(piece.choice, piece.position + len(piece.rows) - len(rows), rows) if len(rows) else None
        if isinstance(piece, RoutedExperts) and piece.choice is not None:  # it comes in the same parts each time
            return piece if len(self._choice(piece.choice).unseen("experts", piece.experts)) else None
        return None if self._has_begun else piece

    def _choice(self, index: int) -> _Choice:
        return self._choices.get(index) or self._choices.setdefault(index, _Choice())

    def _unseen_delta(self, delta: ChoiceDelta, choice: _Choice) -> ChoiceDelta | None:
        if choice.is_finished:
            return None
        old_ids = choice.token_ids[delta.position : delta.position + len(delta.token_ids)]
        if old_ids != delta.token_ids[: len(old_ids)]:
            raise BatonError(f"choice {delta.index} cannot be resumed: the new router drew other tokens")
        is_repeat = delta.position < len(choice.token_ids)
        delta.position = len(choice.token_ids)
        delta.token_ids = delta.token_ids[len(old_ids) :]
        delta.logprobs = delta.logprobs[len(old_ids) :]
        delta.top_logprobs = delta.top_logprobs[-len(delta.token_ids) :] if delta.token_ids else []
        delta.text = choice.unseen("text", delta.text)
        if delta.message is not None:
            delta.message = _unseen_message(delta.message, choice)
        choice.token_ids += delta.token_ids
        choice.logprobs += delta.logprobs
        choice.is_finished = delta.finish is not None
        is_empty = not (delta.token_ids or delta.text or delta.finish or any((delta.message or {}).values()))
        return None if is_repeat and is_empty else delta


def _unseen_message(message: Message, choice: _Choice) -> Message:
    new: dict[str, Any] = dict(message)
    for key in new.keys() & {"role", "content", "reasoning_content"}:
        new[key] = choice.unseen(key, new[key])
        if not new[key] and key != "content":
            del new[key]
    calls = []
    for part in new.pop("tool_calls", ()):
        index = part["index"]
        arguments = choice.unseen(("arguments", index), part["function"]["arguments"])
        if choice.unseen(("id", index), part.get("id", "")):
            calls.append(part)
        elif arguments:
            calls.append({"index": index, "function": {"arguments": arguments}})
    return cast(Message, new | ({"tool_calls": calls} if calls else {}))
