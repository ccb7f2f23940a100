"""One reply out of several calls, of which all but the last broke off. No token is lost or comes twice."""

import math
import random
import time
from dataclasses import replace

from baton.errors import ConnectionLostError, UnavailableError
from baton.outputs import LOWEST_LOGPROB, ChoiceDelta, FinishReason, Piece, Usage
from baton.transport.transcript import ChoiceTranscript, Transcript, score_of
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


class Resumer:
    """Decides where one request goes after a call has broken off, and joins the calls into one reply.

    A reply that the caller wants `whole` simply starts over, because the caller has seen none of it.
    """

    def __init__(self, request: WireRequest, routers: Routers, whole: bool) -> None:
        self._request = request
        self._routers = routers
        self._holds_all = whole or request.params.use_beam_search or request.params.best_of > (request.params.n or 1)
        self._transcript = Transcript()
        self._resumption: pb.Resumption | None = None
        self._has_begun = False  # the caller has been given something
        self._num_failures = 0  # since the reply last made progress
        self._failing_since = 0.0
        self._router = 0
        self.request_id = ""  # of the call that the caller first heard from
        self.is_complete = False

    def next_call(self) -> tuple[int, WireRequest]:
        """Return the index of the router to ask, and the request to send it."""
        self._reader = PieceReader()
        self._held: list[Piece] = []
        self._router = self._routers.next()
        if self._has_begun and self._resumption:
            self._transcript.restart()
            self._request.resume.CopyFrom(self._resumption)
            if not self._request.params.return_generation_logits:  # rows come in chunks, after their tokens
                for index, choice in self._transcript.choices.items():
                    self._request.resume.choices.add(index=index, token_ids=choice.token_ids, logprobs=choice.logprobs)
        return self._router, self._request

    def pause_after(self, error: UnavailableError) -> float:
        """Return the seconds to wait before the next call, or raise the error if there should be none."""
        self._routers.failed(self._router)
        if self.is_complete:
            return 0
        if not self._num_failures:
            self._failing_since = time.monotonic()
        self._num_failures += 1
        if not self._may_try_again(error) or (self._has_begun and self._resumption is None):
            raise error
        has_tried_all = self._num_failures >= self._routers.count
        return _PAUSE_S if has_tried_all else 0

    def _may_try_again(self, error: UnavailableError) -> bool:
        if not isinstance(error, ConnectionLostError):  # a router's own refusal is tried once on each other router
            return self._num_failures < self._routers.count and UnavailableError.GIVEN_UP not in str(error)
        if self._routers.count == 1:  # a lone router's successor may be on its port already
            return self._num_failures == 1
        return time.monotonic() < self._failing_since + FAILOVER_S

    def read(self, message: pb.GenerateResponse) -> list[Piece]:
        """Return the new pieces. The prompt's own wait for the first token, so that they come whole and once."""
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
            pieces = [new for piece in pieces if (new := self._new_part_of(piece))]
        self._has_begun = True
        if pieces:
            self._num_failures = 0
        return pieces

    def _new_part_of(self, piece: Piece) -> Piece | None:
        if isinstance(piece, Usage):
            # A reply with logits resumes without its tokens, so a router that aborts it counts too few.
            return replace(piece, completion_tokens=self._transcript.num_tokens)
        new = self._transcript.add(piece)
        if isinstance(new, ChoiceDelta) and new.finish and new.finish.reason is FinishReason.ABORT:
            _complete_aborted(new, self._transcript.choices[new.index])
        return new


def _complete_aborted(last: ChoiceDelta, choice: ChoiceTranscript) -> None:
    """Make an aborted choice's last delta agree with what the caller has been given.

    The router may have only a part of that: it is never sent the earlier text, nor the tokens of a reply with logits.
    """
    last.score = score_of(choice.logprobs)
    if last.message is None:
        return
    if choice.is_source_behind:  # so the router may have taken half of a call or a tag for text
        last.message["content"] = ""
        last.message.pop("reasoning_content", None)
    if "prompt_token_ids" in last.message:
        last.message["generation_token_ids"] = choice.token_ids.tolist()
        last.message["generation_log_probs"] = [max(logprob, LOWEST_LOGPROB) for logprob in choice.logprobs]
